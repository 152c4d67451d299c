"""What the rest of the package asks of an action space: its forms, and a distribution over it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor

from sb3_neuroflow.arrays import Array


class PolicyTerms(NamedTuple):
    """The actor's part in the losses, one row per observation."""

    features: Tensor  # a differentiable sample, or the exact mean where Q is linear in the features
    entropy: Tensor
    target_share: Tensor | float  # how much of the entropy target applies, given the legal actions
    log_probabilities: Tensor | None = None  # of each choice, for discrete actions
    gaussian: tuple[Tensor, Tensor] | None = None  # its mean and standard deviation, for a Box


class Distribution(ABC):
    """Reads an actor's outputs, (rows, n_outputs), as a distribution over actions."""

    n_outputs: int
    n_noise: int  # random numbers per row that `terms` needs
    entropy_range: tuple[float, float]

    @abstractmethod
    def choose(self, outputs: Array, normal: Array | None, masks: Array | None) -> Array:
        """A stored action: the mode, or a draw given ``normal`` (rows, n_features)."""

    @abstractmethod
    def terms(self, outputs: Tensor, normal: Tensor, masks: Tensor | None) -> PolicyTerms: ...

    @abstractmethod
    def log_prob(self, outputs: Tensor, stored: Tensor, masks: Tensor | None) -> Tensor: ...


class Actions(ABC):
    """Converts between the three forms of an action.

    The *env* form has the space's shape, type and units. The *stored* form is SB3's buffer action, (rows, size):
    within [-1, 1] for a Box, the env's integers otherwise. The *features* are what networks read,
    (rows, n_features); all zeros stands for "no action yet".
    """

    space: spaces.Space
    shape: tuple[int, ...]
    size: int
    stored_dtype: type
    n_features: int
    nothing: int  # a stored value whose features are all zeros

    @abstractmethod
    def features(self, stored: Array) -> Array: ...

    @abstractmethod
    def to_env(self, stored: Array) -> Array:
        """(rows, *shape), in the env's units."""

    @abstractmethod
    def from_env(self, action: ArrayLike) -> np.ndarray:
        """The stored form of one action or a batch; a ValueError if it is outside the space."""

    @abstractmethod
    def holds(self, rows: np.ndarray) -> np.ndarray:
        """Which entries of actions in the env's units, (rows, size), lie within the space."""

    @abstractmethod
    def check_stored(self, stored: np.ndarray) -> None: ...

    @abstractmethod
    def random(self, rng: np.random.Generator, rows: int, masks: np.ndarray | None) -> np.ndarray:
        """Uniformly random, legal, stored actions."""

    @abstractmethod
    def distribution(self, log_std_bounds: tuple[float, float]) -> Distribution: ...

    def read_masks(self, masks: ArrayLike, rows: int) -> np.ndarray:
        """sb3-contrib's action masks as checked booleans, (rows, n_features)."""
        raise ValueError(f"Action masks need discrete actions, but the action space is {self.space}. Drop them.")

    def _as_rows(self, action: ArrayLike) -> np.ndarray:
        action = np.asarray(action)
        if action.size == 0 or action.size % self.size:
            raise ValueError(f"An action of shape {action.shape} does not fit the action space {self.space}.")
        return action.reshape(-1, self.size)
