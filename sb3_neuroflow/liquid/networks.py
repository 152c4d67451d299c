"""The actor and the critic.

Each keeps all its weights in one vector, so that masking, clipping, the optimiser and averaging
cost one operation each. Methods take the named, masked matrices ``w`` from ``weights()``.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_neuroflow.liquid.arrays import Array, Arrays, DualModule, ops
from sb3_neuroflow.liquid.cells import CELLS
from sb3_neuroflow.liquid.scan import scan
from sb3_neuroflow.liquid.wiring import encoder_wiring, layer_sizes, motor_wiring

Activation = Callable[[Tensor], Tensor]


class Block(NamedTuple):
    initial: Tensor
    mask: Tensor


def synapses(mask: Any, gain: Tensor | float = 1.0) -> Block:
    """Weights (..., sources, destinations), drawn so that each neuron's input has a spread of ``gain``."""
    mask = th.as_tensor(mask, dtype=th.float32)
    bound = gain * (3 / mask.sum(-2, keepdim=True).clamp(min=1)).sqrt()
    return Block((2 * th.rand_like(mask) - 1) * bound * mask, mask)


def biases(*shape: int, spread: float = 0.0) -> Block:
    return Block((2 * th.rand(shape) - 1) * spread, th.ones(shape))


def _wiring_seed() -> int:
    return int(th.randint(2**31, ()))  # torch's generator follows the model's seed


class LiquidNetwork(DualModule):
    """Inputs -> sparse inter neurons -> sparse, recurrent command neurons. Subclasses add a head."""

    mask: Tensor
    offset: Tensor

    def __init__(self, inputs: int, neurons: int, sparsity: float, cell: str, activation: Activation | None) -> None:
        super().__init__()
        self.cell, self.activation = cell, activation
        self.n_inter, self.n_command = layer_sizes(neurons)
        self._cell_step = CELLS[cell].step
        wiring, gates = encoder_wiring(inputs, neurons, sparsity, _wiring_seed()), len(CELLS[cell].gates)
        gains = th.tensor(CELLS[cell].gains)
        self._blocks = {
            "inter": synapses(wiring.inter),
            "inter_bias": biases(1, self.n_inter, spread=0.3),
            "command": synapses(np.tile(wiring.command, gates), gains.repeat_interleave(self.n_command)),
            "command_bias": biases(1, gates * self.n_command),
            "recurrent": synapses(np.tile(wiring.recurrent, gates), gains.repeat_interleave(self.n_command)),
        }

    def _pack(self, head: dict[str, Block]) -> None:
        blocks = self.__dict__.pop("_blocks") | head
        self.shapes = {name: tuple(block.mask.shape) for name, block in blocks.items()}
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.flat = nn.Parameter(th.cat([block.initial.flatten() for block in blocks.values()]))
        self.register_buffer("mask", th.cat([block.mask.flatten() for block in blocks.values()]))
        # The gates' starting biases stay outside the parameters, or weight decay would erase the long memories.
        self.register_buffer("offset", th.zeros_like(self.mask))
        self.unpack(self.offset)["command_bias"].copy_(CELLS[self.cell].initial_biases(self.n_command))

    def unpack(self, flat: Array) -> Arrays:
        """Named views of a vector that is laid out like ``self.flat``."""
        parts: Any = (
            flat.split_with_sizes(self._sizes) if th.is_tensor(flat) else np.split(flat, np.cumsum(self._sizes))
        )
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=False)}

    def weights(self, frozen: bool = False) -> Arrays:
        """The effective weights: an unwired synapse is zero whatever its parameter holds."""
        return self.unpack(th.addcmul(self.offset, self.flat.detach() if frozen else self.flat, self.mask))

    def drive(self, w: Arrays, inputs: Array) -> tuple[Array, Array]:
        """The inter neurons, and their input to the command neurons' gates."""
        xp = ops(inputs)
        inter = xp.relu(xp.linear(inputs, w["inter"], w["inter_bias"]))
        return inter, xp.linear(inter, w["command"], w["command_bias"])

    def step(self, w: Arrays, inputs: Array, state: Array, elapsed: Array | None) -> tuple[Array, Array]:
        """Inter and command neurons after one step; inputs (B, D), state (B, H), elapsed (B, 1)."""
        inter, drive = self.drive(w, inputs)
        return inter, self._cell_step(ops(state).linear(state, w["recurrent"], drive), state, elapsed)

    def unroll(
        self, w: Arrays, inputs: Tensor, state: Tensor, keep: Tensor, elapsed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """``step`` over T steps: inputs and both results have T * B rows; keep and elapsed are (T, B)."""
        inter, drive = self.drive(w, inputs)
        command = scan(self.cell, drive.view(*keep.shape, -1), w["recurrent"], state, keep, elapsed)
        return inter, command.flatten(0, 1)

    def _activate(self, x: Array) -> Array:
        return ops(x).relu(x) if self.activation is None else self.activation(x)


def _dense_blocks(widths: Sequence[int], *copies: int) -> dict[str, Block]:
    """Fully connected layers ``dense0``, ``dense1``, ...; the last starts near zero."""
    blocks = {}
    for i, (sources, destinations) in enumerate(itertools.pairwise(widths)):
        last = i == len(widths) - 2
        blocks[f"dense{i}"] = synapses(th.ones(*copies, sources, destinations), gain=0.1 if last else 0.6)
        blocks[f"dense{i}_bias"] = biases(*copies, 1, destinations, spread=0.0 if last else sources**-0.5)
    return blocks


class Actor(LiquidNetwork):
    """Sparse motor neurons read the inter and command neurons; dense layers read the motor neurons."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        neurons: int,
        sparsity: float,
        cell: str,
        hidden: Sequence[int] = (),
        activation: Activation | None = None,
    ) -> None:
        super().__init__(inputs, neurons, sparsity, cell, activation)
        self._layers = [(f"dense{i}", f"dense{i}_bias") for i in range(len(hidden) + 1)]
        motor = synapses(motor_wiring(neurons, self.n_inter, sparsity, _wiring_seed()))
        dense = _dense_blocks([self.n_inter, *hidden, outputs])
        self._pack({"motor": motor, "motor_bias": biases(1, self.n_inter, spread=0.1), **dense})

    def read_out(self, w: Arrays, inter: Array, command: Array) -> Array:
        """The parameters of the action distribution."""
        xp = ops(inter)
        x = xp.relu(xp.linear(xp.cat((inter, command)), w["motor"], w["motor_bias"]))
        for weight, bias in self._layers[:-1]:
            x = self._activate(xp.linear(x, w[weight], w[bias]))
        weight, bias = self._layers[-1]
        return xp.linear(x, w[weight], w[bias])


class _RootMeanSquareNorm(th.autograd.Function):
    """``rms_norm`` without weights, in half the passes over memory that autograd would make."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        length = th.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = th.rsqrt(length * length / x.shape[-1] + 1e-5)
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        y, scale = ctx.saved_tensors
        return th.addcmul(d_y, y, (d_y * y).sum(-1, keepdim=True) / -y.shape[-1]) * scale


class Critic(LiquidNetwork):
    """Several dense heads, run as one batch, read the command neurons and the observation's features."""

    def __init__(
        self,
        inputs: int,
        features: int,
        action_inputs: int,
        outputs: int,
        heads: int,
        neurons: int,
        sparsity: float,
        cell: str,
        hidden: Sequence[int],
        activation: Activation | None = None,
    ) -> None:
        super().__init__(inputs, neurons, sparsity, cell, activation)
        self.n_heads, self._depth = heads, len(hidden)
        widths = [self.n_command + features, *hidden, outputs]
        blocks = _dense_blocks(widths, heads)
        # Two matrices, so that no gradient is computed for features that do not need one.
        first = [x.tensor_split([self.n_command], 1) for x in blocks["dense0"]]
        blocks["dense0"], blocks["features"] = (Block(*halves) for halves in zip(*first, strict=True))
        if action_inputs:
            gain = 0.6 * math.sqrt(action_inputs / (action_inputs + features))
            blocks["action"] = synapses(th.ones(heads, action_inputs, widths[1]), gain)
        self._pack(blocks)

    def first_layer(self, w: Arrays, command: Tensor, features: Tensor) -> Tensor:
        """The part of the heads that does not depend on the action, (heads, rows, width)."""
        sums = th.baddbmm(w["dense0_bias"], command.expand(self.n_heads, -1, -1), w["dense0"])
        return th.baddbmm(sums, features.expand(self.n_heads, -1, -1), w["features"])

    def other_layers(self, w: Arrays, x: Tensor) -> Tensor:
        """(heads, rows, outputs), from the first layer's sums."""
        for i in range(1, self._depth + 1):
            if i == 1:  # bounds the values of actions and states unlike any seen
                x = _RootMeanSquareNorm.apply(x)
            x = th.baddbmm(w[f"dense{i}_bias"], self._activate(x), w[f"dense{i}"])
        return x

    @th.no_grad()
    def scale_outputs(self, factors: Tensor) -> None:
        """Multiply each head's values by its factor."""
        w = self.unpack(self.flat)
        last = {f"dense{self._depth}", f"dense{self._depth}_bias"} | (set() if self._depth else {"features", "action"})
        for name in last & w.keys():
            w[name].mul_(factors.view(-1, 1, 1))
