"""Running a policy's networks over windows of observations."""

from typing import Any

import torch as th
from torch import Tensor

from sb3_neuroflow.liquid.arrays import Arrays
from sb3_neuroflow.policies.stepper import features_of


class Unrolled:
    """Windows, prepared once for every network that reads them. Results have one row per (step, window).

    :param observations: raw parts, (T, B, size)
    :param previous: the features of the action before each step, (T, B, n_features)
    :param keep: 0 where a step starts an episode, (T, B)
    :param states: the actor's and the critic's before the first step, side by side
    :param burn_in: steps at the start that only bring the states up to date
    """

    def __init__(
        self, policy: Any, observations: Arrays, previous: Tensor, keep: Tensor, states: Tensor, burn_in: int = 0
    ) -> None:
        self.normalizer, self.burn_in, self.keep = policy.normalizer, burn_in, keep
        statistics = self.normalizer.arrays(numpy=False)
        parts = {key: x.flatten(0, 1) for key, x in observations.items()}
        self.prepared = self.normalizer.prepare(statistics, parts)
        elapsed = self.normalizer.elapsed(statistics, parts)
        self.elapsed = None if elapsed is None else elapsed.reshape(keep.shape)
        self.previous = (previous * keep[..., None]).flatten(0, 1)
        self.actor_state, self.critic_state = states.tensor_split([policy.actor.n_command], 1)
        self._latest: tuple[Any, Tensor, Tensor] | None = None

    def _inputs(self, network: Any, frozen_features: bool) -> tuple[Tensor, Tensor]:
        if self._latest is None or self._latest[0] is not network.features_extractor:
            features = features_of(network, self.normalizer, self.prepared)
            self._latest = network.features_extractor, features, th.cat((features, self.previous), 1)
        _, features, inputs = self._latest
        return (features.detach(), inputs.detach()) if frozen_features else (features, inputs)

    def run(
        self, network: Any, w: Arrays, state: Tensor, frozen_features: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Features, inter neurons and command neurons over the steps that follow the burn-in."""
        features, inputs = self._inputs(network, frozen_features)
        keep, elapsed, width = self.keep, self.elapsed, len(state)
        if start := self.burn_in:
            early, elapsed = (None, None) if elapsed is None else (elapsed[:start], elapsed[start:])
            with th.no_grad():
                state = network.unroll(w, inputs[: start * width], state, keep[:start], early)[1][-width:]
            features, inputs, keep = features[start * width :], inputs[start * width :], keep[start:]
        inter, command = network.unroll(w, inputs, state, keep, elapsed)
        return features, inter, command
