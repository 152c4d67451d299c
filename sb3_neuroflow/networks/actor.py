"""The actor, and the running average of its weights that predicts."""

import copy
from collections.abc import Sequence

import torch as th
from torch import Tensor, nn

from sb3_neuroflow.arrays import Array, ops
from sb3_neuroflow.networks.network import Core, LiquidNetwork, Weights, biases, dense_blocks, synapses, wiring_seed
from sb3_neuroflow.networks.wiring import motor_wiring


class Actor(LiquidNetwork):
    """Sparse motor neurons read the inter and command neurons; dense layers read the motor neurons."""

    def __init__(self, core: Core, outputs: int, hidden: Sequence[int] = ()) -> None:
        super().__init__(core)
        self._layers = [(f"dense{i}", f"dense{i}_bias") for i in range(len(hidden) + 1)]
        blocks = self._core_blocks(core)
        motor = synapses(motor_wiring(core.neurons, self.n_inter, core.sparsity, wiring_seed()))
        dense = dense_blocks([self.n_inter, *hidden, outputs])
        self._pack({**blocks, "motor": motor, "motor_bias": biases(1, self.n_inter, spread=0.1), **dense})

    def read_out(self, w: Weights[Array], inter: Array, command: Array) -> Array:
        """The parameters of the action distribution."""
        xp = ops(inter)
        x = xp.relu(xp.linear(xp.cat((inter, command)), w["motor"], w["motor_bias"]))
        for weight, bias in self._layers[:-1]:
            x = self._activate(xp.linear(x, w[weight], w[bias]))
        weight, bias = self._layers[-1]
        return xp.linear(x, w[weight], w[bias])


def learned_tensors(network: "LiquidNetwork | AveragedActor") -> list[Tensor]:
    """All that training changes in a network."""
    extractor = network.features_extractor
    return [network.flat] if extractor is None else [network.flat, *extractor.parameters(), *extractor.buffers()]


class AveragedActor(nn.Module):
    """Weights for the actor's own wiring and equations, which follow the actor's slowly."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.restart(actor)

    def restart(self, actor: Actor) -> None:
        """Become a new copy of the actor's weights and extractor."""
        self.flat = nn.Parameter(actor.flat.detach().clone(), requires_grad=False)
        extractor = actor.features_extractor
        # The copy shares the original's tables of hooks, so a hook that is added later applies to both.
        modules = [] if extractor is None else extractor.modules()
        hooks = {id(x): x for module in modules for name, x in vars(module).items() if name.startswith("_forward")}
        self.features_extractor = None if extractor is None else copy.deepcopy(extractor, hooks).requires_grad_(False)

    @th.no_grad()
    def overwrite(self, actor: Actor) -> None:
        """Take the actor's values, and keep our memory, so that no tape has to be recorded again."""
        if self.flat.is_shared():  # another process would see it
            self.restart(actor)
        for ours, theirs in zip(learned_tensors(self), learned_tensors(actor), strict=True):
            ours.copy_(theirs)
