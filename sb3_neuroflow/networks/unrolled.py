"""Running a policy's networks over windows of observations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import torch as th
from torch import Tensor, nn

from sb3_neuroflow.networks.inputs import Seen, build_inputs, see
from sb3_neuroflow.networks.network import LiquidNetwork, Weights
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.networks.state import State
from sb3_neuroflow.replay.windows import Windows
from sb3_neuroflow.spaces.normalizer import Normalizer

if TYPE_CHECKING:
    from sb3_neuroflow.networks.policy import MlpLiquidPolicy


class Unrolled:
    """Windows, prepared once for every network that reads them. Results have one row per (step, window).

    :param observations: raw parts, (T, B, size)
    :param previous: the features of the action before each step, (T, B, n_features). The first counts even at the
        start of an episode, where it means that the policy takes over from someone else.
    :param keep: 0 where a step starts an episode, (T, B)
    :param first: the state before the first step
    :param burn_in: steps at the start that only bring the states up to date
    :param extracted: what feature extractors have already made of the observations
    """

    def __init__(
        self,
        normalizer: Normalizer,
        observations: Mapping[str, Tensor],
        previous: Tensor,
        keep: Tensor,
        first: State[Tensor],
        scan: Scan,
        burn_in: int = 0,
        extracted: Mapping[nn.Module, Tensor] | None = None,
    ) -> None:
        self._normalizer, self._keep, self._scan, self._burn_in = normalizer, keep, scan, burn_in
        self._parts, self.first, self.width = (
            {k: x.flatten(0, 1) for k, x in observations.items()},
            first,
            keep.shape[1],
        )
        self._previous = th.cat((previous[:1], previous[1:] * keep[1:, :, None])).flatten(0, 1)
        self._extracted = extracted or {}
        self._inputs: dict[nn.Module | None, Tensor] = {}
        elapsed = normalizer.elapsed(normalizer.statistics, self._parts)
        self.elapsed = None if elapsed is None else elapsed.reshape(keep.shape)

    @classmethod
    def of(
        cls,
        policy: MlpLiquidPolicy,
        windows: Windows[Tensor],
        scan: Scan,
        burn_in: int = 0,
        extracted: Mapping[nn.Module, Tensor] | None = None,
    ) -> tuple[Self, Tensor]:
        """Stored windows, and the features of the action in each row that follows the burn-in."""
        features, trail = (
            policy.actions.features(windows.actions),
            policy.normalizer.trail_of(windows.earlier, windows.has_past[0]),
        )
        first = policy.state_layout.from_memories(windows.memories[0], features[0], trail)
        batch = cls(
            policy.normalizer, windows.observations, features[:-1], windows.has_past, first, scan, burn_in, extracted
        )
        return batch, features[burn_in + 1 :].flatten(0, 1)

    def _see(self, extractor: nn.Module | None) -> Seen[Tensor]:
        if extractor is not None and extractor in self._extracted:
            return Seen(self._extracted[extractor], None, None)
        return see(self._normalizer, self._normalizer.statistics, extractor, self._parts)

    def _all_inputs(self, extractor: nn.Module | None) -> Tensor:
        if extractor not in self._inputs:
            statistics, trail = self._normalizer.statistics, self.first.trail
            seen = self._see(extractor)
            trail = th.cat((trail, seen.trail()[: -self.width])) * self._keep.reshape(-1, 1)
            self._inputs[extractor] = build_inputs(statistics, seen, self._previous, trail)
        return self._inputs[extractor]

    @property
    def previous(self) -> Tensor:
        """The features of the action before each step that follows the burn-in."""
        return self._previous[self._burn_in * self.width :]

    def inputs(self, extractor: nn.Module | None) -> Tensor:
        """Of the steps that follow the burn-in."""
        return self._all_inputs(extractor)[self._burn_in * self.width :]

    def for_critic(self, extractor: nn.Module | None, n_features: int) -> Tensor:
        """The features that a critic's heads read: those of the inputs, and those of the keys that only it reads."""
        features, hidden = self.inputs(extractor)[:, :n_features], self._normalizer.hidden
        if hidden is None:
            return features
        more = hidden.prepare(hidden.statistics, self._parts).values()
        return th.cat((features, *(x[self._burn_in * self.width :] for x in more)), 1)

    def run(
        self,
        network: LiquidNetwork,
        w: Weights[Tensor],
        command: Tensor,
        extractor: nn.Module | None,
        detach: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Inter and command neurons over the steps that follow the burn-in, from the command neurons before it.

        :param detach: keep the gradient out of the extractor
        """
        keep, elapsed, inputs = self._keep, self.elapsed, self._all_inputs(extractor)
        inputs = inputs.detach() if detach else inputs
        if start := self._burn_in:
            early, elapsed = (None, None) if elapsed is None else (elapsed[:start], elapsed[start:])
            with th.no_grad():
                _, commands = network.unroll(w, inputs[: start * self.width], command, keep[:start], early, self._scan)
            inputs, keep, command = inputs[start * self.width :], keep[start:], commands[-self.width :]
        return network.unroll(w, inputs, command, keep, elapsed, self._scan)
