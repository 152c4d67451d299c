"""Reading observations. Inside the package one is a dict of flat *parts*, each (rows, size)."""

import math
from collections.abc import Collection, Mapping, Sized
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose

from sb3_neuroflow.spaces.discrete import branches_of
from sb3_neuroflow.spaces.nested import leaves

Observation = ArrayLike | Mapping[str, ArrayLike]  # one or a batch, in the space's own form
Parts = dict[str, np.ndarray]
ElapsedTime = int | str | tuple[str, int] | None

WHOLE = "obs"  # the key of an observation that is not a Dict
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Part(NamedTuple):
    space: spaces.Space
    shape: tuple[int, ...]
    size: int
    dtype: np.dtype
    is_image: bool
    categories: tuple[np.ndarray, np.ndarray] | None  # counts and first values, if it is read one-hot


def _describe(space: spaces.Space) -> Part:
    if not isinstance(space, _SUPPORTED):
        raise ValueError(
            f"NeuroFlow does not support the observation space {space}. "
            "It takes Box, Discrete, MultiDiscrete and MultiBinary spaces, and Dicts and Tuples of them. Leave the "
            "member out with gymnasium.wrappers.FilterObservation. For MiniGrid, use minigrid.wrappers.FlatObsWrapper, "
            "which the zoo takes as -params env_wrapper:\"'minigrid.wrappers.FlatObsWrapper'\"."
        )
    categories = branches_of(space) if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else None
    dtype = np.dtype(np.float32 if np.issubdtype(space.dtype, np.floating) else space.dtype)
    shape = space.shape or ()
    return Part(space, shape, math.prod(shape), dtype, is_image_space(space), categories)


class ObservationLayout:
    """Checks observations against their space and splits them into parts.

    :param elapsed_time: the entry that holds the time since the last step, if any
    """

    def __init__(self, space: spaces.Space, elapsed_time: ElapsedTime = None) -> None:
        self.space, self.is_dict = space, isinstance(space, spaces.Dict)
        members = space.spaces if isinstance(space, spaces.Dict) else {WHOLE: space}
        self.parts = {key: _describe(member) for key, member in members.items()}
        self.clock = None if elapsed_time is None else self._find_clock(elapsed_time)

    def _find_clock(self, entry: int | str | tuple[str, int]) -> tuple[str, int]:
        key, index = (WHOLE, entry) if isinstance(entry, int) else (entry, None) if isinstance(entry, str) else entry
        part = self.parts.get(key)
        if part is not None and isinstance(part.space, spaces.Box):
            if index is None and part.size == 1:
                return key, 0
            if isinstance(index, int) and -part.size <= index < part.size:
                return key, index % part.size
        raise ValueError(
            f"elapsed_time={entry!r} names no single Box entry of {self.space}. Give an index into a Box "
            "observation, the key of a one-number Box in a Dict, or a [key, index] pair."
        )

    def split(self, observation: Observation) -> tuple[Parts, bool]:
        """The parts of one observation or a batch, and whether it was a batch. Values are not checked."""
        if not self.is_dict:
            if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
                raise ValueError(
                    "You passed the tuple (obs, info). You are probably mixing Gym API with SB3 VecEnv API: "
                    "use `obs, info = env.reset()` for a Gym env and `obs = vec_env.reset()` for a VecEnv."
                )
            rows, batched = self._split_part(WHOLE, observation)
            return {WHOLE: rows}, batched
        if not isinstance(observation, Mapping) or not observation.keys() >= self.parts.keys():
            observation = leaves(observation) if isinstance(observation, Mapping | tuple) else observation
        if not isinstance(observation, Mapping) or not observation.keys() >= self.parts.keys():
            got = list(observation) if isinstance(observation, Mapping) else type(observation).__name__
            raise ValueError(f"The observation must be a dict with the keys {list(self.parts)}, but got {got}.")
        split = {key: self._split_part(key, observation[key]) for key in self.parts}
        parts = {key: rows for key, (rows, _) in split.items()}
        if len({len(rows) for rows in parts.values()}) > 1:
            sizes = {key: len(rows) for key, rows in parts.items()}
            raise ValueError(f"The observation's keys must have one batch size, but have {sizes}.")
        return parts, any(batched for _, batched in split.values())

    def _split_part(self, key: str, given: object) -> tuple[np.ndarray, bool]:
        part, value = self.parts[key], np.asarray(given)
        if part.is_image and value.ndim in (3, 4):
            value = maybe_transpose(value, part.space)
        batched = value.shape != part.shape and (value.ndim > 0 or part.size > 1)  # a bare number is one observation
        if batched and (value.ndim == 0 or value.shape[1:] not in (part.shape, part.shape or (1,))):
            raise ValueError(
                f"Unexpected observation shape {value.shape} for {self._name(key)}: "
                f"expected {part.shape}, or that with a leading batch axis."
            )
        if value.dtype is not part.dtype and part.dtype == np.float32:
            value = value.astype(np.float32)
        return value.reshape(-1, part.size), batched

    def split_last(self, observation: Observation) -> Parts:
        """The parts of a ``terminal_observation``, which is as the env gave it: its VecEnv fixed no shape."""
        members = observation if isinstance(observation, Mapping) else {WHOLE: observation}
        rows = {key: np.asarray(members[key]) for key in self.parts}
        return {
            key: self._split_part(key, x)[0] if self.parts[key].is_image else x.reshape(1, -1)
            for key, x in rows.items()
        }

    def _name(self, key: str) -> str:
        return f"the observation {key!r}" if self.is_dict else "the observation"

    def check(self, parts: Parts, when: str = "", raw: bool = True) -> None:
        """Raise a ValueError for a value that would corrupt the networks or be silently misread."""
        for key, rows in parts.items():
            categories = self.parts[key].categories
            if categories is not None:
                counts, starts = categories
                valid = (rows >= starts) & (rows < starts + counts)
                self._require(valid, rows, key, when, f"is outside its space {self.parts[key].space}")
            elif rows.dtype.kind == "f":
                self._require(np.isfinite(rows), rows, key, when, "is not finite (NaN or infinity)")
        if self.clock is not None and raw:
            key, index = self.clock
            times = parts[key][:, index : index + 1]
            self._require(times >= 0, times, key, when, "has a negative elapsed time")

    def _require(self, valid: np.ndarray, rows: np.ndarray, key: str, when: str, fault: str) -> None:
        if np.count_nonzero(valid) != valid.size:
            env, entry = np.argwhere(~valid)[0]
            raise ValueError(
                f"{self._name(key).capitalize()} of env {env}{when} {fault}: it holds {rows[env, entry]}. "
                "Fix the env, or repair the value in a wrapper."
            )

    def read(self, observation: Observation, raw: bool = True) -> tuple[Parts, bool]:
        """``split`` and ``check``."""
        parts, batched = self.split(observation)
        self.check(parts, raw=raw)
        return parts, batched

    def join(self, parts: Parts) -> np.ndarray | Parts:
        """Parts (..., size) back in the space's own form."""
        shaped = {key: parts[key].reshape((*parts[key].shape[:-1], *part.shape)) for key, part in self.parts.items()}
        return shaped if self.is_dict else shaped[WHOLE]


def split_space(space: spaces.Space, critic_only: Collection[str]) -> tuple[spaces.Space, spaces.Dict | None]:
    """What the actor reads, and what the critic reads besides."""
    if not critic_only:
        return space, None
    members = space.spaces if isinstance(space, spaces.Dict) else {}
    hidden = [key for key in members if any(f"{key}.".startswith(f"{name}.") for name in critic_only)]
    for name in critic_only:
        if not any(f"{key}.".startswith(f"{name}.") for key in hidden):
            raise ValueError(f"critic_only names {name!r}, but the observation's keys are {list(members)}. Use those.")
    if len(hidden) == len(members) or any(is_image_space(members[key]) for key in hidden):
        raise ValueError(
            f"critic_only={list(critic_only)} must leave the actor a key, and cannot name a picture. Give the critic "
            "the numbers behind the picture."
        )
    shown, kept = ([(key, x) for key, x in members.items() if (key in hidden) == flag] for flag in (False, True))
    return spaces.Dict(shown), spaces.Dict(kept)


def count_rows(parts: Mapping[str, Sized]) -> int:
    return len(next(iter(parts.values())))


def key_order(space: spaces.Space) -> list[int]:
    """For each key of a Dict, its place among the sorted keys."""
    keys = list(space) if isinstance(space, spaces.Dict) else []
    return [sorted(keys).index(key) for key in keys]
