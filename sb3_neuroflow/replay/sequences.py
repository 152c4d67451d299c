"""A ring of steps, linked into sequences.

Each step is a row, and an observation is stored once. Only the last step of a sequence keeps its
next observation, in a small table of *ends*. A window is a walk over *nodes*: node ``2 r`` is row
``r``, and node ``2 r + 1`` is the end that follows it. From an end the walk goes on to the env's
next episode, or stays put if there is none. These links always point to newer rows, so overwriting
the oldest row breaks none, and the layout does not depend on the number of envs. A row's link to the
step before it can be broken so, and is checked when it is used.

Logged steps are *kept*: they lie before the ring, and are never overwritten.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from sb3_neuroflow import acceleration
from sb3_neuroflow.replay.table import Schema, Table
from sb3_neuroflow.spaces.observations import Parts

NONE = -1
_LIVE_STEPS_FOR_HALF = 5000  # fewer would be learned by heart
_COUNTERS = ("kept", "cursor", "appended", "fresh_priority", "newest", "open")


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
        self.count = self.kept = self.cursor = self.appended = self._ends_used = 0
        self.fresh_priority = 1.0  # for windows that have no error yet
        self._free_ends: list[int] = []
        self.fast = False  # whether the accelerator may be used, which only a learner knows
        self.cut(0)

    def cut(self, n_envs: int) -> None:
        """Join nothing that follows to what is stored."""
        self.newest = np.full(n_envs, NONE)
        self.open = np.zeros(n_envs, dtype=bool)

    @contextmanager
    def only(self, envs: np.ndarray) -> Iterator[None]:
        """Within this, there are only the envs that are flagged. The sequences of the others are cut."""
        self.newest, self.open = self.newest[envs], self.open[envs]
        try:
            yield
        finally:
            theirs = self.newest, self.open
            self.cut(len(envs))
            self.newest[envs], self.open[envs] = theirs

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
        self.steps.reserve(min(self.count + n, self.steps.limit))
        steps = self.steps.columns
        rows: np.ndarray = np.arange(self.cursor, self.cursor + n) % self.capacity + self.kept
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
        overwritten = self.count + n - self.steps.limit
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
        self.count, self.cursor = min(self.count + n, self.steps.limit), (self.cursor + n) % self.capacity
        self.newest, self.open, self.appended = rows, ~done, self.appended + n
        return rows

    def _take_end(self) -> int:
        if self._free_ends:
            return self._free_ends.pop()
        self._ends_used += 1
        self.ends.reserve(self._ends_used)
        return self._ends_used - 1

    def keep(self, step: Parts, last_seen: Parts, lengths: np.ndarray) -> np.ndarray:
        """Store whole sequences for good, and return their rows. The ring's rows get new numbers.

        :param step: the steps of all sequences, one after another, with ``has_past`` and ``previous_action``
        :param last_seen: what each sequence's last step led to
        """
        rows = np.arange(self.kept, self.kept + lengths.sum(), dtype=np.int32)
        self.resize(self.capacity, len(rows))
        steps, span = self.steps.columns, slice(rows[0], rows[-1] + 1)
        for name, value in step.items():
            steps[name][span] = value
        lasts, slots = rows[lengths.cumsum() - 1], self._ends_used + np.arange(len(lengths))
        steps["before"][span], steps["end"][span] = rows - step["has_past"], NONE
        steps["next"][span, 0], steps["next"][span, 1] = 2 * rows + 2, 2 * rows + 1
        steps["next"][lasts, 0], steps["end"][lasts] = 2 * lasts + 1, slots
        steps["next"][lasts[:-1], 1] = 2 * lasts[:-1] + 2
        self._ends_used += len(lengths)
        self.ends.reserve(self._ends_used)
        for name in self.seen:
            self.ends[name][slots] = last_seen[name]
        return rows

    def draw(self, uniform: np.ndarray, recency: float = 1.0) -> np.ndarray:
        """A row for each number in [0, 1). Live steps get up to half of the draws, however many are logged.

        :param recency: a live step's age, as a share of the oldest, is a uniform number to this power
        """
        live = self.count - self.kept
        share = max(min(live / _LIVE_STEPS_FOR_HALF, 1) / 2, min(live / self.count, 0.5)) if self.kept else 1.0
        ages = (np.minimum(uniform / (share or 1), 1) ** recency * live).astype(np.int64)
        rows = (self.cursor - 1 - ages) % self.capacity + self.kept
        if not self.kept:
            return rows
        return np.where(uniform < share, rows, ((uniform - share) / (1 - share) * self.kept).astype(np.int64))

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

    def observations(self, walk: Walk, names: Sequence[str] | None = None) -> Parts:
        """The ``seen`` columns, or some of them, along a walk, each (steps, windows, size)."""
        gathered = {name: self.steps[name].take(walk.rows, 0) for name in names or self.seen}
        slots = self.steps["end"].take(walk.rows[walk.is_end])
        if len(slots):
            for name, values in gathered.items():
                values[walk.is_end] = self.ends[name].take(slots, 0)
        return gathered

    def latest(self, count: int) -> np.ndarray:
        """The ring's newest ``count`` rows that are still stored, oldest first."""
        return np.arange(self.cursor - min(count, self.count - self.kept), self.cursor) % self.capacity + self.kept

    def resize(self, capacity: int, more_kept: int = 0) -> None:
        """Put the ring in order of age, with a capacity that holds all its rows, behind room for more kept ones."""
        order, start = self.latest(self.count), self.kept + more_kept
        count, ring = start + len(order), self.steps
        self.steps = ring.select(slice(None), start + capacity)
        self.steps.reserve(count)
        self.ends = self.ends.select(slice(None), start + capacity)
        if len(order) and (more_kept or order[0] != start):

            def renumbered(rows: np.ndarray) -> np.ndarray:
                return start + (rows - order[0]) % self.capacity

            for name, column in ring.columns.items():
                self.steps[name][start:count] = column[order]
            links, before = self.steps["next"][start:count], self.steps["before"][start:count]
            links[:], before[:] = 2 * renumbered(links >> 1) + (links & 1), renumbered(before)
            self.newest = np.where(self.newest == NONE, NONE, renumbered(self.newest))
        self.capacity, self.kept, self.count, self.cursor = capacity, start, count, len(order) % capacity

    def __getstate__(self) -> dict[str, Any]:
        steps = self.steps.select(slice(self.count), self.steps.limit)
        return {**self.__dict__, "steps": steps, "ends": self.ends.select(slice(self._ends_used), self.ends.limit)}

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
        self.steps.limit = self.ends.limit = self.kept + self.capacity
        links, ends = np.column_stack((self.steps["next"], 2 * self.steps["before"])), self.steps["end"]
        if (
            not 0 <= self.kept <= self.count <= self.steps.limit
            or ((links < 0) | (links >= 2 * self.count)).any()
            or (ends >= self._ends_used).any()
        ):
            raise ValueError("it is damaged: its steps point outside the buffer.")
