"""What the rest of the package asks of an action space.

An action has three forms. The *env* form has the space's shape, type and units. The *stored* form
is SB3's buffer action, (rows, size): within [-1, 1] for a Box, the env's integers otherwise. The
*features* are what networks read, (rows, n_features); all zeros stands for "no action yet".
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor

from sb3_neuroflow.liquid.arrays import Array, Arrays, DualModule
from sb3_neuroflow.liquid.networks import Critic


class PolicyTerms(NamedTuple):
    """The actor's part in the losses, one row per observation."""

    features: Tensor  # a differentiable sample, or the exact mean where Q is linear in the features
    entropy: Tensor
    target_share: Tensor | float  # how much of the entropy target applies, given the legal actions


class ActionType(DualModule, ABC):
    space: spaces.Space
    shape: tuple[int, ...]
    size: int
    stored_dtype: type
    n_features: int
    n_actor_outputs: int
    n_critic_inputs: int
    n_critic_outputs: int
    n_update_noise: int  # random numbers per row that `policy_terms` needs
    default_n_steps: int
    ensemble_methods: tuple[str, ...]  # the first is the default

    @abstractmethod
    def features(self, stored: Array) -> Array: ...

    @abstractmethod
    def to_env(self, stored: Array) -> Array:
        """(rows, *shape), in the env's units."""

    @abstractmethod
    def from_env(self, action: Any) -> np.ndarray:
        """The stored form of one action or a batch; a ValueError if it is outside the space."""

    @abstractmethod
    def check_stored(self, stored: np.ndarray) -> None: ...

    @abstractmethod
    def read_masks(self, masks: Any, rows: int) -> np.ndarray:
        """sb3-contrib's action masks as checked booleans, (rows, n_features)."""

    @abstractmethod
    def choose(self, outputs: Array, normal: Array | None, masks: Array | None) -> Array:
        """A stored action from the actor's outputs: the mode, or a draw given ``normal`` (rows, n_features)."""

    @abstractmethod
    def random(self, rng: np.random.Generator, rows: int, masks: np.ndarray | None) -> np.ndarray:
        """Uniformly random, legal, stored actions."""

    @abstractmethod
    def entropy_target(self, requested: float | str) -> float: ...

    @abstractmethod
    def policy_terms(self, outputs: Tensor, normal: Tensor, masks: Tensor | None) -> PolicyTerms: ...

    @abstractmethod
    def traces(self, policy_features: Tensor, taken: Tensor) -> Tensor | None:
        """How far an n-step return may follow each stored action, (rows,); None means all the way."""

    @abstractmethod
    def log_prob(self, outputs: Tensor, stored: Tensor, masks: Tensor | None) -> Tensor: ...

    @abstractmethod
    def probabilities(self, outputs: Array, masks: Array | None) -> Array: ...

    @abstractmethod
    def combine(
        self, method: str, stored: Array, outputs: Array, weights: Array, normal: Array | None, masks: Array | None
    ) -> Array:
        """An ensemble's stored action, from arrays that have a leading axis of members. Weights sum to 1."""

    @abstractmethod
    def disagreement(self, stored: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """How far the members' actions lie apart, from 0 to 1, (rows,)."""

    @abstractmethod
    def assess(self, critic: Critic, w: Arrays, command: Tensor, features: Tensor) -> Tensor:
        """As much of the critic's heads as can be computed without knowing the action."""

    @abstractmethod
    def q_values(self, critic: Critic, w: Arrays, assessed: Tensor, action_features: Tensor) -> Tensor:
        """Each head's value, (heads, rows)."""

    @abstractmethod
    def pool_critics(self, q: Tensor) -> Tensor:
        """One value from the twin critics: (signals, critics, rows) -> (signals, rows)."""

    def _as_rows(self, action: Any) -> np.ndarray:
        action = np.asarray(action)
        if action.size == 0 or action.size % self.size:
            raise ValueError(f"An action of shape {action.shape} does not fit the action space {self.space}.")
        return action.reshape(-1, self.size)
