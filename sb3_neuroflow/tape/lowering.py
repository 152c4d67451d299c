"""Each torch operation that an update uses, as tape instructions.

A rule takes the program, the operation's result and then its arguments. An in-place operation
uses the rule of its plain form, so a rule must read its first argument before it writes the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch as th
from torch import Tensor

from sb3_neuroflow.tape import machine as m
from sb3_neuroflow.tape.program import Program


class NotRecordableError(Exception):
    """The function does something that a tape cannot."""


def _cat(p: Program, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    for to, part in zip(out.split([part.shape[dim] for part in parts], dim), parts, strict=True):
        p.copy(to, part)


def _pad(p: Program, out: Tensor, x: Tensor, padding: Sequence[int], value: float = 0) -> None:
    inside = p.copy(out, value)
    for i, before in enumerate(padding[::2]):
        inside = inside.narrow(-1 - i, before, x.shape[-1 - i])
    p.copy(inside, x)


def _slice_backward(p: Program, out: Tensor, gradient: Tensor, sizes: Any, *where: int) -> None:
    p.copy(th.ops.aten.slice(p.copy(out, 0), *where), gradient)


def _clamp(p: Program, out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> None:
    x = x if min is None else p.map(m.AT_LEAST, out, x, min)
    if max is not None:
        p.map(m.AT_MOST, out, x, max)


def _add_product(p: Program, out: Tensor, x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> None:
    if value != 1:
        a, b = p.map(m.PRODUCT, p.new(out.shape), a, b), value  # type: ignore[assignment]
    p.map(m.ADD_PRODUCT, out, x, a, b)


def _sigmoid(p: Program, out: Tensor, x: Tensor) -> None:
    p.map(m.ADD_PRODUCT, out, 0.5, p.map(m.TANH, out, p.map(m.PRODUCT, out, x, 0.5)), 0.5)


def _softplus(p: Program, out: Tensor, x: Tensor) -> None:
    low = p.map(m.AT_MOST, p.new(x.shape), x, 20)  # above that it equals x, and exp would overflow
    p.map(m.AT_LEAST, out, x, p.map(m.LOG, low, p.map(m.ADD_PRODUCT, low, p.map(m.EXP, low, low))))


def _log_softmax(p: Program, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    row = p.new([1 if d == dim % x.ndim else n for d, n in enumerate(x.shape)])
    p.map(m.ADD_PRODUCT, out, x, p.extreme(m.AT_LEAST, row, x, [dim]), -1)
    p.sum(row, p.map(m.EXP, p.new(x.shape), out), [dim])
    p.map(m.ADD_PRODUCT, out, out, p.map(m.LOG, row, row), -1)


def _log_softmax_backward(p: Program, out: Tensor, gradient: Tensor, log_p: Tensor, dim: int, dtype: Any) -> None:
    row = p.new([1 if d == dim % out.ndim else n for d, n in enumerate(out.shape)])
    p.map(m.ADD_PRODUCT, out, gradient, p.map(m.EXP, out, log_p), p.sum(row, gradient, [dim], -1))


def _norm(p: Program, out: Tensor, x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False) -> None:
    if order != 2:
        raise NotRecordableError(f"a {order}-norm")
    p.map(m.SQUARE_ROOT, out, p.sum(out, x, dim, x))


def _columns(indices: Sequence[Tensor | None], ndim: int) -> list[tuple[tuple[Any, ...], int]]:
    """For ``x[..., index]`` with a constant index: each position in the result, and the column that it holds."""
    index = indices[-1]
    if index is None or len(indices) != ndim or any(other is not None for other in indices[:-1]):
        raise NotRecordableError("indexing on any axis but the last")
    positions = th.ones_like(index).nonzero().tolist()
    return [((..., *position), column) for position, column in zip(positions, index.flatten().tolist(), strict=True)]


def _index(p: Program, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> None:
    for position, column in _columns(indices, x.ndim):
        p.copy(out[position], x[..., column])


def _index_backward(
    p: Program, out: Tensor, x: Tensor, indices: Any, values: Tensor, accumulate: bool, *_: Any
) -> None:
    p.copy(out, x)
    for position, column in _columns(indices, x.ndim):
        p.map(m.ADD_PRODUCT, out[..., column], values[position], out[..., column], accumulate)


def _power(p: Program, out: Tensor, x: Tensor, exponent: Any) -> None:
    if isinstance(exponent, Tensor) or exponent not in (1, 2, 3):
        p.map(m.POWER, out, x, exponent)
    else:
        p.map(m.PRODUCT, out, *[x] * int(exponent))


def _fill(value: float) -> Callable[..., Any]:
    return lambda p, out, *_, **__: p.copy(out, value)


RULES: dict[str, Callable[..., Any]] = {
    "add": lambda p, out, a, b, alpha=1: p.map(m.ADD_PRODUCT, out, a, b, alpha),
    "sub": lambda p, out, a, b, alpha=1: p.map(m.ADD_PRODUCT, out, a, b, -alpha),
    "rsub": lambda p, out, a, b, alpha=1: p.map(m.ADD_PRODUCT, out, b, a, -alpha),
    "mul": lambda p, out, a, b: p.map(m.PRODUCT, out, a, b),
    "neg": lambda p, out, x: p.map(m.PRODUCT, out, x, -1),
    "div": lambda p, out, a, b: p.map(m.QUOTIENT, out, a, b) if th.is_tensor(b) else p.map(m.PRODUCT, out, a, 1 / b),
    "reciprocal": lambda p, out, x: p.map(m.QUOTIENT, out, 1, x),
    "addcmul": _add_product,
    "addcdiv": lambda p, out, x, a, b, value=1: p.map(
        m.ADD_PRODUCT, out, x, p.map(m.QUOTIENT, p.new(out.shape), a, b), value
    ),
    "lerp": lambda p, out, a, b, share: p.map(
        m.ADD_PRODUCT, out, a, p.map(m.ADD_PRODUCT, p.new(out.shape), b, a, -1), share
    ),
    "pow": _power,
    "sqrt": lambda p, out, x: p.map(m.SQUARE_ROOT, out, x),
    "rsqrt": lambda p, out, x: p.map(m.QUOTIENT, out, 1, p.map(m.SQUARE_ROOT, out, x)),
    "exp": lambda p, out, x: p.map(m.EXP, out, x),
    "log": lambda p, out, x: p.map(m.LOG, out, x),
    "tanh": lambda p, out, x: p.map(m.TANH, out, x),
    "tanh_backward": lambda p, out, g, y: p.map(m.ADD_PRODUCT, out, g, p.map(m.PRODUCT, out, g, y, y), -1),
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "sigmoid_backward": lambda p, out, g, y: p.map(m.PRODUCT, out, g, y, p.map(m.ADD_PRODUCT, out, 1, y, -1)),
    "relu": lambda p, out, x: p.map(m.AT_LEAST, out, x, 0),
    "threshold_backward": lambda p, out, g, y, zero: p.map(m.IF_POSITIVE, out, y, g, zero),
    "abs": lambda p, out, x: p.map(m.AT_LEAST, out, x, p.map(m.PRODUCT, p.new(out.shape), x, -1)),
    "clamp": _clamp,
    "where": lambda p, out, flag, a, b: p.map(m.IF_POSITIVE, out, flag, a, b),
    "eq": lambda p, out, a, b: p.map(m.IF_EQUAL, out, a, b),
    "gt": lambda p, out, a, b: p.map(m.IF_LESS, out, b, a),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "sum": lambda p, out, x, dim=None, keepdim=False: p.sum(out, x, dim),
    "mean": lambda p, out, x, dim=None, keepdim=False: p.sum(out, x, dim, out.numel() / x.numel()),
    "linalg_vector_norm": _norm,
    "amax": lambda p, out, x, dim=None, keepdim=False: p.extreme(m.AT_LEAST, out, x, dim),
    "amin": lambda p, out, x, dim=None, keepdim=False: p.extreme(m.AT_MOST, out, x, dim),
    "any": lambda p, out, flags, dim, keepdim=False: p.extreme(m.AT_LEAST, out, flags, [dim]),
    "mm": lambda p, out, a, b: p.matmul(out, None, a, b),
    "bmm": lambda p, out, a, b: p.matmul(out, None, a, b),
    "addmm": Program.matmul,
    "baddbmm": Program.matmul,
    "clone": lambda p, out, x, **_: p.copy(out, x),
    "_to_copy": lambda p, out, x, **_: p.copy(out, x),
    "cat": _cat,
    "stack": lambda p, out, parts, dim=0: _cat(p, out, [part.unsqueeze(dim) for part in parts], dim),
    "constant_pad_nd": _pad,
    "slice_backward": _slice_backward,
    "index": _index,
    "index_put": _index_backward,
    "_index_put_impl": _index_backward,
    "zeros": _fill(0),
    "new_zeros": _fill(0),
    "zeros_like": _fill(0),
    "ones": _fill(1),
    "ones_like": _fill(1),
    "scalar_tensor": lambda p, out, value, **_: p.copy(out, value),
    "new_empty": lambda *_, **__: None,
    "scan": lambda p, results, carries, *given: p.call(m.SCAN, carries, (*given, *results)),
    "scan_backward": lambda p, results, carries, *given: p.call(m.SCAN_BACKWARD, carries, (*given, *results)),
}
