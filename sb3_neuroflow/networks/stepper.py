"""One step of a network on checked observations: the path that ``predict`` and controllers share."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch as th
from torch import Tensor

from sb3_neuroflow.arrays import Array, to_numpy, to_tensor
from sb3_neuroflow.networks.actor import AveragedActor
from sb3_neuroflow.networks.inputs import build_inputs, see
from sb3_neuroflow.networks.network import LiquidNetwork, Weights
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
            self._shifted, self._offset = (x[network.offset_span()] for x in (self._views[2], network.offset.numpy()))
            self._statistics = {name: tensor.numpy() for name, tensor in normalizer.statistics.items()}

    @property
    def is_plain_numpy(self) -> bool:
        return self._on_numpy and not self._moded

    def numpy_arrays(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The present effective weights and statistics. The next call overwrites them."""
        np.multiply(*self._views)
        self._shifted += self._offset
        return self._w, self._statistics

    def weights(self) -> dict[str, Tensor]:
        """The effective weights as tensors, without gradients."""
        return self.network.weights(self.flat)

    def evaluating(self) -> None:
        """Switch dropout and batch norm to their evaluation mode, whoever switched them away from it."""
        for module in self._moded:
            if module.training:
                module.eval()

    def step(
        self,
        w: Weights[Array],
        statistics: Mapping[str, Array],
        parts: Mapping[str, Array],
        state: tuple[Array, Array, Array],
        raw: bool = True,
    ) -> tuple[Array, Array, Array]:
        """An actor's outputs (a critic has none), the next command neurons and the next trail.

        :param state: the command neurons, the previous action's features and the trail
        """
        seen = see(self.normalizer, statistics, self.extractor, parts, raw)
        inputs = build_inputs(statistics, seen, state[1], state[2])
        outputs, command = self.network.act(w, inputs, state[0], seen.elapsed)
        return outputs, command, seen.trail()

    def __call__(
        self, parts: Parts, state: tuple[np.ndarray, np.ndarray, np.ndarray], raw: bool = True
    ) -> Sequence[np.ndarray]:
        """``step`` with the present weights."""
        if self._moded:
            self.evaluating()
        if self._on_numpy:
            return self.step(*self.numpy_arrays(), parts, state, raw)
        with th.no_grad():
            tensors = {key: to_tensor(x, self.flat.device) for key, x in parts.items()}
            command, previous, trail = (to_tensor(x, self.flat.device) for x in state)
            results = self.step(self.weights(), self.normalizer.statistics, tensors, (command, previous, trail), raw)
        return [to_numpy(x) for x in results]
