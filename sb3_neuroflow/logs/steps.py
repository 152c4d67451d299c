"""Checking episodes against a model's spaces, and putting them into the form that its buffer keeps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.replay.buffer import Logs
from sb3_neuroflow.spaces.actions import Actions
from sb3_neuroflow.spaces.nested import by_key
from sb3_neuroflow.spaces.observations import WHOLE, ObservationLayout, Parts

_FIELDS = ("observations", "actions", "rewards", "terminations")


def field(episode: object, name: str, info: str = "") -> Any:
    """An entry of a dict or an attribute of Minari's episode, or else an entry of its ``infos``."""
    value = episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)
    return (field(episode, "infos") or {}).get(info) if value is None and info else value


def listed(episodes: Iterable[object]) -> list[object]:
    if isinstance(episodes, str | bytes) or hasattr(episodes, "__fspath__") or hasattr(episodes, "columns"):
        raise ValueError("Pass episodes, not a file or a table. Read those with sb3_neuroflow.logs.read_episodes.")
    found: list[object] = [episodes] if field(episodes, "rewards") is not None else list(episodes)
    if not found:
        raise ValueError("There are no episodes. Pass at least one.")
    for index, episode in enumerate(found):
        for name in _FIELDS:
            if field(episode, name) is None:
                raise ValueError(f"Episode {index} has no {name!r}. Each needs Minari's fields {list(_FIELDS)}.")
    return found


def space_of(observations: Any) -> spaces.Space:
    """The widest space that holds an episode's observations."""
    if isinstance(observations, Mapping):
        return spaces.Dict({key: space_of(x) for key, x in observations.items()})
    values = np.asarray(observations)
    if values.dtype == np.uint8 and values.ndim == 4:
        return spaces.Box(0, 255, values.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, values.shape[1:] or (1,), np.float32)


def signal_names(episode: object) -> dict[str, list[str]]:
    """The names of the action's entries, and of those of each part of the observation."""
    seen = field(episode, "observation_names")
    found = {f"obs:{key}": names for key, names in (seen if isinstance(seen, Mapping) else {WHOLE: seen}).items()}
    return {key: list(map(str, x)) for key, x in (found | {"action": field(episode, "action_names")}).items() if x}


class Episode(NamedTuple):
    """A checked episode of T steps."""

    parts: Parts  # T + 1 rows
    stored: np.ndarray
    signals: np.ndarray
    masks: np.ndarray | None  # T + 1 rows
    terminal: bool
    handed_over: np.ndarray  # the stored action before its first step

    def between(self, start: int, stop: int) -> Episode:
        """Some of its steps, as an episode that takes over from the step before."""
        return Episode(
            {key: x[start : stop + 1] for key, x in self.parts.items()},
            self.stored[start:stop],
            self.signals[start:stop],
            None if self.masks is None else self.masks[start : stop + 1],
            self.terminal and stop >= len(self.stored),
            self.stored[start - 1] if start else self.handed_over,
        )


class _Checker:
    """Its errors name the row of the log where that is known, and the step otherwise."""

    def __init__(self, index: int, episode: object) -> None:
        self.index, self.episode, self.steps = index, episode, len(field(episode, "rewards"))

    def require(self, valid: np.ndarray, values: np.ndarray, what: str, fault: str) -> None:
        if not valid.all():
            step, rows = int(np.argwhere(~valid)[0, 0]), field(self.episode, "rows")
            known = rows is not None and step < len(rows)
            place = f"row {rows[step]}" if known else f"row {step} of episode {self.index}"
            raise ValueError(f"In {place}, the {what} {values[step].tolist()} {fault}")

    def rows(self, what: str, given: Any, count: int, size: int) -> np.ndarray:
        values = np.asarray(given)
        if not values.ndim or len(values) != count or values.size != count * size or values.dtype.kind not in "biuf":
            raise ValueError(
                f"Episode {self.index} has {self.steps} rewards, so its {what} must be {count} rows of {size} "
                f"numbers, but they are {values.dtype} with the shape {values.shape}."
            )
        values = values.reshape(count, size)
        if values.dtype.kind == "f":
            valid = np.abs(values) <= np.finfo(np.float32).max
            self.require(valid, values, what, "are not finite. Split the episode there, as read_episodes does.")
        return values

    def parts(self, layout: ObservationLayout) -> Parts:
        given, parts = field(self.episode, "observations"), {}
        given = by_key(given) if layout.is_dict else given
        given = given if isinstance(given, Mapping) else {WHOLE: given}
        for key, part in layout.parts.items():
            if key not in given:
                raise ValueError(f"The observations of episode {self.index} do not fit the space {layout.space}.")
            values = given[key]
            if part.is_image and np.shape(values)[1:] != part.shape:
                values = np.moveaxis(values, -1, 1)
            values = self.rows("observations", values, self.steps + 1, part.size)
            if part.categories is not None:
                counts, starts = part.categories
                valid = (values >= starts) & (values < starts + counts) & (values % 1 == 0)
                self.require(valid, values, "observation", f"is outside its space {part.space}.")
            if layout.clock is not None and layout.clock[0] == key:
                self.require(values[:, layout.clock[1]] >= 0, values, "observation", "has a negative elapsed time.")
            parts[key] = values.astype(part.dtype, copy=False)
        return parts

    def stored(self, actions: Actions) -> np.ndarray:
        values = self.rows("actions", field(self.episode, "actions"), self.steps, actions.size)
        fault = f"is outside the action space {actions.space}. Correct the log, or widen the space."
        self.require(actions.holds(values), values, "action", fault)
        return actions.from_env(values)

    def signals(self, has_cost: bool) -> np.ndarray:
        rewards = self.rows("rewards", field(self.episode, "rewards"), self.steps, 1)
        if not has_cost:
            return rewards.astype(np.float32)
        if (costs := field(self.episode, "costs", "cost")) is None:
            raise ValueError(f"The model has a cost_limit, but episode {self.index} has no 'costs'. Add them.")
        costs = costs[1:] if len(costs) == self.steps + 1 else costs  # Minari's infos begin with that of the reset
        return np.hstack((rewards, -self.rows("costs", costs, self.steps, 1).astype(np.float32)), dtype=np.float32)

    def masks(self, actions: Actions, stored: np.ndarray) -> np.ndarray:
        if (given := field(self.episode, "action_masks", "action_mask")) is None:
            raise ValueError(f"The model uses action masks, but episode {self.index} has no 'action_masks'. Add them.")
        masks = self.rows("action_masks", given, self.steps + 1, actions.n_features) != 0
        self.require(actions.features(stored) <= masks[:-1], stored, "action", "is ruled out by its mask.")
        return masks

    def terminal(self) -> bool:
        flags = self.rows("terminations", field(self.episode, "terminations"), self.steps, 1) != 0
        if (truncations := field(self.episode, "truncations")) is not None:
            ends = flags | (self.rows("truncations", truncations, self.steps, 1) != 0)
        else:
            ends = flags
        self.require(~ends[:-1], ends, "flag", "ends the episode, but steps follow it. Split the episode there.")
        return bool(flags[-1, 0])


def check_episodes(policy: MlpLiquidPolicy, episodes: Iterable[object]) -> list[Episode]:
    checked, actions = [], policy.actions
    nothing: np.ndarray = np.full(actions.size, actions.nothing, actions.stored_dtype)
    for index, episode in enumerate(episodes):
        if (check := _Checker(index, episode)).steps:
            parts, stored = check.parts(policy.full_layout), check.stored(actions)
            masks = check.masks(actions, stored) if policy.traits.uses_masks else None
            checked.append(
                Episode(parts, stored, check.signals(policy.traits.has_cost), masks, check.terminal(), nothing)
            )
    if not checked:
        raise ValueError("The episodes hold no steps.")
    return checked


def join(episodes: Sequence[Episode]) -> Logs:
    keys, masks = episodes[0].parts, [episode.masks for episode in episodes if episode.masks is not None]
    return Logs(
        parts={key: np.concatenate([episode.parts[key][:-1] for episode in episodes]) for key in keys},
        stored=np.concatenate([episode.stored for episode in episodes]),
        signals=np.concatenate([episode.signals for episode in episodes]),
        masks=np.concatenate([x[:-1] for x in masks]) if masks else None,
        lengths=np.array([len(episode.stored) for episode in episodes]),
        last_parts={key: np.array([episode.parts[key][-1] for episode in episodes]) for key in keys},
        last_masks=np.array([x[-1] for x in masks]) if masks else None,
        terminal=np.array([episode.terminal for episode in episodes]),
    )
