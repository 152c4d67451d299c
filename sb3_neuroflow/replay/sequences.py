"""A ring of steps, linked into sequences.

Each step is a row, and an observation is stored once. Only the last step of a sequence keeps its
next observation, in a small table of *ends*. A window is a walk over *nodes*: node ``2 r`` is row
``r``, and node ``2 r + 1`` is the end that follows it. From an end the walk goes on to the env's
next episode, or stays put if there is none. These links always point to newer rows, so overwriting
the oldest row breaks none, and the layout does not depend on the number of envs. A row's link to the
step before it can be broken so, and is checked when it is used.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_neuroflow import acceleration
from sb3_neuroflow.replay.table import Schema, Table
from sb3_neuroflow.spaces.observations import Parts

NONE = -1
_COUNTERS = ("cursor", "appended", "fresh_priority", "newest", "open")


class Walk(NamedTuple):
    rows: np.ndarray  # (steps, windows)
    is_end: np.ndarray


def _follow(successor: np.ndarray, path: np.ndarray) -> None:
    for t in range(1, len(path)):
        path[t] = successor[path[t - 1]]


class Sequences:
    """
    :param seen: the columns that describe an observation; ends have these too
    :param other: the remaining columns of a step, which must include ``action``
    """

    def __init__(self, capacity: int, seen: Schema, other: Schema) -> None:
        self.capacity, self.seen = capacity, list(seen)
        links: Schema = {"next": ((2,), np.int32), "before": ((), np.int32), "end": ((), np.int32)}
        links["has_past"] = (), bool
        self.steps = Table(seen | other | links | {"previous_action": other["action"]}, capacity)
        self.ends = Table(seen, capacity)
        self.count = self.cursor = self.appended = self._ends_used = 0
        self.fresh_priority = 1.0  # for windows that have no error yet
        self._free_ends: list[int] = []
        self.fast = False  # whether the accelerator may be used, which only a learner knows
        self.cut(0)

    def cut(self, n_envs: int) -> None:
        """Join nothing that follows to what is stored."""
        self.newest = np.full(n_envs, NONE)
        self.open = np.zeros(n_envs, dtype=bool)

    def continues(self, seen: Parts) -> np.ndarray:
        """Which envs show the observation that their newest step led to, in an episode that has not ended."""
        same = self.open.copy()
        if np.count_nonzero(same):
            slots = self.steps["end"].take(self.newest, mode="clip")
            for name in self.seen:
                same &= (self.ends[name].take(slots, 0, mode="clip") == seen[name]).all(1)
        return same

    def append(
        self, step: Parts, next_seen: Parts, done: np.ndarray, continues: np.ndarray, past: Parts | None
    ) -> np.ndarray:
        """Store one step of each env, and return the rows.

        :param past: ``has_past`` and ``previous_action``, if known better than from the rows before
        """
        n, before = len(done), self.newest
        self.steps.reserve(min(self.count + n, self.capacity))
        steps = self.steps.columns
        rows: np.ndarray = np.arange(self.cursor, self.cursor + n) % self.capacity
        if past is None:
            past = {"has_past": continues, "previous_action": steps["action"].take(before, 0, mode="clip")}
        slots: np.ndarray = steps["end"].take(before, mode="clip")  # a sequence that goes on keeps its end
        if np.count_nonzero(continues) == n:
            steps["end"][before] = NONE
            steps["next"][before, 0] = 2 * rows
        else:
            steps["end"][before[continues]] = NONE
            steps["next"][before[continues], 0] = 2 * rows[continues]
            # A window can run on into a new episode, since that starts from zeros, but not into a fragment.
            follows = ~continues & (before != NONE) & ~past["has_past"]
            steps["next"][before[follows], 1] = 2 * rows[follows]
        overwritten = self.count + n - self.capacity
        if overwritten > 0:
            self._free_ends += [slot for slot in steps["end"][rows[-overwritten:]].tolist() if slot != NONE]
        for env in (~continues).nonzero()[0]:
            slots[env] = self._take_end()
        for name, value in (*step.items(), *past.items()):
            steps[name][rows] = value
        for name in self.seen:
            self.ends[name][slots] = next_seen[name]
        steps["before"][rows] = np.where(continues, before, rows)
        steps["end"][rows], steps["next"][rows] = slots, (2 * rows + 1)[:, None]
        self.count, self.cursor = min(self.count + n, self.capacity), (self.cursor + n) % self.capacity
        self.newest, self.open, self.appended = rows, ~done, self.appended + n
        return rows

    def _take_end(self) -> int:
        if self._free_ends:
            return self._free_ends.pop()
        self._ends_used += 1
        self.ends.reserve(self._ends_used)
        return self._ends_used - 1

    def walk(self, starts: np.ndarray, length: int) -> Walk:
        path = np.empty((length, len(starts)), np.int64)
        path[0] = 2 * starts
        acceleration.compiled(_follow, self.fast)(self.steps["next"].reshape(-1), path)
        return Walk(path >> 1, (path & 1).astype(bool))

    def earlier(self, rows: np.ndarray) -> np.ndarray:
        """The step that led to each row; the row itself if there was none, or if it has been overwritten."""
        before = self.steps["before"].take(rows)
        return np.where(self.steps["next"].reshape(-1).take(2 * before) == 2 * rows, before, rows)

    def onto_episode_starts(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Move each window that holds the start of an episode on to there, so that it holds all of it that fits."""
        walk = self.walk(starts, length)
        begins = ~(self.steps["has_past"].take(walk.rows) | walk.is_end)
        return walk.rows[begins.argmax(0), np.arange(len(starts))]

    def observations(self, walk: Walk) -> Parts:
        """The ``seen`` columns along a walk, each (steps, windows, size)."""
        gathered = {name: self.steps[name].take(walk.rows, 0) for name in self.seen}
        slots = self.steps["end"].take(walk.rows[walk.is_end])
        if len(slots):
            for name, values in gathered.items():
                values[walk.is_end] = self.ends[name].take(slots, 0)
        return gathered

    def latest(self, count: int) -> np.ndarray:
        """The newest ``count`` rows that are still stored, oldest first."""
        return np.arange(self.cursor - min(count, self.count), self.cursor) % self.capacity

    def resize(self, capacity: int) -> None:
        """Put the rows in order of age, in a ring of a capacity that holds them all."""
        order = self.latest(self.count)
        shift = int(order[0]) if self.count else 0
        self.steps = self.steps.select(order if shift else slice(self.count), capacity)
        self.steps["next"][:] = (self.steps["next"] - 2 * shift) % (2 * self.capacity)
        self.steps["before"][:] = (self.steps["before"] - shift) % self.capacity
        self.newest = np.where(self.newest == NONE, NONE, (self.newest - shift) % self.capacity)
        self.ends = self.ends.select(slice(self._ends_used), capacity)
        self.capacity, self.cursor = capacity, self.count % capacity

    def __getstate__(self) -> dict[str, Any]:
        steps = self.steps.select(slice(self.count), self.capacity)
        return {**self.__dict__, "steps": steps, "ends": self.ends.select(slice(self._ends_used), self.capacity)}

    def as_saved(self) -> dict[str, Any]:
        """Arrays and numbers, of the filled rows only."""
        state = self.__getstate__()
        tables = {name: state[name].columns for name in ("steps", "ends")}
        return tables | {name: state[name] for name in _COUNTERS} | {"free_ends": np.array(self._free_ends, np.int64)}

    def restore(self, saved: dict[str, Any]) -> None:
        """Fill this empty ring with what ``as_saved`` gave."""
        self.steps.restore(saved["steps"])
        self.ends.restore(saved["ends"])
        self.count, self._ends_used, self._free_ends = (
            self.steps.allocated,
            self.ends.allocated,
            saved["free_ends"].tolist(),
        )
        vars(self).update({name: saved[name] for name in _COUNTERS})
        links, ends = np.column_stack((self.steps["next"], 2 * self.steps["before"])), self.steps["end"]
        if (
            self.count > self.capacity
            or ((links < 0) | (links >= 2 * self.count)).any()
            or (ends >= self._ends_used).any()
        ):
            raise ValueError("it is damaged: its steps point outside the buffer.")
