"""The actor, and the running average of its weights that predicts."""

import copy
from collections.abc import Sequence

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_neuroflow.arrays import Array, ops
from sb3_neuroflow.networks import levels
from sb3_neuroflow.networks.network import Core, LiquidNetwork, Weights, biases, dense_blocks, synapses, wiring_seed
from sb3_neuroflow.networks.noise import HeldNoise
from sb3_neuroflow.networks.wiring import motor_wiring


class Actor(LiquidNetwork):
    """Motor neurons read the inter and command neurons sparsely, and all of the observation's features.

    Dense layers read the motor neurons. The previous action and the readings' change reach them only through the
    memory: given directly, they made learning unsteady on large tasks that do not need them.
    """

    def __init__(self, core: Core, motor_neurons: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__(core)
        self._layers = [(f"dense{i}", f"dense{i}_bias") for i in range(len(hidden) + 1)]
        blocks = self._core_blocks(core)
        sparse = motor_wiring(core.neurons, motor_neurons, core.sparsity, wiring_seed())
        motor = synapses(np.concatenate((sparse, np.ones((core.levels + core.features, motor_neurons)))))
        dense = dense_blocks([motor_neurons, *hidden, outputs])
        self.held_noise = HeldNoise(self.n_cells, core.actions)
        self._pack({**blocks, "motor": motor, "motor_bias": biases(1, motor_neurons, spread=0.1), **dense})

    def reset_noise(self, batch_size: int = 1) -> None:
        """SB3 calls this under ``use_sde``, as often as ``sde_sample_freq`` says."""
        self.held_noise.draw(batch_size)

    def get_std(self) -> Tensor:
        """The standard deviation, before the squashing, at the last step that was collected under ``use_sde``."""
        return th.from_numpy(self.held_noise.std)

    def read_out(self, w: Weights[Array], inter: Array, command: Array, inputs: Array) -> Array:
        """The parameters of the action distribution. ``inputs`` may be just the features, with which they begin."""
        xp = ops(inter)
        x = xp.linear(xp.cat((inter, command, inputs[..., : self._features])), w["motor"], w["motor_bias"])
        x = xp.relu(xp.rms_norm(x) if self._normalized else x)
        for weight, bias in self._layers[:-1]:
            x = self._activate(xp.linear(x, w[weight], w[bias]))
        weight, bias = self._layers[-1]
        outputs = xp.linear(x, w[weight], w[bias])
        return outputs if self.n_command == self.n_cells else levels.lift(outputs, command[..., self.n_cells :])


def learned_tensors(network: LiquidNetwork | AveragedActor) -> list[Tensor]:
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
