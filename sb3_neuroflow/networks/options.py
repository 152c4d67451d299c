"""Checks of the entries of ``policy_kwargs``. Each returns the value in the form that the networks take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch as th
from torch import nn

from sb3_neuroflow import checks

NetArch = Sequence[int] | dict[str, Sequence[int]] | None

MAX_NEURONS = 2048
DEFAULT_CRITIC_HEAD = [64, 64]


def neurons(name: str, value: int) -> int:
    return checks.count(name, value, 2, MAX_NEURONS)


def head_widths(net_arch: NetArch) -> tuple[list[int], list[int]]:
    if net_arch is None:
        return [], DEFAULT_CRITIC_HEAD
    heads = net_arch if isinstance(net_arch, dict) else {"pi": net_arch, "qf": net_arch}
    if heads.keys() != {"pi", "qf"} or not all(isinstance(widths, list | tuple) for widths in heads.values()):
        raise ValueError(f"net_arch must be a list of widths or dict(pi=[...], qf=[...]), but got {net_arch}.")
    actor, critic = ([checks.count("Each width in net_arch", w, 1) for w in heads[key]] for key in ("pi", "qf"))
    return actor, critic


def std_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    if np.shape(bounds) != (2,):
        raise ValueError(f"log_std_bounds must be a pair (low, high), but got {bounds!r}.")
    low = checks.number("log_std_bounds[0]", bounds[0], -30, 5)
    return low, checks.number("log_std_bounds[1]", bounds[1], low, 5)


def activation(activation_fn: Callable[[], nn.Module]) -> nn.Module | None:
    """None stands for ReLU, which needs no torch."""
    module = activation_fn()
    if list(module.parameters()):
        raise ValueError(f"activation_fn={type(module).__name__} has weights of its own. Use one without.")
    return None if type(module) is nn.ReLU else module


@contextmanager
def float32_by_default() -> Iterator[None]:
    """The networks are float32 whatever the user's default type, feature extractors included."""
    default = th.get_default_dtype()
    th.set_default_dtype(th.float32)
    try:
        yield
    finally:
        th.set_default_dtype(default)
