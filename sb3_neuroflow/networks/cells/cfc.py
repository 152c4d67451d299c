"""The closed-form continuous-time cell, as in ``ncps.torch.CfCCell``.

h' = (1 - s) tanh(first) + s tanh(second),  s = sigmoid(rate * elapsed + offset)
"""

import torch as th

from sb3_neuroflow.arrays import Array, ops
from sb3_neuroflow.networks.cells import Cell


def step(gates: Array, state: Array, elapsed: Array | None) -> Array:
    xp, n = ops(gates), state.shape[-1]
    rate = gates[..., :n] if elapsed is None else gates[..., :n] * elapsed
    blend = xp.sigmoid(rate + gates[..., n : 2 * n])
    first, second = xp.tanh(gates[..., 2 * n : 3 * n]), xp.tanh(gates[..., 3 * n :])
    return first + blend * (second - first)


CELL = Cell(
    step,
    gates=("rate", "offset", "first", "second"),
    gains=(0.3, 0.3, 1.0, 1.0),
    initial_biases=lambda neurons: th.zeros(4 * neurons),
    time_constant=lambda rate: 1 / rate.abs(),
)
