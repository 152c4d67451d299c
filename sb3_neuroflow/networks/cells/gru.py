"""The gated recurrent unit, as in ``torch.nn.GRUCell``. It takes no account of elapsed time.

h' = z h + (1 - z) tanh(drive + sigmoid(reset) echo),  z = sigmoid(update)
"""

import torch as th
from torch.nn.functional import softplus

from sb3_neuroflow.arrays import Array, ops
from sb3_neuroflow.networks.cells import Cell


def step(gates: Array, state: Array, elapsed: Array | None) -> Array:
    xp, n = ops(gates), state.shape[-1]
    squashed = xp.sigmoid(gates[..., : 2 * n])
    target = xp.tanh(gates[..., 2 * n : 3 * n] + squashed[..., n:] * gates[..., 3 * n :])
    return target + squashed[..., :n] * (state - target)


CELL = Cell(
    step,
    gates=("update", "reset", "drive", "echo"),
    gains=(0.3, 0.3, 1.0, 1.0),
    initial_biases=lambda neurons: th.zeros(4 * neurons),
    time_constant=lambda update: 1 / softplus(-update),
    onset=-6.0,
    only_driven=("drive",),
    only_recurrent=("echo",),
)
