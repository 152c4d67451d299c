"""What the buffer hands to the learner."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Generic

from sb3_neuroflow.arrays import Array


@dataclass(slots=True)
class Windows(Generic[Array]):
    """Stretches of experience, time first. A row is a step, or the last observation of a sequence."""

    observations: dict[str, Array]  # raw parts, (T, B, size)
    earlier: dict[
        str, Array
    ]  # the Box parts of the step before the first row, or its own if that is gone, (1, B, size)
    actions: Array  # (T + 1, B, size): the action before each row, and so the one in it at the next index
    has_past: Array  # 0 where a row starts an episode, (T, B)
    is_step: Array  # (T, B)
    signals: Array  # reward, then negated cost, (T, B, S)
    survives: Array  # 0 where the step led to a terminal state, (T, B)
    memories: Array  # the actor's and the critic's before the first row, (1, B, width)
    masks: Array | None = None  # (T, B, n_features)

    def flat(self, keys: Collection[str], earlier_keys: Collection[str]) -> list[Array]:
        """The arrays in a list, with the parts in the order of the keys."""
        parts = [self.observations[key] for key in keys] + [self.earlier[key] for key in earlier_keys]
        others = [self.actions, self.has_past, self.is_step, self.signals, self.survives, self.memories]
        return parts + others + ([] if self.masks is None else [self.masks])

    @staticmethod
    def from_flat(arrays: Sequence[Array], keys: Collection[str], earlier_keys: Collection[str]) -> Windows[Array]:
        rest = iter(arrays)
        return Windows({key: next(rest) for key in keys}, {key: next(rest) for key in earlier_keys}, *rest)
