"""The few array operations that let one definition of a network run on torch and on NumPy.

Training, GPUs and export use torch. Acting on the CPU uses NumPy views of the same memory,
because a step is so small that its cost is the overhead per call, and NumPy's is lower.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch as th
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)

_FLOAT = np.dtype(np.float32)
_ZERO = np.zeros((), np.float32)
_HALF = np.full((), 0.5, np.float32)


@dataclass(frozen=True)
class Ops(Generic[Array]):
    """One library's operations. ``softmax`` and ``cat`` work on the last axis."""

    tanh: Callable[[Array], Array]
    exp: Callable[[Array], Array]
    log: Callable[[Array], Array]
    relu: Callable[[Array], Array]
    sigmoid: Callable[[Array], Array]
    log_sigmoid: Callable[[Array], Array]
    softmax: Callable[[Array], Array]
    floats: Callable[[Array], Array]
    cat: Callable[[Sequence[Array]], Array]
    amin: Callable[[Array, int], Array]
    amax: Callable[[Array, int], Array]
    clip: Callable[[Array, Array, Array], Array]
    where: Callable[[Array, Array, Array | float], Array]
    linear: Callable[[Array, Array, Array], Array]  # of the input, the weights and the bias


def _numpy_linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    y = x.dot(weight) if weight.ndim == 2 else x @ weight  # `dot` is quicker to call, but takes no batch
    y += bias
    return y


def _numpy_sigmoid(x: np.ndarray) -> np.ndarray:
    y = x * _HALF
    np.tanh(y, y)  # cannot overflow, unlike 1 / (1 + exp(-x))
    y *= _HALF
    y += _HALF
    return y


def _numpy_softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


_NUMPY = Ops[np.ndarray](
    tanh=np.tanh,
    exp=np.exp,
    log=np.log,
    relu=lambda x: np.maximum(x, _ZERO),
    sigmoid=_numpy_sigmoid,
    log_sigmoid=lambda x: -np.logaddexp(_ZERO, -x),
    softmax=_numpy_softmax,
    floats=lambda x: x if x.dtype is _FLOAT else x.astype(_FLOAT),
    cat=lambda parts: np.concatenate(parts, -1),
    amin=np.minimum.reduce,
    amax=np.maximum.reduce,
    clip=lambda x, low, high: np.minimum(np.maximum(x, low), high),
    where=np.where,
    linear=_numpy_linear,
)
_TORCH = Ops[Tensor](
    tanh=th.tanh,
    exp=th.exp,
    log=th.log,
    relu=th.relu,
    sigmoid=th.sigmoid,
    log_sigmoid=lambda x: -th.nn.functional.softplus(-x),
    softmax=lambda x: x.softmax(-1),
    floats=lambda x: x.float(),
    cat=lambda parts: th.cat(list(parts), -1),
    amin=th.amin,
    amax=th.amax,
    clip=th.clamp,
    where=lambda flags, x, other: th.where(flags, x, other),
    linear=lambda x, weight, bias: th.addmm(bias, x, weight) if weight.ndim == 2 else th.baddbmm(bias, x, weight),
)


def ops(x: Array) -> Ops[Array]:
    """The operations of the library that ``x`` belongs to."""
    return _NUMPY if isinstance(x, np.ndarray) else _TORCH


def to_numpy(x: np.ndarray | Tensor) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.numpy(force=True)


def to_tensor(array: np.ndarray, device: th.device) -> Tensor:
    """A copy, since the array may be read-only or run backwards."""
    return th.from_numpy(array.copy()).to(device)


class Constants:
    """Arrays that never change, in whichever library and on whichever device they are needed."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.numpy = arrays
        self._tensors: dict[th.device, dict[str, Tensor]] = {}
        self.like(th.empty(0, device="cpu"))  # tensors first made during an export would be fake ones

    def like(self, x: Array) -> dict[str, Array]:
        if isinstance(x, np.ndarray):
            return self.numpy
        if x.device not in self._tensors:
            self._tensors[x.device] = {name: to_tensor(array, x.device) for name, array in self.numpy.items()}
        return self._tensors[x.device]

    def __reduce__(self) -> tuple[type["Constants"], tuple[dict[str, np.ndarray]]]:
        return Constants, (self.numpy,)  # torch moves the memory of tensors that are sent to another process
