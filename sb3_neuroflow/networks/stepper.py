"""One step of a network on checked observations: the path that ``predict`` and controllers share."""

import numpy as np
import torch as th
from torch import Tensor

from sb3_neuroflow.arrays import to_numpy, to_tensor
from sb3_neuroflow.networks.actor import AveragedActor
from sb3_neuroflow.networks.inputs import build_inputs
from sb3_neuroflow.networks.network import LiquidNetwork
from sb3_neuroflow.spaces.normalizer import Normalizer
from sb3_neuroflow.spaces.observations import Parts


class Stepper:
    """Steps a network: on NumPy views of its memory if that is on the CPU, and on torch elsewhere.

    It holds addresses, so get it from the policy for each use, which checks that they are still right.

    :param source: whose weights and extractor to use, if not the network's own
    """

    def __init__(self, network: LiquidNetwork, normalizer: Normalizer, source: AveragedActor | None = None) -> None:
        network.check()
        self.network, self.normalizer = network, normalizer
        self.flat, self.extractor = (source or network).flat.detach(), (source or network).features_extractor
        self._moded = [m for root in (self.extractor, network.activation) if root is not None for m in root.modules()]
        self._on_numpy = self.flat.is_cpu
        if self._on_numpy:
            self._views = self.flat.numpy(), network.mask.numpy(), np.empty(len(self.flat), np.float32)
            self._w = network.unpack(self._views[2])
            self._offset = network.unpack(network.offset.numpy())["command_bias"]  # nothing else has an offset
            self._statistics = {name: tensor.numpy() for name, tensor in normalizer.statistics.items()}

    @property
    def is_plain_numpy(self) -> bool:
        return self._on_numpy and not self._moded

    def numpy_arrays(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The present effective weights and statistics. The next call overwrites them."""
        np.multiply(*self._views)
        self._w["command_bias"] += self._offset
        return self._w, self._statistics

    def weights(self) -> dict[str, Tensor]:
        """The effective weights as tensors, without gradients."""
        return self.network.weights(self.flat)

    def evaluating(self) -> None:
        """Switch dropout and batch norm to their evaluation mode, whoever switched them away from it."""
        for module in self._moded:
            if module.training:
                module.eval()

    def __call__(
        self, parts: Parts, previous_action: np.ndarray, command: np.ndarray, raw: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """An actor's outputs (a critic has none) and the next command neurons, with the present weights."""
        if self._moded:
            self.evaluating()
        if self._on_numpy:
            w, statistics = self.numpy_arrays()
            inputs = build_inputs(self.normalizer, statistics, self.extractor, parts, previous_action, raw)
            return self.network.act(w, inputs, command)
        with th.no_grad():
            tensors = {key: to_tensor(x, self.flat.device) for key, x in parts.items()}
            previous, before = (to_tensor(x, self.flat.device) for x in (previous_action, command))
            seen = build_inputs(self.normalizer, self.normalizer.statistics, self.extractor, tensors, previous, raw)
            outputs, after = self.network.act(self.weights(), seen, before)
        return to_numpy(outputs), to_numpy(after)
