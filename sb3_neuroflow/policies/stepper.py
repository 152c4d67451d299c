"""One step of a network on checked observations: the path that acting and export share."""

from typing import Any

import numpy as np
import torch as th

from sb3_neuroflow.liquid.arrays import Array, Arrays, ops, to_numpy
from sb3_neuroflow.policies.normalizer import Normalizer


def features_of(network: Any, normalizer: Normalizer, prepared: Arrays) -> Array:
    """What a network sees of an observation, (rows, n): the parts side by side, or its extractor's output."""
    extractor = network._modules.get("features_extractor")
    if extractor is None:
        parts = list(prepared.values())
        return parts[0] if len(parts) == 1 else ops(parts[0]).cat(parts)
    layout = normalizer.layout
    shaped = {
        k: x if layout.parts[k].categories else x.unflatten(1, layout.parts[k].shape or (1,))
        for k, x in prepared.items()
    }
    return extractor(shaped if layout.is_dict else next(iter(shaped.values())))


class Stepper:
    """Steps a network with its present weights: on NumPy where it can, on torch where it must."""

    def __init__(self, network: Any, normalizer: Normalizer) -> None:
        self.network, self.normalizer = network, normalizer
        self._flat = network.flat
        self.device = self._flat.device
        self.on_numpy = self._flat.is_cpu and network.activation is None and network.features_extractor is None
        self._address = 0
        self._read_out = getattr(network, "read_out", lambda w, inter, command: command[:, :0])

    def arrays(self) -> tuple[Arrays, Arrays]:
        """The network's effective weights and the normaliser's statistics."""
        if not self.on_numpy:
            with th.no_grad():
                return self.network.weights(), self.normalizer.arrays(numpy=False)
        if self._address != self._flat.data_ptr():  # the first call, or the parameter got new storage
            self._address, self._parameters = self._flat.data_ptr(), self._flat.detach().numpy()
            self._effective = np.empty_like(self._parameters)
            self._weights = self.network.unpack(self._effective)
            self._offset = self.network.unpack(self.network.arrays(numpy=True)["offset"])["command_bias"]
        np.multiply(self._parameters, self.network.arrays(numpy=True)["mask"], out=self._effective)
        w = self._weights.copy()
        w["command_bias"] = w["command_bias"] + self._offset  # nothing else has an offset
        return w, self.normalizer.arrays(numpy=True)

    def advance(
        self, w: Arrays, statistics: Arrays, parts: Arrays, previous_action: Array, memory: Array, raw: bool = True
    ) -> tuple[Array, Array]:
        """The inter and command neurons after one step. All arguments belong to one array library."""
        features = features_of(self.network, self.normalizer, self.normalizer.prepare(statistics, parts, raw))
        inputs = ops(memory).cat((features, previous_action))
        return self.network.step(w, inputs, memory, self.normalizer.elapsed(statistics, parts, raw))

    def __call__(
        self, parts: Arrays, previous_action: np.ndarray, memory: np.ndarray, raw: bool = True
    ) -> tuple[Any, np.ndarray]:
        """An actor's outputs (a critic has none) and the next memory, NumPy in and out."""
        w, statistics = self.arrays()
        if self.on_numpy:
            inter, command = self.advance(w, statistics, parts, previous_action, memory, raw)
            return self._read_out(w, inter, command), command
        with th.no_grad():
            tensors = {key: th.tensor(np.ascontiguousarray(x), device=self.device) for key, x in parts.items()}
            previous, before = (th.tensor(x, device=self.device) for x in (previous_action, memory))
            inter, command = self.advance(w, statistics, tensors, previous, before, raw)
            return to_numpy(self._read_out(w, inter, command)), to_numpy(command)
