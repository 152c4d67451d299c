"""The recurrent cells. ``gates`` is (..., n_gates * neurons): the summed synaptic input of each gate."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch as th
from torch.nn.functional import softplus

from sb3_neuroflow.liquid.arrays import Array, ops

LONGEST_INITIAL_MEMORY = 100.0  # steps


def liquid_step(gates: Array, state: Array, elapsed: Array | None) -> Array:
    """The liquid time-constant equation, solved over one step with its input held.

    h' = k h + (1 - k) sigmoid(gate) tanh(value),  k = sigmoid(rate) ** elapsed = exp(-elapsed / tau)
    """
    xp, n = ops(gates), state.shape[-1]
    squashed = xp.sigmoid(gates)  # of all three, since in the C export a slice is a copy on the stack
    kept = squashed[..., :n]
    if elapsed is not None:
        kept = xp.where(elapsed == 1, kept, xp.exp(elapsed * xp.log_sigmoid(gates[..., :n])))
    target = squashed[..., n : 2 * n] * xp.tanh(gates[..., 2 * n :])
    return target + kept * (state - target)


def cfc_step(gates: Array, state: Array, elapsed: Array | None) -> Array:
    """The closed-form continuous-time cell, as in ``ncps.torch.CfCCell``.

    h' = (1 - s) tanh(first) + s tanh(second),  s = sigmoid(rate * elapsed + offset)
    """
    xp, n = ops(gates), state.shape[-1]
    rate = gates[..., :n] if elapsed is None else gates[..., :n] * elapsed
    blend = xp.sigmoid(rate + gates[..., n : 2 * n])
    first, second = xp.tanh(gates[..., 2 * n : 3 * n]), xp.tanh(gates[..., 3 * n :])
    return first + blend * (second - first)


def _liquid_biases(neurons: int) -> th.Tensor:
    """Half the neurons start with next to no memory, which suits delays; the rest spread up to long ones."""
    short, long = neurons // 2, neurons - neurons // 2
    rate = th.cat((th.linspace(-3.5, -1.5, short), th.linspace(0, math.log(LONGEST_INITIAL_MEMORY), long)))
    return th.cat((rate, th.ones(neurons), th.zeros(neurons)))  # the gate starts mostly open


class Cell(NamedTuple):
    """A cell's equation and its gates. The first gate is the rate; ``kernel.py`` has the fast twin."""

    step: Callable[[Array, Array, Array | None], Array]
    gates: tuple[str, ...]
    gains: tuple[float, ...]  # the spread of each gate's input at the start
    initial_biases: Callable[[int], th.Tensor]
    time_constant: Callable[[th.Tensor], th.Tensor]  # from the rate gate's input


CELLS = {
    "liquid": Cell(
        liquid_step, ("rate", "gate", "value"), (0.3, 0.3, 1.0), _liquid_biases, lambda rate: 1 / softplus(-rate)
    ),
    "cfc": Cell(
        cfc_step,
        ("rate", "offset", "first", "second"),
        (0.3, 0.3, 1.0, 1.0),
        lambda n: th.zeros(4 * n),
        lambda rate: 1 / rate.abs(),
    ),
}
