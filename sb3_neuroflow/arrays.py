"""The few array operations that let one definition of a network run on torch and on NumPy.

Training, GPUs and export use torch. Acting on the CPU uses NumPy views of the same memory,
because a step is so small that its cost is the overhead per call, and NumPy's is lower.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch as th
from torch import Tensor
from torch.autograd.function import FunctionCtx

Array = TypeVar("Array", np.ndarray, Tensor)

CLIP = 10.0  # standard deviations, at which the networks' inputs are cut off

_EPSILON = 1e-5
_FLOAT = np.dtype(np.float32)
_ZERO = np.zeros((), np.float32)
_HALF, _LOW, _HIGH = (np.full((), value, np.float32) for value in (0.5, -CLIP, CLIP))


@dataclass(frozen=True)
class Ops(Generic[Array]):
    """One library's operations. ``softmax``, ``cat`` and ``rms_norm`` work on the last axis."""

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
    add_product: Callable[[Array, Array, Array], Array]  # a + b c
    within_clip: Callable[[Array], Array]
    with_one: Callable[[Array], Array]  # appends a column of ones
    rms_norm: Callable[[Array], Array]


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


def _numpy_with_one(x: np.ndarray) -> np.ndarray:
    y = np.empty((*x.shape[:-1], x.shape[-1] + 1), np.float32)
    y[..., :-1], y[..., -1] = x, 1
    return y


def _numpy_softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _inverse_rms(x: Tensor) -> Tensor:
    length = th.linalg.vector_norm(x, dim=-1, keepdim=True)
    return 1 / th.sqrt(length * length / x.shape[-1] + _EPSILON)


class _RootMeanSquareNorm(th.autograd.Function):
    """``rms_norm`` without weights, in half the passes over memory that autograd would make."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor) -> Tensor:
        scale = _inverse_rms(x)
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: FunctionCtx, d_y: Tensor) -> Tensor:
        y, scale = ctx.saved_tensors  # type: ignore[attr-defined]
        return th.addcmul(d_y, y, (d_y * y).sum(-1, keepdim=True) / -y.shape[-1]) * scale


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
    add_product=lambda a, b, c: a + b * c,
    within_clip=lambda x: np.minimum(np.maximum(x, _LOW), _HIGH),
    with_one=_numpy_with_one,
    rms_norm=lambda x: x / np.sqrt(np.vecdot(x, x)[..., None] * np.float32(1 / x.shape[-1]) + _EPSILON),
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
    add_product=th.addcmul,
    within_clip=lambda x: x.clamp(-CLIP, CLIP),
    with_one=lambda x: th.cat((x, th.ones_like(x[..., :1])), -1),
    rms_norm=lambda x: _RootMeanSquareNorm.apply(x) if x.requires_grad else x * _inverse_rms(x),
)


def ops(x: Array) -> Ops[Array]:
    """The operations of the library that ``x`` belongs to."""
    return _NUMPY if isinstance(x, np.ndarray) else _TORCH


def to_numpy(x: np.ndarray | Tensor) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.numpy(force=True)


def device_of(module: object) -> th.device | None:
    """None if it holds no tensors, and so runs wherever its input is."""
    tensors = itertools.chain(module.parameters(), module.buffers()) if isinstance(module, th.nn.Module) else ()
    return next((x.device for x in tensors), None)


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

    def __reduce__(self) -> tuple[type[Constants], tuple[dict[str, np.ndarray]]]:
        return Constants, (self.numpy,)  # torch moves the memory of tensors that are sent to another process
