"""Sampling windows by their TD error. A window's priority is kept in the row where it starts."""

import numpy as np

from sb3_neuroflow import acceleration
from sb3_neuroflow.replay import sum_tree
from sb3_neuroflow.replay.sequences import Sequences

# Added to each error. A window whose error was small by chance would otherwise be drawn rarely, with a huge weight.
SHARE_OF_MEAN, FLOOR = 0.3, 1e-3  # errors are in the critic's own units
EXPONENT_STEP = 0.01  # a new exponent means a new tree, so a schedule is followed in steps of this size


class Priorities:
    """An index over the buffer's ``priority`` column, rebuilt from it when needed and never saved."""

    def __init__(self, sequences: Sequences, fast: bool = True) -> None:
        self.sequences, self.steps = sequences, sequences.steps  # the table is replaced when its rows move
        self._assign_leaves = acceleration.compiled(sum_tree.assign, fast)
        self._find = acceleration.compiled(sum_tree.find, fast)
        self._tree, self._exponent, self._indexed = np.zeros(0), -1.0, 0

    def _catch_up(self, exponent: float) -> None:
        sequences, column = self.sequences, self.sequences.steps["priority"]
        if abs(exponent - self._exponent) >= EXPONENT_STEP or len(self._tree) < 2 * sequences.count:
            stored = column[: sequences.count]
            stored[stored == 0] = sequences.fresh_priority
            self._tree = sum_tree.build(stored.astype(np.float64) ** exponent, len(column))
            self._exponent = exponent
        elif sequences.appended > self._indexed:
            rows = sequences.latest(sequences.appended - self._indexed)
            self._assign(rows, np.full(len(rows), sequences.fresh_priority, np.float32))
        self._indexed = sequences.appended

    def _assign(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        self.sequences.steps["priority"][rows] = priorities
        self._assign_leaves(self._tree, rows, priorities.astype(np.float64) ** self._exponent)

    def sample(self, uniform: np.ndarray, exponent: float, correction: float) -> tuple[np.ndarray, np.ndarray]:
        """A starting row for each of the numbers in [0, 1), and importance weights with a mean of 1.

        P(i) = priority_i ** exponent / sum,  weight_i is proportional to P(i) ** -correction
        """
        self._catch_up(exponent)
        rows = self._find(self._tree, uniform)
        weights = self._tree[rows + len(self._tree) // 2] ** -correction
        return rows, (weights * (len(rows) / weights.sum())).astype(np.float32)

    def update(self, rows: np.ndarray, errors: np.ndarray) -> None:
        priorities = errors + np.float32(SHARE_OF_MEAN * errors.mean() + FLOOR)
        self._assign(rows, priorities)
        # New windows start at the largest recent error. The largest ever would soon crowd out all the rest.
        self.sequences.fresh_priority = max(float(priorities.max()), 0.99 * self.sequences.fresh_priority)
