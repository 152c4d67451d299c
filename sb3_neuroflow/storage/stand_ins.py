"""Data that stands in for the functions that users commonly pass: schedules, and makers of an activation."""

import copy
import itertools
from typing import Self

import numpy as np
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

_FIRST_POINTS = 1001
_MOST_POINTS = 20_000
_PRECISION = 1e-6  # as a share of the value
_NARROWEST = 1e-12  # finer than one step of any run


class ScheduleTable:
    """A schedule, interpolated between points that lie close where it bends or jumps."""

    def __init__(self, progress: np.ndarray, values: np.ndarray) -> None:
        self.progress, self.values = progress, values

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        known = {x: float(schedule(x)) for x in (np.arange(_FIRST_POINTS) / (_FIRST_POINTS - 1)).tolist()}
        gaps = list(itertools.pairwise(known))
        for left, right in gaps:  # the list grows, so wide gaps are split before narrow ones
            middle = (left + right) / 2
            value, guess = float(schedule(middle)), (known[left] + known[right]) / 2
            if abs(value - guess) > _PRECISION * abs(value) and right - left > _NARROWEST and len(known) < _MOST_POINTS:
                known[middle] = value
                gaps += [(left, middle), (middle, right)]
        return cls(*np.array(sorted(known.items())).T.copy())

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self.progress, self.values))

    def __repr__(self) -> str:
        return f"a schedule from {self.values[-1]:g} to {self.values[0]:g}"


class Prototype:
    """Makes copies of a module, as the lambda or ``partial`` that made the module would."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> nn.Module:
        return copy.deepcopy(self.module)

    def __repr__(self) -> str:
        return repr(self.module)
