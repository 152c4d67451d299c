"""Discrete, MultiDiscrete and MultiBinary actions: independent categorical branches, with one-hot features."""

import math

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor

from sb3_neuroflow.arrays import Array, Constants, ops
from sb3_neuroflow.spaces.actions import Actions, Distribution, PolicyTerms

_ILLEGAL = -1e9  # finite, so that probability * log-probability is 0 rather than NaN


def branches_of(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The number of choices in each branch of a discrete space, and each branch's first value."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], np.int64), np.array([space.start], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64)
    entries = math.prod(space.shape or ())
    return np.full(entries, 2), np.zeros(entries, np.int64)


class OneHot:
    """Turns a value for each branch, (..., branches), into one-hot features that lie side by side."""

    def __init__(self, counts: np.ndarray, starts: np.ndarray) -> None:
        values = [start + np.arange(count) for count, start in zip(counts, starts, strict=True)]
        self._constants = Constants(
            dict(branch=np.repeat(np.arange(len(counts)), counts), value=np.concatenate(values))
        )
        self._single, self.size = len(counts) == 1, int(counts.sum())

    def __call__(self, x: Array) -> Array:
        c = self._constants.like(x)
        return ops(x).floats((x if self._single else x[..., c["branch"]]) == c["value"])


class DiscreteActions(Actions):
    stored_dtype = np.int64

    def __init__(self, space: spaces.Space) -> None:
        self.counts, self.starts = _, starts = branches_of(space)
        self._one_hot, self.nothing = OneHot(self.counts, starts), int(starts.min()) - 1
        self.space, self.shape, self.size, self.n_features = space, space.shape or (), len(starts), self._one_hot.size
        # Branches sit side by side in a table as wide as the widest; `real` marks the cells in use.
        self._widest = int(self.counts.max())
        self._ragged = bool((self.counts != self._widest).any())
        real = np.arange(self._widest) < self.counts[:, None]
        self._constants = Constants(
            dict(
                start=starts,
                real=real,
                feature_of_cell=np.where(real, real.cumsum().reshape(real.shape) - 1, 0),
                cell_of_feature=np.flatnonzero(real),
                uniform=np.repeat(1 / self.counts, self.counts).astype(np.float32),
            )
        )

    def by_branch(self, x: Array, padding: float) -> Array:
        """(..., n_features) -> (..., branches, widest)."""
        if not self._ragged:
            return x.reshape((*x.shape[:-1], self.size, self._widest))
        c = self._constants.like(x)
        return ops(x).where(c["real"], x[..., c["feature_of_cell"]], padding)

    def by_feature(self, table: Array) -> Array:
        """The reverse of ``by_branch``."""
        flat = table.reshape((*table.shape[:-2], self.size * self._widest))
        return flat[..., self._constants.like(flat)["cell_of_feature"]] if self._ragged else flat

    def legal(self, scores: Array, masks: Array | None) -> Array:
        """Scores by branch, in which illegal choices and unused cells lose to any other."""
        return self.by_branch(scores if masks is None else ops(scores).where(masks, scores, _ILLEGAL), _ILLEGAL)

    def best(self, scores: Array, masks: Array | None) -> Array:
        """The stored action that takes each branch's highest legal score."""
        return self.legal(scores, masks).argmax(-1) + self._constants.like(scores)["start"]

    def centred(self, features: Array) -> Array:
        """Features less those of a uniformly random action."""
        return features - self._constants.like(features)["uniform"]

    def features(self, stored: Array) -> Array:
        return self._one_hot(stored)

    def to_env(self, stored: Array) -> Array:
        action = stored.reshape((-1, *self.shape))
        return action.astype(self.space.dtype) if isinstance(action, np.ndarray) else action

    def from_env(self, action: ArrayLike) -> np.ndarray:
        rows = self._as_rows(action)
        self.check_stored(rows)
        return rows.astype(np.int64)

    def holds(self, rows: np.ndarray) -> np.ndarray:
        start = self._constants.numpy["start"]
        return (rows >= start) & (rows < start + self.counts) & (rows % 1 == 0)

    def check_stored(self, stored: np.ndarray) -> None:
        if np.count_nonzero(self.features(stored)) != stored.size:
            raise ValueError(f"The action {stored.tolist()} is outside the action space {self.space}.")

    def read_masks(self, masks: ArrayLike, rows: int) -> np.ndarray:
        flags = np.asarray(masks, dtype=bool)
        if flags.size != rows * self.n_features:
            raise ValueError(
                f"Action masks must have shape ({rows}, {self.n_features}): a row per observation, with a flag for "
                f"each choice of each branch of {self.space}. Got {flags.shape}."
            )
        flags = flags.reshape(rows, -1)
        stuck = ~self.by_branch(flags, False).any(-1).all(-1)
        if stuck.any():
            raise ValueError(
                f"The action mask of env {stuck.argmax()} allows no action. "
                "Every state that is not terminal needs a legal action, in each branch."
            )
        return flags

    def random(self, rng: np.random.Generator, rows: int, masks: np.ndarray | None) -> np.ndarray:
        return self.best(rng.random((rows, self.n_features)), masks)

    def distribution(self, log_std_bounds: tuple[float, float]) -> Categorical:
        return Categorical(self)


class Categorical(Distribution):
    n_noise = 0

    def __init__(self, actions: DiscreteActions) -> None:
        self.actions, self.n_outputs = actions, actions.n_features
        self.entropy_range = 0.0, float(np.log(actions.counts).sum())

    def probabilities(self, outputs: Array, masks: Array | None) -> Array:
        """(..., n_features); each branch sums to 1."""
        return self.actions.by_feature(ops(outputs).softmax(self.actions.legal(outputs, masks)))

    def _log_probabilities(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        return self.actions.by_feature(self.actions.legal(outputs, masks).log_softmax(-1))

    def choose(self, outputs: Array, normal: Array | None, masks: Array | None) -> Array:
        if normal is not None:  # the Gumbel-max trick, with Gumbel noise made from the normal noise
            gumbel = -th.special.log_ndtr(th.as_tensor(normal)).neg_().log_()
            outputs = outputs + (gumbel.numpy() if isinstance(outputs, np.ndarray) else gumbel)
        return self.actions.best(outputs, masks)

    def terms(self, outputs: Tensor, normal: Tensor, masks: Tensor | None) -> PolicyTerms:
        log_p, most = self._log_probabilities(outputs, masks), self.entropy_range[1]
        p = log_p.exp()
        share: Tensor | float = 1.0
        if masks is not None and most > 0:
            share = self.actions.by_branch(masks.float(), 0.0).sum(-1).clamp(min=1).log().sum(-1) / most
        return PolicyTerms(p, -(p * log_p).sum(-1), share, log_p)

    def log_prob(self, outputs: Tensor, stored: Tensor, masks: Tensor | None) -> Tensor:
        total = (self._log_probabilities(outputs, masks) * self.actions.features(stored)).sum(-1)
        return th.where(total < _ILLEGAL / 2, -math.inf, total)
