"""Box actions: a Gaussian squashed by tanh."""

import math

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor

from sb3_neuroflow.arrays import Array, Constants, ops
from sb3_neuroflow.spaces.actions import Actions, Distribution, PolicyTerms

_LARGEST_BOUND = 1e18
_STD_SHIFT = 0.7  # so that an output of 0 explores widely
_EDGE = 1e-6  # keeps logarithms finite at the bounds
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class ContinuousActions(Actions):
    stored_dtype, nothing = np.float32, 0

    def __init__(self, space: spaces.Box) -> None:
        low, high = (bound.astype(np.float64).reshape(1, -1) for bound in (space.low, space.high))
        if not (np.abs([low, high]) < _LARGEST_BOUND).all():
            raise ValueError(
                f"The action space {space} needs finite bounds of a realistic size, since actions are spread "
                "between them. Give the Box the range that the env really accepts, such as Box(-1, 1)."
            )
        if not np.issubdtype(space.dtype, np.floating):
            raise ValueError(f"The action space {space} holds integers. Use MultiDiscrete, or a Box of floats.")
        self.space, self.shape = space, space.shape
        self.size = self.n_features = low.size
        self.n_free = int((high > low).sum())  # entries whose bounds differ
        bounds = dict(low=low, high=high, centre=(low + high) / 2, radius=(high - low) / 2)
        self._constants = Constants(
            {name: value.astype(space.dtype) for name, value in bounds.items()}
            | {"free": (high > low).astype(np.float32)}
        )

    def features(self, stored: Array) -> Array:
        return stored if self.n_free == self.size else stored * self._constants.like(stored)["free"]

    def to_env(self, stored: Array) -> Array:
        c = self._constants.like(stored)
        action = ops(stored).clip(stored * c["radius"] + c["centre"], c["low"], c["high"])
        return action.reshape((-1, *self.shape))

    def holds(self, rows: np.ndarray) -> np.ndarray:
        c = self._constants.numpy
        return np.abs(rows - c["centre"]) <= 1.001 * np.where(c["free"], c["radius"], 1)

    def scaled(self, rows: Array) -> Array:
        """``from_env`` without its check."""
        c = self._constants.like(rows)
        return ops(rows).floats((rows - c["centre"]) / (c["radius"] + (1 - c["free"])))

    def from_env(self, action: ArrayLike) -> np.ndarray:
        if not self.holds(rows := self._as_rows(action)).all():
            raise ValueError(f"The action {rows.tolist()} is outside the action space {self.space}; clip it first.")
        return self.scaled(rows)

    def check_stored(self, stored: np.ndarray) -> None:
        if not np.abs(stored).max() <= 1.001:
            raise ValueError(
                f"The replay buffer takes Box actions scaled to [-1, 1], as in SB3, but got {stored.tolist()}. "
                "Pass model.policy.scale_action(action)."
            )

    def random(self, rng: np.random.Generator, rows: int, masks: np.ndarray | None) -> np.ndarray:
        return rng.uniform(-1, 1, (rows, self.size)).astype(np.float32)

    def distribution(self, log_std_bounds: tuple[float, float]) -> SquashedGaussian:
        return SquashedGaussian(self, log_std_bounds)


class SquashedGaussian(Distribution):
    def __init__(self, actions: ContinuousActions, log_std_bounds: tuple[float, float]) -> None:
        self.actions, self.log_std_bounds = actions, log_std_bounds
        self.n_noise, self.n_outputs = actions.size, 2 * actions.size
        self.entropy_range = -math.inf, actions.n_free * math.log(2)

    def gaussian(self, outputs: Array) -> tuple[Array, Array]:
        """Mean and log standard deviation, before the squashing."""
        (low, high), size = self.log_std_bounds, self.actions.size
        return outputs[..., :size], low + (high - low) * ops(outputs).sigmoid(outputs[..., size:] + _STD_SHIFT)

    def output_for(self, log_std: float) -> float:
        low, high = self.log_std_bounds
        share = min(max((log_std - low) / (high - low or 1), 0.05), 0.95)
        return math.log(share / (1 - share)) - _STD_SHIFT

    def choose(self, outputs: Array, normal: Array | None, masks: Array | None) -> Array:
        xp = ops(outputs)
        if normal is None:
            return xp.tanh(outputs[..., : self.actions.size])
        mean, log_std = self.gaussian(outputs)
        return xp.tanh(mean + xp.exp(log_std) * normal)

    def _surprise(self, normal: Tensor, log_std: Tensor, unsquashed: Tensor) -> Tensor:
        """-log pi(a) for a = tanh(unsquashed), in the stored form's units, where unsquashed = mean + std * normal."""
        # log(1 - a^2), in a form that stays exact and keeps its gradient where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - unsquashed - th.nn.functional.softplus(-2 * unsquashed))
        return self.actions.features(log_std + log_slope + (0.5 * normal * normal + _LOG_SQRT_2PI)).sum(-1)

    def terms(self, outputs: Tensor, normal: Tensor, masks: Tensor | None) -> PolicyTerms:
        mean, log_std = self.gaussian(outputs)
        unsquashed = th.addcmul(mean, std := log_std.exp(), normal)
        entropy = self._surprise(normal, log_std, unsquashed)
        return PolicyTerms(self.actions.features(unsquashed.tanh()), entropy, 1.0, gaussian=(mean, std))

    def log_prob(self, outputs: Tensor, stored: Tensor, masks: Tensor | None) -> Tensor:
        mean, log_std = self.gaussian(outputs)
        unsquashed = stored.clamp(_EDGE - 1, 1 - _EDGE).atanh()
        return -self._surprise((unsquashed - mean) / log_std.exp(), log_std, unsquashed)
