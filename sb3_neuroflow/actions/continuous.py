"""Box actions: a Gaussian squashed by tanh."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_neuroflow.actions.base import ActionType, PolicyTerms
from sb3_neuroflow.liquid.arrays import Array, Arrays, ops
from sb3_neuroflow.liquid.networks import Critic

_LARGEST_BOUND = 1e18
_EDGE = 1e-6  # keeps logarithms finite at the bounds
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class ContinuousActions(ActionType):
    space: spaces.Box
    free: Tensor
    stored_dtype = np.float32
    default_n_steps = 1
    ensemble_methods = ("mean", "median")

    def __init__(self, space: spaces.Box, log_std_bounds: tuple[float, float]) -> None:
        super().__init__()
        low, high = (bound.astype(np.float64).reshape(1, -1) for bound in (space.low, space.high))
        if not (np.abs([low, high]) < _LARGEST_BOUND).all():
            raise ValueError(
                f"The action space {space} needs finite bounds of a realistic size, since actions are spread "
                "between them. Give the Box the range that the env really accepts, such as Box(-1, 1)."
            )
        if not np.issubdtype(space.dtype, np.floating):
            raise ValueError(f"The action space {space} holds integers. Use MultiDiscrete, or a Box of floats.")
        self.space, self.shape, self.size = space, space.shape, low.size
        self.n_features = self.n_critic_inputs = self.n_update_noise = self.size
        self.n_actor_outputs, self.n_critic_outputs = 2 * self.size, 1
        self.log_std_bounds = log_std_bounds
        for name, value in dict(low=low, high=high, centre=(low + high) / 2, radius=(high - low) / 2).items():
            self.add_constant(name, value.astype(space.dtype))
        self.add_constant("free", (high > low).astype(np.float32))
        self._has_fixed_entries = bool((high == low).any())

    def features(self, stored: Array) -> Array:
        return stored * self.constants(stored)["free"] if self._has_fixed_entries else stored

    def to_env(self, stored: Array) -> Array:
        c = self.constants(stored)
        action = ops(stored).clip(stored * c["radius"] + c["centre"], c["low"], c["high"])
        return action.reshape((-1, *self.shape))

    def from_env(self, action: Any) -> np.ndarray:
        c, action = self.arrays(numpy=True), self._as_rows(action)
        stored = ((action - c["centre"]) / np.where(c["free"], c["radius"], 1)).astype(np.float32)
        if not (np.abs(stored) <= 1.001).all():
            raise ValueError(f"The action {action.tolist()} is outside the action space {self.space}; clip it first.")
        return stored

    def check_stored(self, stored: np.ndarray) -> None:
        if not np.abs(stored).max() <= 1.001:
            raise ValueError(
                f"The replay buffer takes Box actions scaled to [-1, 1], as in SB3, but got {stored.tolist()}. "
                "Pass model.policy.scale_action(action)."
            )

    def read_masks(self, masks: Any, rows: int) -> np.ndarray:
        raise ValueError(f"Action masks need discrete actions, but the action space is {self.space}. Drop them.")

    def gaussian(self, outputs: Array) -> tuple[Array, Array]:
        """Mean and log standard deviation, before the squashing."""
        low, high = self.log_std_bounds
        return outputs[..., : self.size], low + (high - low) * ops(outputs).sigmoid(outputs[..., self.size :] + 0.7)

    def choose(self, outputs: Array, normal: Array | None, masks: Array | None) -> Array:
        xp = ops(outputs)
        if normal is None:
            return xp.tanh(outputs[..., : self.size])
        mean, log_std = self.gaussian(outputs)
        return xp.tanh(mean + xp.exp(log_std) * normal)

    def random(self, rng: np.random.Generator, rows: int, masks: np.ndarray | None) -> np.ndarray:
        return rng.uniform(-1, 1, (rows, self.size)).astype(np.float32)

    def entropy_target(self, requested: float | str) -> float:
        entries = float(self.free.sum())
        if requested == "auto":
            return -entries
        if float(requested) > entries * math.log(2):
            raise ValueError(
                f"target_entropy={requested} cannot be reached: uniform actions have an entropy of "
                f"{entries * math.log(2):.3f}. Use a lower value, or 'auto'."
            )
        return float(requested)

    def _surprise(self, normal: Tensor, log_std: Tensor, stored: Tensor) -> Tensor:
        """-log pi(a) for a = tanh(mean + std * normal), in the stored form's units."""
        per_entry = log_std + th.log(1 + _EDGE - stored * stored) + (0.5 * normal * normal + _LOG_SQRT_2PI)
        return self.features(per_entry).sum(-1)

    def policy_terms(self, outputs: Tensor, normal: Tensor, masks: Tensor | None) -> PolicyTerms:
        mean, log_std = self.gaussian(outputs)
        stored = th.addcmul(mean, log_std.exp(), normal).tanh()
        return PolicyTerms(self.features(stored), self._surprise(normal, log_std, stored), 1.0)

    def traces(self, policy_features: Tensor, taken: Tensor) -> None:
        return None

    def log_prob(self, outputs: Tensor, stored: Tensor, masks: Tensor | None) -> Tensor:
        mean, log_std = self.gaussian(outputs)
        stored = stored.clamp(_EDGE - 1, 1 - _EDGE)
        return -self._surprise((stored.atanh() - mean) / log_std.exp(), log_std, stored)

    def probabilities(self, outputs: Array, masks: Array | None) -> Array:
        raise ValueError("Box actions have a density, not probabilities. Use log_prob(actions).")

    def combine(
        self, method: str, stored: Array, outputs: Array, weights: Array, normal: Array | None, masks: Array | None
    ) -> Array:
        if method == "mean":
            return (stored * weights).sum(0)
        # The weighted median lies between the least action with half the weight at or below it, and its mirror image.
        xp, others, half = ops(stored), stored[:, None], 0.5 - 1e-6
        below, above = ((xp.floats(side) * weights[:, None]).sum(0) for side in (others <= stored, others >= stored))
        return (
            xp.amin(xp.where(below >= half, stored, 2.0), 0) + xp.amax(xp.where(above >= half, stored, -2.0), 0)
        ) / 2

    def disagreement(self, stored: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        deviations = self.features(stored - (stored * weights).sum(0))
        return np.sqrt((deviations**2 * weights).sum(0)).mean(-1)

    def assess(self, critic: Critic, w: Arrays, command: Tensor, features: Tensor) -> Tensor:
        return critic.first_layer(w, command, features)

    def q_values(self, critic: Critic, w: Arrays, assessed: Tensor, action_features: Tensor) -> Tensor:
        sums = th.baddbmm(assessed, action_features.expand(critic.n_heads, -1, -1), w["action"])
        return critic.other_layers(w, sums).squeeze(-1)

    def pool_critics(self, q: Tensor) -> Tensor:
        return q.amin(1)
