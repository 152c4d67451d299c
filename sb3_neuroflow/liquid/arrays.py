"""The few array operations that let one network definition run on torch and on NumPy.

Training, GPUs and export use torch. Acting on the CPU uses NumPy views of the same memory,
because a step is so small that its cost is the overhead per call, and NumPy's is lower.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch as th
from torch import nn

Array = Any  # np.ndarray or th.Tensor
Arrays = dict[str, Array]

_ZERO = np.zeros((), np.float32)
_HALF = np.full((), 0.5, np.float32)


class NumpyOps:
    tanh, exp, log, where = np.tanh, np.exp, np.log, staticmethod(np.where)
    amin, amax = np.minimum.reduce, np.maximum.reduce

    @staticmethod
    def linear(x: Array, weight: Array, bias: Array) -> Array:
        y = x.dot(weight) if weight.ndim == 2 else x @ weight  # `dot` is quicker to call, but takes no batch
        y += bias
        return y

    @staticmethod
    def relu(x: Array) -> Array:
        return np.maximum(x, _ZERO)

    @staticmethod
    def sigmoid(x: Array) -> Array:
        return np.tanh(x * _HALF) * _HALF + _HALF  # cannot overflow, unlike 1 / (1 + exp(-x))

    @staticmethod
    def log_sigmoid(x: Array) -> Array:
        return -np.logaddexp(_ZERO, -x)

    @staticmethod
    def softmax(x: Array) -> Array:
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    @staticmethod
    def clip(x: Array, low: Array, high: Array) -> Array:
        return np.minimum(np.maximum(x, low), high)

    @staticmethod
    def cat(parts: Sequence[Array], axis: int = -1) -> Array:
        return np.concatenate(parts, axis)

    @staticmethod
    def floats(x: Array) -> Array:
        return x.astype(np.float32, copy=False)


class TorchOps:
    tanh, exp, log, where = th.tanh, th.exp, th.log, th.where
    amin, amax = th.amin, th.amax
    relu, sigmoid, clip = th.relu, th.sigmoid, th.clamp

    @staticmethod
    def linear(x: Array, weight: Array, bias: Array) -> Array:
        return th.addmm(bias, x, weight) if weight.ndim == 2 else th.baddbmm(bias, x, weight)

    @staticmethod
    def log_sigmoid(x: Array) -> Array:
        return -nn.functional.softplus(-x)

    @staticmethod
    def softmax(x: Array) -> Array:
        return x.softmax(-1)

    @staticmethod
    def cat(parts: Sequence[Array], axis: int = -1) -> Array:
        return th.cat(list(parts), axis)

    @staticmethod
    def floats(x: Array) -> Array:
        return x.float()


def ops(x: Array) -> Any:
    """The operations of the library that ``x`` belongs to."""
    return NumpyOps if isinstance(x, np.ndarray) else TorchOps


def to_numpy(x: Array) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.numpy(force=True)


class DualModule(nn.Module):
    """A module whose buffers can also be read as NumPy views."""

    _views: Arrays | None = None

    def arrays(self, numpy: bool) -> Arrays:
        if not numpy:
            return self._buffers
        if self._views is None:
            self._views = {name: to_numpy(buffer) for name, buffer in self._buffers.items()}
        return self._views

    def constants(self, like: Array) -> Arrays:
        """The buffers, in the library of ``like``."""
        return self.arrays(isinstance(like, np.ndarray))

    def add_constant(self, name: str, value: np.ndarray) -> None:
        self.register_buffer(name, th.tensor(value), persistent=False)

    def _apply(self, fn: Callable[[th.Tensor], th.Tensor], recurse: bool = True) -> Self:
        self._views = None  # moving the module replaces its buffers
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_views": None}  # copied views would not follow the copied buffers
