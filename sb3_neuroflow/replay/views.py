"""The attributes of SB3's ``ReplayBuffer``, as views of linked sequences."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_neuroflow.replay.sequences import Sequences
from sb3_neuroflow.spaces.observations import WHOLE, ObservationLayout, Parts


class _Gathered(np.ndarray):
    """An array that is assembled on request, so that a write to it would be lost."""

    def __setitem__(self, index: object, value: object) -> None:
        if not self.flags.writeable:
            _refuse_write()
        super().__setitem__(index, value)  # type: ignore[call-overload]


def _refuse_write(*_: object) -> NoReturn:
    raise ValueError("Each observation is stored once, so next_observations is a copy. Edit observations instead.")


def _column(read: Callable[[ArrayViews], np.ndarray]) -> Any:
    """One of SB3's arrays, as a view of the filled rows: writing to it changes what is learned from."""

    def get(buffer: ArrayViews) -> np.ndarray:
        return buffer._by_env(read(buffer))

    return property(get, lambda buffer, value: get(buffer).__setitem__(..., value))


class ArrayViews(ReplayBuffer):
    """The arrays are (size(), n_envs, ...) and cover the filled rows only."""

    sequences: Sequences
    _layout: ObservationLayout
    _columns: dict[str, str]  # the column of each part of an observation

    def size(self) -> int:
        return (self.sequences.count - self.logged % self.n_envs) // self.n_envs

    def _by_env(self, column: np.ndarray) -> np.ndarray:
        rows = column[self.logged % self.n_envs :][: self.size() * self.n_envs]
        return rows.reshape(self.size(), self.n_envs, *column.shape[1:])

    def _observations(self) -> np.ndarray | Parts:
        return self._layout.join({key: self._by_env(self.sequences.steps[c]) for key, c in self._columns.items()})

    def _set_observations(self, value: np.ndarray | Parts) -> None:
        ours = self._observations()
        for key, rows in ours.items() if isinstance(ours, dict) else [(WHOLE, ours)]:
            rows[...] = value[key] if isinstance(value, dict) else value

    def _next_observations(self) -> np.ndarray | Parts:
        seen = self.sequences.observations(self.sequences.walk(np.arange(self.sequences.count), 2))
        parts = {key: self._by_env(seen[column][1]).view(_Gathered) for key, column in self._columns.items()}
        for rows in parts.values():
            rows.flags.writeable = False
        return self._layout.join(dict(parts))

    logged = property(lambda self: self.sequences.kept)  # steps from logs, which come first in the arrays
    buffer_size = property(lambda self: (self.logged + self.capacity) // self.n_envs)
    pos = property(lambda self: self.logged // self.n_envs + self.sequences.cursor // self.n_envs)
    full = property(lambda self: self.sequences.count == self.logged + self.capacity)
    observations = property(_observations, _set_observations)
    next_observations = property(_next_observations, _refuse_write)
    actions = _column(lambda self: self.sequences.steps["action"])
    rewards = _column(lambda self: self.sequences.steps["signals"][:, 0])
    states = _column(lambda self: self.sequences.steps["memories"])
    dones = _column(lambda self: self.sequences.steps["done"])
    timeouts = _column(lambda self: self.sequences.steps["timeout"])
