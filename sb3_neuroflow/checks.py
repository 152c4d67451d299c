"""Checks of single arguments. Each returns the value in its proper type or raises a ValueError."""

import difflib
import math
from collections.abc import Collection, Iterable
from typing import Any


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> float:
    """A finite number in [low, high], or (low, high] if ``above``. YAML reads ``3e-4`` as text, so text counts."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError:
        result = math.nan
    if not (math.isfinite(result) and low <= result <= high) or (above and result == low):
        limits = [f"{'above' if above else 'at least'} {low:g}"] * (low > -math.inf)
        limits += [f"at most {high:g}"] * (high < math.inf)
        raise ValueError(f"{name} must be a number{', ' * bool(limits)}{' and '.join(limits)}, but got {value!r}.")
    return result


def count(name: str, value: object, low: int = 0, high: float = math.inf) -> int:
    """A whole number, which may be written as ``1e5``."""
    result = number(name, value, low, high)
    if not result.is_integer():
        raise ValueError(f"{name} must be a whole number, but got {value!r}.")
    return int(result)


def one_of[T](name: str, value: T, choices: Collection[object]) -> T:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {list(choices)}, but got {value!r}.")
    return value


def known_names(what: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise a TypeError, as Python does, for a misspelt keyword."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"Drop it. The options are {sorted(known)}."
            raise TypeError(f"{what} has no argument {name!r}. {advice}")
