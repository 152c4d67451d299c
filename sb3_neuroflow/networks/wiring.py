"""Which synapses exist. Masks are (sources, destinations) and come from ncps' NCP wiring."""

import math
from typing import NamedTuple

import numpy as np
from ncps.wirings import NCP

COMMAND_SHARE = 0.4


class Wiring(NamedTuple):
    inter: np.ndarray  # inputs -> inter
    command: np.ndarray  # inter -> command
    recurrent: np.ndarray  # command -> command


def layer_sizes(neurons: int) -> tuple[int, int]:
    """How many of ``neurons`` are inter neurons, and how many are command neurons."""
    command = max(round(neurons * COMMAND_SHARE), 1)
    return neurons - command, command


def _fan_out(destinations: int, sparsity: float) -> int:
    return max(round(destinations * (1 - sparsity)), 1)


def encoder_wiring(inputs: int, neurons: int, sparsity: float, seed: int) -> Wiring:
    inter, command = layer_sizes(neurons)
    if sparsity == 0:
        return Wiring(np.ones((inputs, inter)), np.ones((inter, command)), np.ones((command, command)))
    # ncps draws recurrent synapses with replacement: this many draws leave a share `sparsity` unwired.
    draws = math.ceil(-math.log(sparsity) * command**2)
    ncp = NCP(inter, command, 1, _fan_out(inter, sparsity), _fan_out(command, sparsity), draws, command, seed)
    ncp.build(inputs)
    inter_ids, command_ids = ncp.get_neurons_of_layer(0), ncp.get_neurons_of_layer(1)
    to_command = np.abs(ncp.adjacency_matrix[:, command_ids])
    return Wiring(np.abs(ncp.sensory_adjacency_matrix[:, inter_ids]), to_command[inter_ids], to_command[command_ids])


def motor_wiring(sources: int, motor: int, sparsity: float, seed: int) -> np.ndarray:
    """NCP's own motor layer hears command neurons only; ours hears inter neurons too, so it is wired apart."""
    ncp = NCP(motor, 1, 1, _fan_out(motor, sparsity), 1, 0, 1, seed)
    ncp.build(sources)
    return np.abs(ncp.sensory_adjacency_matrix[:, ncp.get_neurons_of_layer(0)])
