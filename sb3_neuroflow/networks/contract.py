"""The recurrent half of SB3's ``predict`` contract, for models and ensembles alike."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

_STATELESS_CALLS_BEFORE_WARNING = 4


def read_starts(episode_start: ArrayLike | None, rows: int) -> np.ndarray | None:
    """One flag per row, or None if no episode starts."""
    if episode_start is None:
        return None
    starts = np.asarray(episode_start, dtype=bool).reshape(-1)
    if len(starts) not in (1, rows):
        raise ValueError(f"episode_start has {len(starts)} flags for {rows} observations. Pass one flag for each.")
    return np.broadcast_to(starts, rows) if np.count_nonzero(starts) else None


def read_state(state: ArrayLike | None, starts: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """The array to step from, (..., rows, width): zeros for None, and in the rows where an episode starts."""
    if state is None:
        return np.zeros(shape, np.float32)
    if np.shape(state) != shape:
        raise ValueError(
            f"The state has shape {np.shape(state)}, but these observations need {shape}. Pass back the state "
            "that the last call returned; start afresh (state=None, or reset()) when the number of envs changes."
        )
    state = np.asarray(state, dtype=np.float32)
    return state if starts is None else np.where(starts[:, None], np.float32(0), state)


class DroppedStateAlarm:
    """Warns, once, about a loop that never hands the state back."""

    def __init__(self) -> None:
        self._calls, self._warned = 0, False

    def observe(self, state: object, episode_start: ArrayLike | None) -> None:
        dropped = state is None and (episode_start is None or not np.all(episode_start))
        self._calls = self._calls + 1 if dropped else 0
        if self._calls >= _STATELESS_CALLS_BEFORE_WARNING and not self._warned:
            self._warned = True
            warnings.warn(
                "predict() keeps being called without `state`, so the policy has no memory of earlier steps. Pass "
                "back the state that it returns, or use controller(), which keeps the state for you. If each call "
                "really starts an episode, pass episode_start=True.",
                stacklevel=4,
            )
