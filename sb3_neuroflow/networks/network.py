"""The liquid core that the actor and the critic have in common.

A network keeps all its weights in one vector, so that masking, clipping, the optimiser and averaging
cost one operation each. Methods take the named, masked matrices ``w`` from ``weights()``.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_neuroflow.arrays import Array, ops
from sb3_neuroflow.networks import levels
from sb3_neuroflow.networks.cells import CELLS
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.networks.wiring import encoder_wiring, layer_sizes
from sb3_neuroflow.watch import hooks_of

Weights = Mapping[str, Array]

GPU = "a device other than the CPU"


def refuse_stateless_call(what: str) -> NoReturn:
    raise TypeError(
        f"{what} has a memory, so it cannot be called on an observation alone. To act, use model.predict(obs, state) "
        "or model.controller(). For probabilities and Q-values, with gradients too, use model.ask(obs, actions)."
    )


class Block(NamedTuple):
    initial: Tensor
    mask: Tensor


def synapses(wired: np.ndarray | Tensor, gain: Tensor | float = 1.0) -> Block:
    """Weights (..., sources, destinations), drawn so that each neuron's input has a spread of ``gain``."""
    mask = th.as_tensor(wired, dtype=th.float32)
    bound = gain * (3 / mask.sum(-2, keepdim=True).clamp(min=1)).sqrt()
    return Block((2 * th.rand_like(mask) - 1) * bound * mask, mask)


def biases(*shape: int, spread: float = 0.0) -> Block:
    return Block((2 * th.rand(shape) - 1) * spread, th.ones(shape))


def dense_blocks(widths: Sequence[int], *copies: int) -> dict[str, Block]:
    """Fully connected layers ``dense0``, ``dense1``, ...; the last starts near zero."""
    blocks = {}
    for i, (sources, destinations) in enumerate(itertools.pairwise(widths)):
        last = i == len(widths) - 2
        blocks[f"dense{i}"] = synapses(th.ones(*copies, sources, destinations), gain=0.1 if last else 0.6)
        blocks[f"dense{i}_bias"] = biases(*copies, 1, destinations, spread=0.0 if last else sources**-0.5)
    return blocks


def wiring_seed() -> int:
    return int(th.randint(2**31, ()))  # torch's generator follows the model's seed


class Core(NamedTuple):
    """What describes a network apart from its head."""

    inputs: int
    features: int  # how many of the inputs, at their start, describe the present observation
    neurons: int  # 0 for a critic that reads the actor's memory
    sparsity: float
    cell: str
    activation: nn.Module | None  # of the dense layers; None is ReLU
    normalized: bool
    actions: int  # features of an action
    foreseen: int  # how many numbers describe what a step leads to; 0 if nothing is predicted
    outcomes: int  # how many of those, at their end, are the step's signals and whether it was terminal
    levels: int = 0  # command neurons, after the cell's own, that each follow one entry of the action
    unwired: Sequence[int] = ()  # inputs that the memory must not read


class LiquidNetwork(nn.Module):
    """Inputs -> sparse inter neurons -> sparse, recurrent command neurons. Subclasses add a head."""

    mask: Tensor
    offset: Tensor
    features_extractor: nn.Module | None
    optimizer: th.optim.Optimizer

    def __init__(self, core: Core) -> None:
        super().__init__()
        self.cell, self.activation, self.features_extractor = core.cell, core.activation, None
        self._foreseen, self._outcomes, self._normalized = core.foreseen, core.outcomes, core.normalized
        self.n_inter, self.n_cells = layer_sizes(core.neurons) if core.neurons else (0, 0)
        self.n_command, self._features = self.n_cells + core.levels, core.features

    def _core_blocks(self, core: Core) -> dict[str, Block]:
        if not core.neurons:
            return {}
        cell, wiring = CELLS[core.cell], encoder_wiring(core.inputs, core.neurons, core.sparsity, wiring_seed())
        gates, gains = len(cell.gates), th.tensor(cell.gains).repeat_interleave(self.n_cells)
        blocks = {
            "inter": synapses(wiring.inter * ~np.isin(np.arange(core.inputs), core.unwired)[:, None]),
            "inter_bias": biases(1, self.n_inter, spread=0.3),
            "command": synapses(
                np.kron([gate not in cell.only_recurrent for gate in cell.gates], wiring.command), gains
            ),
            "command_bias": biases(1, gates * self.n_cells),
            "onset": biases(1, gates * self.n_cells),
            "recurrent": synapses(
                np.kron([gate not in cell.only_driven for gate in cell.gates], wiring.recurrent), gains
            ),
        }
        if not core.foreseen:
            return blocks
        width = self.n_inter
        outputs = core.foreseen + core.outcomes * core.actions
        return blocks | {
            "predictor": synapses(th.ones(self.n_command + self.n_inter + core.actions, width)),
            "predictor_bias": biases(1, width, spread=0.1),
            "prediction": synapses(th.ones(width, outputs), 0.1),
            "prediction_bias": biases(1, outputs),
        }

    def _pack(self, blocks: dict[str, Block]) -> None:
        self.shapes = {name: tuple(block.mask.shape) for name, block in blocks.items()}
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.flat = nn.Parameter(th.cat([block.initial.flatten() for block in blocks.values()]))
        self.register_buffer("mask", th.cat([block.mask.flatten() for block in blocks.values()]))
        # The gates' starting biases stay outside the parameters, or weight decay would erase the long memories.
        self.register_buffer("offset", th.zeros_like(self.mask))
        if self.n_command:
            offsets, cell = self.unpack(self.offset), CELLS[self.cell]
            offsets["command_bias"].copy_(cell.initial_biases(self.n_cells))
            offsets["onset"][:, : self.n_cells] = cell.onset

    def check(self) -> None:
        """Refuse what a user has done to the tensors, if the network cannot run with it."""
        name = type(self).__name__.lower()
        if "flat" not in self._parameters:
            raise ValueError(
                f"The {name}'s `flat` is no longer a plain parameter, as after torch's pruning or parametrisation. "
                f"Remove that. To prune, set entries of {name}.mask to 0."
            )
        if self._backward_hooks or self._backward_pre_hooks:
            raise ValueError(
                f"The {name} is never called as a module, so its backward hooks cannot fire. "
                f"Remove them, and use {name}.flat.register_hook()."
            )
        for tensor in (self.flat, self.mask, self.offset):
            if tensor.dtype != th.float32:
                raise ValueError(f"The {name} must be float32, but holds {tensor.dtype}. Call policy.float().")
            if tensor.shape != (sum(self._sizes),):
                raise ValueError(f"The {name} needs {sum(self._sizes)} weights. For other sizes, build a new model.")

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        refuse_stateless_call(f"The {type(self).__name__.lower()}")

    def unpack(self, flat: Array) -> dict[str, Array]:
        """Named views of a vector that is laid out like ``self.flat``."""
        parts = (
            np.split(flat, np.cumsum(self._sizes))
            if isinstance(flat, np.ndarray)
            else flat.split_with_sizes(self._sizes)
        )
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=False)}

    def offset_span(self) -> slice:
        """The part of ``flat`` outside which the offset is zero."""
        start = sum(self._sizes[: list(self.shapes).index("command_bias")])
        return slice(start, start + 2 * self.shapes["onset"][1])

    def weights(self, flat: Tensor | None = None) -> dict[str, Tensor]:
        """The effective weights, our own or those in ``flat``: an unwired synapse is zero whatever it holds."""
        return self.unpack(th.addcmul(self.offset, self.flat if flat is None else flat, self.mask))

    def drive(self, w: Weights[Array], inputs: Array) -> tuple[Array, Array]:
        """The inter neurons, and their input to the command neurons' gates."""
        xp = ops(inputs)
        inter = xp.relu(xp.linear(inputs, w["inter"], w["inter_bias"]))
        return inter, xp.linear(inter, w["command"], xp.add_product(w["command_bias"], inputs[..., -1:], w["onset"]))

    def act(self, w: Weights[Array], inputs: Array, command: Array, elapsed: Array | None) -> tuple[Array, Array]:
        """One step's outputs, which only an actor has, and the command neurons after it."""
        (inter, drive), xp, n = self.drive(w, inputs), ops(command), self.n_cells
        cells = command if n == self.n_command else command[..., :n]
        after = CELLS[self.cell].step(xp.linear(cells, w["recurrent"], drive), cells, elapsed)
        if n < self.n_command:
            after = xp.cat((after, levels.step(self._level_gates(inputs), command[..., n:], None)))
        return self.read_out(w, inter, after, inputs), after

    def _level_gates(self, inputs: Array) -> Array:
        previous_action = inputs[..., self._features :][..., : self.n_command - self.n_cells]
        return levels.gates(previous_action, inputs[..., -1:])

    def read_out(self, w: Weights[Array], inter: Array, command: Array, inputs: Array) -> Array:
        return command[..., :0]

    def unroll(
        self, w: Weights[Tensor], inputs: Tensor, command: Tensor, keep: Tensor, elapsed: Tensor | None, scan: Scan
    ) -> tuple[Tensor, Tensor]:
        """Inter and command neurons over T steps. They and the inputs have T * B rows; keep and elapsed are (T, B)."""
        (inter, drive), n = self.drive(w, inputs), self.n_cells
        states = scan(CELLS[self.cell].step, drive.view(*keep.shape, -1), w["recurrent"], command[:, :n], keep, elapsed)
        if n < self.n_command:
            gates = self._level_gates(inputs).view(*keep.shape, -1)
            unwired = gates.new_zeros(self.n_command - n, gates.shape[2])
            states = th.cat((states, scan(levels.step, gates, unwired, command[:, n:], keep, None)), 2)
        return inter, states.flatten(0, 1)

    def foresee(self, w: Weights[Tensor], inter: Tensor, command: Tensor, action: Tensor) -> Tensor:
        """What the memory expects an action to lead to, (rows, foreseen).

        Each feature of the action also weighs outputs of its own for the outcomes. So "this answer is right" is one
        output's job, and not a conjunction that the hidden layer must find.
        """
        known = th.cat((command, inter, action), 1)
        hidden = th.addmm(w["predictor_bias"], known, w["predictor"]).relu()
        sizes = [self._foreseen - self._outcomes, self._outcomes, self._outcomes * action.shape[1]]
        observation, outcomes, by_action = th.addmm(w["prediction_bias"], hidden, w["prediction"]).split(sizes, 1)
        by_action = by_action.unflatten(1, (self._outcomes, -1)) * action[:, None]
        return th.cat((observation, outcomes + by_action.sum(-1)), 1)

    def _activate(self, x: Array) -> Array:
        if self.activation is None:
            return ops(x).relu(x)
        if isinstance(x, np.ndarray):
            return self.activation(th.from_numpy(x)).numpy()
        return self.activation(x.clone())  # it may work in place


def why_not_recordable(*networks: LiquidNetwork) -> str | None:
    """What a recording of these networks, without their extractors, could not do or would miss."""
    for network in networks:
        network.check()
    if not all(network.flat.is_cpu for network in networks):
        return GPU
    hooked = any(any(hooks_of(*n.activation.modules())) for n in networks if n.activation is not None)
    return "a hook on the activation function" if hooked else None
