"""Checks of the entries of ``policy_kwargs``. Each returns the value in the form that the networks take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_neuroflow import checks
from sb3_neuroflow.networks.wiring import layer_sizes

NetArch = Sequence[int] | dict[str, Sequence[int]] | None

MAX_NEURONS = 2048
SMALL_TASK = 8  # at most this many features of an observation and an action together


class Sizes(NamedTuple):
    actor_neurons: int
    critic_neurons: int  # 0 if the critic reads the actor's memory
    motor_neurons: int
    normalized: bool  # whether the motor neurons and all the critic's layers are, and not only its first
    shared_extractor: bool
    actor_head: list[int]
    critic_head: list[int]

    def as_tensor(self) -> th.Tensor:
        """Of usual sizes, whose heads have at most one layer and just two."""
        return th.tensor([*self[:5], sum(self.actor_head), *self.critic_head], dtype=th.float32)

    @staticmethod
    def from_tensor(sizes: th.Tensor | None) -> Sizes | None:
        """None for numbers that are no sizes, as when each tensor of a ``state_dict`` has been perturbed."""
        if sizes is None or sizes.shape != (8,) or not all(x in range(MAX_NEURONS + 1) for x in sizes.tolist()):
            return None
        actor, critic, motor, normalized, shared, head, *widths = sizes.int().tolist()
        return Sizes(actor, critic, motor, bool(normalized), bool(shared), [head] if head else [], widths)


_SMALL = Sizes(80, 0, 48, True, False, [48], [64, 64])
_LARGE = Sizes(80, 0, 96, True, False, [96], [128, 128])
_BEHIND_AN_EXTRACTOR = Sizes(80, 80, 48, False, True, [], [64, 64])


def usual_sizes(features: int, has_extractor: bool) -> Sizes:
    """:param features: of an observation and an action together"""
    return _BEHIND_AN_EXTRACTOR if has_extractor else _SMALL if features <= SMALL_TASK else _LARGE


def sizes(
    actor_neurons: int | None, critic_neurons: int | None, net_arch: NetArch, shared: bool | None, usual: Sizes
) -> Sizes:
    """The sizes that were given, and the usual ones for those that were left open."""
    if actor_neurons is not None:
        neurons = checks.count("actor_neurons", actor_neurons, 2, MAX_NEURONS)
        usual = usual._replace(actor_neurons=neurons, motor_neurons=layer_sizes(neurons)[0])
    if critic_neurons is not None:
        usual = usual._replace(critic_neurons=checks.count("critic_neurons", critic_neurons, 2, MAX_NEURONS))
    if shared is not None:
        usual = usual._replace(shared_extractor=bool(shared))
    return usual if net_arch is None else Sizes(*usual[:5], *_head_widths(net_arch))


def _head_widths(net_arch: Sequence[int] | dict[str, Sequence[int]]) -> tuple[list[int], list[int]]:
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
