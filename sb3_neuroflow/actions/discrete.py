"""Discrete, MultiDiscrete and MultiBinary actions: independent categorical branches.

Q is a state value plus one centred advantage per branch. That is linear in the one-hot features,
so its exact mean under the policy is Q of the probabilities, with no sum over joint actions.
"""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_neuroflow.actions.base import ActionType, PolicyTerms
from sb3_neuroflow.liquid.arrays import Array, Arrays, ops
from sb3_neuroflow.liquid.networks import Critic

DEFAULT_ENTROPY_SHARE = 0.3
_ILLEGAL = -1e9  # finite, so that probability * log-probability is 0 rather than NaN


def branches_of(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The number of choices in each branch of a discrete space, and each branch's first value."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], np.int64), np.array([space.start], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64)
    entries = math.prod(space.shape or ())
    return np.full(entries, 2), np.zeros(entries, np.int64)


def one_hot_layout(counts: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each one-hot feature, its branch and the value that turns it on."""
    values = [start + np.arange(count) for count, start in zip(counts, starts, strict=True)]
    return np.repeat(np.arange(len(counts)), counts), np.concatenate(values)


class DiscreteActions(ActionType):
    stored_dtype = np.int64
    default_n_steps = 6
    n_critic_inputs = n_update_noise = 0
    ensemble_methods = ("vote", "probabilities")

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.counts, self.starts = branches_of(space)
        self.space, self.shape, self.size = space, space.shape or (), len(self.counts)
        self.n_features = self.n_actor_outputs = int(self.counts.sum())
        self.n_critic_outputs = self.n_features + 1
        self.max_entropy = float(np.log(self.counts).sum())
        branch, value = one_hot_layout(self.counts, self.starts)
        # Branches sit side by side in a table as wide as the widest; `real` marks the cells in use.
        self._widest = int(self.counts.max())
        self._ragged = bool((self.counts != self._widest).any())
        real = np.arange(self._widest) < self.counts[:, None]
        feature_of_cell = np.where(real, real.cumsum().reshape(real.shape) - 1, 0)
        constants = dict(branch=branch, value=value, start=self.starts, real=real, feature_of_cell=feature_of_cell)
        constants |= dict(cell_of_feature=np.flatnonzero(real), share=(1 / self.counts[branch]).astype(np.float32))
        for name, constant in constants.items():
            self.add_constant(name, constant)

    def by_branch(self, x: Array, padding: float) -> Array:
        """(..., n_features) -> (..., branches, widest)."""
        if not self._ragged:
            return x.reshape((*x.shape[:-1], self.size, self._widest))
        c = self.constants(x)
        return ops(x).where(c["real"], x[..., c["feature_of_cell"]], padding)

    def _by_feature(self, table: Array) -> Array:
        flat = table.reshape((*table.shape[:-2], self.size * self._widest))
        return flat[..., self.constants(flat)["cell_of_feature"]] if self._ragged else flat

    def _legal_logits(self, outputs: Array, masks: Array | None) -> Array:
        return self.by_branch(outputs if masks is None else ops(outputs).where(masks, outputs, _ILLEGAL), _ILLEGAL)

    def features(self, stored: Array) -> Array:
        c = self.constants(stored)
        return ops(stored).floats((stored if self.size == 1 else stored[..., c["branch"]]) == c["value"])

    def to_env(self, stored: Array) -> Array:
        action = stored.reshape((-1, *self.shape))
        return action.astype(self.space.dtype) if isinstance(action, np.ndarray) else action

    def from_env(self, action: Any) -> np.ndarray:
        action = self._as_rows(action)
        self.check_stored(action)
        return action.astype(np.int64)

    def check_stored(self, stored: np.ndarray) -> None:
        if np.count_nonzero(self.features(stored)) != stored.size:
            raise ValueError(f"The action {stored.tolist()} is outside the action space {self.space}.")

    def read_masks(self, masks: Any, rows: int) -> np.ndarray:
        masks = np.asarray(masks, dtype=bool)
        if masks.size != rows * self.n_features:
            raise ValueError(
                f"Action masks must have shape ({rows}, {self.n_features}): a row per observation, with a flag for "
                f"each choice of each branch of {self.space}. Got {masks.shape}."
            )
        masks = masks.reshape(rows, -1)
        stuck = ~self.by_branch(masks, False).any(-1).all(-1)
        if stuck.any():
            raise ValueError(
                f"The action mask of env {stuck.argmax()} allows no action. "
                "Every state that is not terminal needs a legal action, in each branch."
            )
        return masks

    def probabilities(self, outputs: Array, masks: Array | None) -> Array:
        """(..., n_features); each branch sums to 1."""
        return self._by_feature(ops(outputs).softmax(self._legal_logits(outputs, masks)))

    def choose(self, outputs: Array, normal: Array | None, masks: Array | None) -> Array:
        if normal is not None:  # the Gumbel-max trick, with Gumbel noise made from the normal noise
            gumbel = -th.special.log_ndtr(th.as_tensor(normal)).neg_().log_()
            outputs = outputs + (gumbel if th.is_tensor(outputs) else gumbel.numpy())
        return self._legal_logits(outputs, masks).argmax(-1) + self.constants(outputs)["start"]

    def random(self, rng: np.random.Generator, rows: int, masks: np.ndarray | None) -> np.ndarray:
        return self.choose(rng.random((rows, self.n_features)), None, masks)

    def entropy_target(self, requested: float | str) -> float:
        if requested == "auto":
            return DEFAULT_ENTROPY_SHARE * self.max_entropy
        if not 0 <= float(requested) <= self.max_entropy:
            raise ValueError(
                f"target_entropy={requested} cannot be reached: the entropy of {self.space} lies between 0 and "
                f"log(n) = {self.max_entropy:.3f}. Use a value in that range, or 'auto'."
            )
        return float(requested)

    def policy_terms(self, outputs: Tensor, normal: Tensor, masks: Tensor | None) -> PolicyTerms:
        log_p = self._by_feature(self._legal_logits(outputs, masks).log_softmax(-1))
        p = log_p.exp()
        share: Tensor | float = 1.0
        if masks is not None and self.max_entropy > 0:
            share = self.by_branch(masks.float(), 0.0).sum(-1).clamp(min=1).log().sum(-1) / self.max_entropy
        return PolicyTerms(p, -(p * log_p).sum(-1), share)

    def traces(self, policy_features: Tensor, taken: Tensor) -> Tensor:
        chances = self.by_branch(policy_features * taken, 0.0).sum(-1)
        return chances.view(-1) if self.size == 1 else chances.log().sum(-1).exp()

    def log_prob(self, outputs: Tensor, stored: Tensor, masks: Tensor | None) -> Tensor:
        log_p = self._by_feature(self._legal_logits(outputs, masks).log_softmax(-1))
        total = (log_p * self.features(stored)).sum(-1)
        return th.where(total < _ILLEGAL / 2, -math.inf, total)

    def combine(
        self, method: str, stored: Array, outputs: Array, weights: Array, normal: Array | None, masks: Array | None
    ) -> Array:
        xp, mean = ops(outputs), (self.probabilities(outputs, masks) * weights).sum(0)
        if method == "probabilities":
            return self.choose(mean if normal is None else xp.log(mean + 1e-30), normal, masks)
        # A tie goes to the action that is likelier on average, and then to the first.
        votes = self.by_branch((self.features(stored) * weights).sum(0), -1.0)
        tied = votes >= xp.amax(votes, -1)[..., None] - 1e-6
        return xp.where(tied, self.by_branch(mean, -1.0), -1.0).argmax(-1) + self.constants(outputs)["start"]

    def disagreement(self, stored: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return ((stored != chosen) * weights).sum(0).mean(-1)

    def assess(self, critic: Critic, w: Arrays, command: Tensor, features: Tensor) -> Tensor:
        return critic.other_layers(w, critic.first_layer(w, command, features))

    def q_values(self, critic: Critic, w: Arrays, assessed: Tensor, action_features: Tensor) -> Tensor:
        centred = action_features - self.constants(action_features)["share"]
        return (assessed * th.cat((centred, th.ones_like(centred[:, :1])), 1)).sum(-1)

    def pool_critics(self, q: Tensor) -> Tensor:
        return q.mean(1)  # the minimum leaves rarely tried actions undervalued for good
