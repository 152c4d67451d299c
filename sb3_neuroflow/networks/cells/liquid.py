"""The liquid time-constant equation, solved over one step with its input held.

h' = k h + (1 - k) sigmoid(gate) tanh(value),  k = sigmoid(rate) ** elapsed = exp(-elapsed / tau)
"""

import math

import torch as th
from torch.nn.functional import softplus

from sb3_neuroflow.arrays import Array, ops
from sb3_neuroflow.networks.cells import Cell

LONGEST_INITIAL_MEMORY = 100.0  # steps


def step(gates: Array, state: Array, elapsed: Array | None) -> Array:
    xp, n = ops(gates), state.shape[-1]
    squashed = xp.sigmoid(gates)  # of all three, since in the C export a slice is a copy on the stack
    kept = squashed[..., :n]
    if elapsed is not None:
        kept = xp.where(elapsed == 1, kept, xp.exp(elapsed * xp.log_sigmoid(gates[..., :n])))
    target = squashed[..., n : 2 * n] * xp.tanh(gates[..., 2 * n :])
    return target + kept * (state - target)


def initial_biases(neurons: int) -> th.Tensor:
    """Half the neurons start with next to no memory, which suits delays; the rest spread up to long ones."""
    short, long = neurons // 2, neurons - neurons // 2
    rate = th.cat((th.linspace(-3.5, -1.5, short), th.linspace(0, math.log(LONGEST_INITIAL_MEMORY), long)))
    return th.cat((rate, th.ones(neurons), th.zeros(neurons)))  # the gate starts mostly open


CELL = Cell(
    step,
    gates=("rate", "gate", "value"),
    gains=(0.3, 0.3, 1.0),
    initial_biases=initial_biases,
    time_constant=lambda rate: 1 / softplus(-rate),
    onset=-6.0,  # at first there is nothing to keep, and a slow neuron would all but miss what it sees then
)
