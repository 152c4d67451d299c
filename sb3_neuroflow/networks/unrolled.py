"""Running a policy's networks over windows of observations."""

from collections.abc import Mapping

import torch as th
from torch import Tensor, nn

from sb3_neuroflow.networks.inputs import Inputs, build_inputs
from sb3_neuroflow.networks.network import LiquidNetwork, Weights
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.spaces.normalizer import Normalizer


class Unrolled:
    """Windows, prepared once for every network that reads them. Results have one row per (step, window).

    :param observations: raw parts, (T, B, size)
    :param previous: the features of the action before each step, (T, B, n_features)
    :param keep: 0 where a step starts an episode, (T, B)
    :param burn_in: steps at the start that only bring the states up to date
    """

    def __init__(
        self,
        normalizer: Normalizer,
        observations: Mapping[str, Tensor],
        previous: Tensor,
        keep: Tensor,
        scan: Scan,
        burn_in: int = 0,
    ) -> None:
        self._normalizer, self._keep, self._scan, self._burn_in = normalizer, keep, scan, burn_in
        self._parts = {key: x.flatten(0, 1) for key, x in observations.items()}
        self._previous = (previous * keep[..., None]).flatten(0, 1)
        self._inputs: dict[nn.Module | None, Inputs[Tensor]] = {}
        elapsed = normalizer.elapsed(normalizer.statistics, self._parts)
        self.elapsed = None if elapsed is None else elapsed.reshape(keep.shape)

    def inputs(self, extractor: nn.Module | None) -> Inputs[Tensor]:
        if extractor not in self._inputs:
            normalizer = self._normalizer
            self._inputs[extractor] = build_inputs(
                normalizer, normalizer.statistics, extractor, self._parts, self._previous
            )
        return self._inputs[extractor]

    def features(self, extractor: nn.Module | None) -> Tensor:
        """Of the steps that follow the burn-in."""
        return self.inputs(extractor).features[self._burn_in * self._keep.shape[1] :]

    def run(
        self, network: LiquidNetwork, w: Weights[Tensor], sensory: Tensor, command: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Inter and command neurons over the steps that follow the burn-in, from the command neurons before it."""
        keep, elapsed, width = self._keep, self.elapsed, len(command)
        if start := self._burn_in:
            early, elapsed = (None, None) if elapsed is None else (elapsed[:start], elapsed[start:])
            with th.no_grad():
                command = network.unroll(w, sensory[: start * width], command, keep[:start], early, self._scan)[1][
                    -width:
                ]
            sensory, keep = sensory[start * width :], keep[start:]
        return network.unroll(w, sensory, command, keep, elapsed, self._scan)
