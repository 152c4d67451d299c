"""Cutting a table of logged rows into episodes."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sb3_neuroflow import checks
from sb3_neuroflow.logs.columns import read_numbers, read_times
from sb3_neuroflow.logs.tables import Source, read_table

Columns = str | Sequence[str]
Signal = str | Callable[[pd.DataFrame], ArrayLike]

_GAP = 1.5  # times the usual time between rows


class Summary(NamedTuple):
    """What was found in a table."""

    rows: int
    episodes: int
    steps: int
    gaps: int  # places where time jumps or runs backwards
    missing: dict[str, int]  # how many values each column lacks, for those that lack any

    def __str__(self) -> str:
        missing = ", ".join(f"{count:,} in {name!r}" for name, count in self.missing.items()) or "none"
        return (
            f"{self.rows:,} rows gave {self.episodes:,} episodes with {self.steps:,} steps. "
            f"Gaps in time: {self.gaps:,}. Missing values: {missing}."
        )


class Log(list[dict[str, Any]]):
    """A list of episodes, with a ``summary`` of the table that they came from."""

    def __init__(self, episodes: Iterable[dict[str, Any]], summary: Summary) -> None:
        super().__init__(episodes)
        self.summary = summary


def _listed(columns: Columns) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)


def _in_order(
    table: pd.DataFrame, episode: str | None, time: str | None
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The rows in the order in which they happened, with a number for the episode of each, and their times."""
    labels = np.zeros(len(table)) if episode is None else pd.factorize(table[episode])[0].astype(np.float64)
    labels[labels < 0] = np.nan
    if time is None:
        return table, labels, np.arange(len(table), dtype=np.float64)
    times, order = read_times(table[time]), np.argsort(labels, kind="stable")  # several units may log side by side
    steps = np.diff(times[order])
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):  # the newest row comes first
        order = len(labels) - 1 - np.argsort(pd.factorize(labels[::-1], use_na_sentinel=False)[0], kind="stable")
    if (np.diff(order) == 1).all():
        return table, labels, times
    return table.iloc[order].copy(), labels[order], times[order]


def _gaps(times: np.ndarray, joined: np.ndarray, max_gap: float | None) -> np.ndarray:
    """Which of the ``joined`` pairs of rows are too far apart in time, or in the wrong order."""
    steps = np.diff(times)
    if np.count_nonzero(steps[joined] == 0) > np.count_nonzero(joined) / 4:
        raise ValueError(
            "many of its rows have the same time as the row before. Export the times with their seconds, or, if "
            "several units share the file, name the column that tells them apart as episode."
        )
    if max_gap is None:
        forward = steps[joined & (steps > 0)]
        max_gap = _GAP * float(np.median(forward)) if len(forward) else 0.0
    return joined & ((steps <= 0) | (steps > max_gap))


def _signal(name: str, signal: Signal, table: pd.DataFrame) -> np.ndarray:
    if isinstance(signal, str):
        return table[signal].to_numpy()
    try:
        values = np.asarray(signal(table), np.float64)
    except KeyError as error:
        raise ValueError(f"the {name} function asks for {error}, but the columns are {list(table.columns)}.") from error
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"the {name} function failed: {error} It gets the whole table as a pandas DataFrame, so work on whole "
            "columns, with np.where in place of if."
        ) from error
    if values.shape != (len(table),):
        raise ValueError(f"the {name} function must return one number for each row, but gave the shape {values.shape}.")
    return values


def read_episodes(
    source: Source,
    observations: Columns | Mapping[str, Columns],
    actions: Columns,
    reward: Signal,
    *,
    episode: str | None = None,
    time: str | None = None,
    max_gap: float | None = None,
    terminated: str | None = None,
    cost: Signal | None = None,
    encoding: str = "utf-8",
) -> Log:
    """Read episodes from a CSV file, a Parquet file or a pandas DataFrame.

    A row holds an observation, the action that was then taken, and the reward for that step. So an episode's last row
    only gives its last observation, unless it is ``terminated``. A missing value ends an episode.

        >>> log = read_episodes("plant.csv", ["temp", "set point"], ["heater"], "reward", time="time")
        >>> print(log.summary)

    :param observations: the columns; for a Dict space, a dict that gives the columns of each key
    :param reward: a column, or a function that takes the whole table and returns one
    :param episode: a column whose value changes when a new episode begins
    :param time: a column of numbers or dates. A gap in it ends an episode.
    :param max_gap: the longest time between two rows of an episode, in seconds for dates. By default it is 1.5 times
        the usual one.
    :param terminated: a column that is true where the step led to a terminal state
    :param cost: like ``reward``, for a model with a ``cost_limit``
    """
    given = observations if isinstance(observations, Mapping) else {"": observations}
    groups, actions = {key: _listed(columns) for key, columns in given.items()}, _listed(actions)
    if not actions or not groups or not all(groups.values()):
        raise ValueError("Name at least one column of observations, and at least one of actions.")
    max_gap = None if max_gap is None else checks.number("max_gap", max_gap, 0, above=True)
    seen = [name for columns in groups.values() for name in columns]
    signals = {name: x for name, x in dict(reward=reward, cost=cost).items() if x is not None}
    numeric = [*seen, *actions, *(x for x in (*signals.values(), terminated) if isinstance(x, str))]
    try:
        table = read_table(source, [*numeric, *filter(None, (episode, time))], encoding)
        table, labels, times = _in_order(table, episode, time)
        for name in dict.fromkeys(numeric):
            table[name] = read_numbers(table[name])
        if any(map(callable, signals.values())):
            for name in set(table.columns.drop_duplicates(keep=False)) - {*numeric, episode, time}:
                with contextlib.suppress(ValueError):  # it holds text
                    table[name] = read_numbers(table[name])
        values = {name: table[name].to_numpy() for name in (*seen, *actions)}
        outcomes = {f"{name}s": _signal(name, signal, table) for name, signal in signals.items()}
        ends = np.zeros(len(table)) if terminated is None else table[terminated].to_numpy()
        placed = np.isfinite(labels) & np.isfinite(times)
        joined = (labels[1:] == labels[:-1]) & placed[1:] & placed[:-1]
        gaps = _gaps(times, joined, max_gap if time else None)
    except ValueError as error:
        where = "the table" if isinstance(source, pd.DataFrame) else source
        raise ValueError(f"Cannot read episodes from {where}: {error}") from error

    observed = np.logical_and.reduce([placed, *(np.isfinite(values[name]) for name in seen)])
    goes_on, terminal = np.append(joined & ~gaps & observed[1:], False), np.nan_to_num(ends) != 0
    known = [np.isfinite(x) for x in (*(values[name] for name in actions), *outcomes.values())]
    is_step = np.logical_and.reduce([observed, goes_on | terminal, *known])
    carried = is_step & ~terminal & np.roll(is_step, -1)
    firsts, lasts = np.flatnonzero(is_step & ~np.roll(carried, 1)), np.flatnonzero(is_step & ~carried)
    # Nothing follows a terminal step, so an episode's last row needs no action and no reward otherwise.
    needed = np.append(joined & ~gaps, False) | terminal
    lacking = {name: ~np.isfinite(values[name]) for name in seen}
    lacking |= {name: ~np.isfinite(x) for name, x in ((episode, labels), (time, times)) if name}
    lacking |= {name: ~np.isfinite(values[name]) & needed for name in actions}
    lacking |= {x: ~np.isfinite(outcomes[f"{name}s"]) & needed for name, x in signals.items() if isinstance(x, str)}
    lacking |= {
        name: ~np.isfinite(outcomes[f"{name}s"]) & goes_on & observed for name, x in signals.items() if callable(x)
    }
    missing = {name: int(flags.sum()) for name, flags in lacking.items() if flags.any()}
    summary = Summary(len(table), len(firsts), int(is_step.sum()), int(gaps.sum()), missing)
    if not len(firsts):
        raise ValueError(f"No two rows follow each other with all their values, so there is no step to read. {summary}")

    parts = {key: np.stack([values[name] for name in columns], 1) for key, columns in groups.items()}
    steps = outcomes | dict(actions=np.stack([values[name] for name in actions], 1), rows=table.index.to_numpy())
    steps |= dict(terminations=terminal, truncations=~carried & ~terminal)
    names = dict(observation_names=groups.get("", groups), action_names=actions)

    def cut(first: int, last: int) -> dict[str, Any]:
        rows = np.r_[first : last + 1, last] if terminal[last] else slice(first, last + 2)
        shown = {key: x[rows] for key, x in parts.items()}
        return {"observations": shown.get("", shown)} | {key: x[first : last + 1] for key, x in steps.items()} | names

    return Log(map(cut, firsts.tolist(), lasts.tolist(), strict=True), summary)
