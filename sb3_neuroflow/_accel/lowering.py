"""Each torch operation that the tape knows, as its instructions.

A rule takes the program, the operation's result and then its arguments. An in-place operation
uses the rule of its plain form, so a rule must read its first argument before it writes the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch as th
from torch import Tensor

from sb3_neuroflow._accel import elementwise as f
from sb3_neuroflow._accel import machine
from sb3_neuroflow._accel.program import Axes, NotRecordableError, Program, Value

Indices = Sequence[Tensor | None]

_MOST_GATHERED = 64  # a gather compares each index with every position, so it suits few indices only


def _cat(p: Program, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    for to, part in zip(out.split([part.shape[dim] for part in parts], dim), parts, strict=True):
        p.copy(to, part)


def _pad(p: Program, out: Tensor, x: Tensor, padding: Sequence[int], value: float = 0) -> None:
    if min(padding) < 0:
        raise NotRecordableError("negative padding")
    inside = p.copy(out, value)
    for i, before in enumerate(padding[::2]):
        inside = inside.narrow(-1 - i, before, x.shape[-1 - i])
    p.copy(inside, x)


def _convert(p: Program, out: Tensor, x: Value, **_: object) -> None:
    """Every type lies on the tape as float32, so a conversion has to change the values."""
    from_float = x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float)
    if out.dtype == th.bool:
        _differs(p, out, x, 0)
    elif out.dtype in (th.int32, th.int64):
        p.map(f.TRUNCATE if from_float else f.PRODUCT, out, x)
    elif out.is_floating_point():
        p.copy(out, x)
    else:
        raise NotRecordableError(f"a conversion to {out.dtype}")


def _differs(p: Program, out: Tensor, a: Value, b: Value) -> Tensor:
    return p.map(f.IF_EQUAL, out, p.map(f.IF_EQUAL, out, a, b), 0)


def _is_at_most(p: Program, out: Tensor, a: Value, b: Value) -> None:
    p.map(f.ADD_PRODUCT, out, p.map(f.IF_LESS, p.new(out.shape), a, b), p.map(f.IF_EQUAL, out, a, b))


def _sign(p: Program, out: Tensor, x: Tensor) -> None:
    p.map(f.ADD_PRODUCT, out, p.map(f.IF_LESS, p.new(out.shape), x, 0, -1), p.map(f.IF_LESS, out, 0, x))


def _on_flags(rule: Callable[..., object]) -> Callable[..., object]:
    """For logic, which the tape does as arithmetic on 0 and 1."""

    def checked(p: Program, out: Tensor, *arguments: object, **options: object) -> object:
        if any(isinstance(x, Tensor) and x.dtype != th.bool for x in arguments):
            raise NotRecordableError("logic on numbers")
        return rule(p, out, *arguments, **options)

    return checked


def _clamp(p: Program, out: Tensor, x: Tensor, min: Value | None = None, max: Value | None = None) -> None:
    x = x if min is None else p.map(f.AT_LEAST, out, x, min)
    if max is not None:
        p.map(f.AT_MOST, out, x, max)


def _add_product(p: Program, out: Tensor, x: Tensor, a: Tensor, b: Value, value: float = 1) -> None:
    if value != 1:
        a, b = p.map(f.PRODUCT, p.new(out.shape), a, b), value
    p.map(f.ADD_PRODUCT, out, x, a, b)


def _divide(p: Program, out: Tensor, a: Tensor, b: Value) -> None:
    if isinstance(b, Tensor) or b == 0:
        p.map(f.QUOTIENT, out, a, b)
    else:
        p.map(f.PRODUCT, out, a, 1 / b)


def _power(p: Program, out: Tensor, x: Value, exponent: Value) -> None:
    if isinstance(exponent, Tensor) or exponent not in (1, 2, 3):
        p.map(f.POWER, out, x, exponent)
    else:
        p.map(f.PRODUCT, out, *[x] * int(exponent))


def _softplus(p: Program, out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> None:
    curve, beyond = p.map(f.PRODUCT, p.new(x.shape), x, beta), p.new(x.shape)
    p.map(f.IF_LESS, beyond, threshold, curve)
    p.map(f.LOG, curve, p.map(f.ADD_PRODUCT, curve, p.map(f.EXP, curve, curve)))
    p.map(f.IF_POSITIVE, out, beyond, x, p.map(f.PRODUCT, curve, curve, 1 / beta))


def _reduced(p: Program, x: Tensor, dims: Axes) -> Tensor:
    """Room for a reduction of x, with its axes kept."""
    axes = {d % x.ndim for d in dims} if dims else range(x.ndim)
    return p.new([1 if d in axes else n for d, n in enumerate(x.shape)])


def _log_softmax(p: Program, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    row = _reduced(p, x, [dim])
    p.map(f.ADD_PRODUCT, out, x, p.extreme(f.AT_LEAST, row, x, [dim]), -1)
    p.sum(row, p.map(f.EXP, p.new(x.shape), out), [dim])
    p.map(f.ADD_PRODUCT, out, out, p.map(f.LOG, row, row), -1)


def _log_softmax_backward(p: Program, out: Tensor, gradient: Tensor, log_p: Tensor, dim: int, dtype: th.dtype) -> None:
    p.map(f.ADD_PRODUCT, out, gradient, p.map(f.EXP, out, log_p), p.sum(_reduced(p, out, [dim]), gradient, [dim], -1))


def _norm(p: Program, out: Tensor, x: Tensor, order: float = 2, dim: Axes = None, keepdim: bool = False) -> None:
    if order != 2:
        raise NotRecordableError(f"a {order}-norm")
    p.map(f.SQUARE_ROOT, out, p.sum(out, x, dim, x))


def _variance_and_mean(
    p: Program,
    results: tuple[Tensor, Tensor],
    x: Tensor,
    dim: Axes = None,
    correction: float = 1,
    keepdim: bool = False,
) -> None:
    variance, mean = results
    count = x.numel() // mean.numel()
    centred = p.map(f.ADD_PRODUCT, p.new(x.shape), x, p.spread(p.sum(mean, x, dim, 1 / count), x, dim), -1)
    p.map(f.QUOTIENT, variance, p.sum(variance, centred, dim, centred), max(count - correction, 0))


def _columns(p: Program, indices: Indices, ndim: int) -> list[tuple[Any, int]]:
    """For ``x[..., index]`` with a constant index: each position in the index, and the column that it names."""
    index = indices[-1]
    if any(other is not None and p.owns(other) for other in indices):
        raise NotRecordableError("indexing by values that are computed")
    if index is None or index.dtype == th.bool or len(indices) != ndim or any(x is not None for x in indices[:-1]):
        raise NotRecordableError("indexing other than by integers on the last axis")
    positions = [(..., *position) for position in th.ones_like(index).nonzero().tolist()]
    return list(zip(positions, index.flatten().tolist(), strict=True))


def _index(p: Program, out: Tensor, x: Tensor, indices: Indices) -> None:
    for position, column in _columns(p, indices, x.ndim):
        p.copy(out[position], x[..., column])


def _index_put(
    p: Program, out: Tensor, x: Tensor, indices: Indices, values: Tensor, add: bool = False, *_: bool
) -> None:
    p.copy(out, x)
    for position, column in _columns(p, indices, x.ndim):
        value = values.expand(*x.shape[:-1], *indices[-1].shape)[position]  # type: ignore[union-attr]
        p.map(f.ADD_PRODUCT, out[..., column], value, out[..., column] if add else 0)


def _chosen(p: Program, table: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """(..., indices, positions) with ``dim`` moved last: ``values`` where the index names the position, and else 0."""
    table, index = table.movedim(dim, -1), index.movedim(dim, -1)
    if table.shape[:-1] != index.shape[:-1] or index.shape[-1] > _MOST_GATHERED:
        raise NotRecordableError("a gather or scatter of this shape")
    positions = th.arange(table.shape[-1], dtype=th.float32)
    return p.map(f.IF_EQUAL, p.new((*index.shape, len(positions))), index[..., None], positions, values)


def _gather(p: Program, out: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> None:
    p.sum(out.movedim(dim, -1), _chosen(p, x, dim, index, x.movedim(dim, -1)[..., None, :]), [-1])


def _scatter_add(p: Program, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    source = source[tuple(slice(n) for n in index.shape)]
    chosen = _chosen(p, x, dim, index, source.movedim(dim, -1)[..., None])
    p.map(f.ADD_PRODUCT, out, x, p.sum(p.new(x.movedim(dim, -1).shape), chosen, [-2]).movedim(-1, dim))


def _scan(p: Program, results: Sequence[Tensor], formula: int, drive: Tensor, *given: Tensor) -> None:
    sizes = *results[0].shape, drive.shape[2] // results[0].shape[2], formula
    p.scan(machine.SCAN, sizes, (drive, *given[:-1], *results))  # the last argument only sizes the results


def _scan_backward(p: Program, results: Sequence[Tensor], d_after: Tensor, *given: Tensor) -> None:
    p.scan(
        machine.SCAN_BACKWARD, (*d_after.shape, results[0].shape[2] // d_after.shape[2], 0), (d_after, *given, *results)
    )


def _fill(value: float) -> Callable[..., object]:
    return lambda p, out, *_, **__: p.copy(out, value)


# Their results must be float32, since integer arithmetic would round and wrap otherwise than on floats.
ARITHMETIC: dict[str, Callable[..., object]] = {
    "add": lambda p, out, a, b, alpha=1: p.map(f.ADD_PRODUCT, out, a, b, alpha),
    "sub": lambda p, out, a, b, alpha=1: p.map(f.ADD_PRODUCT, out, a, b, -alpha),
    "rsub": lambda p, out, a, b, alpha=1: p.map(f.ADD_PRODUCT, out, b, a, -alpha),
    "mul": lambda p, out, a, b: p.map(f.PRODUCT, out, a, b),
    "neg": lambda p, out, x: p.map(f.PRODUCT, out, x, -1),
    "div": _divide,
    "reciprocal": lambda p, out, x: p.map(f.QUOTIENT, out, 1, x),
    "addcmul": _add_product,
    "addcdiv": lambda p, out, x, a, b, value=1: p.map(
        f.ADD_PRODUCT, out, x, p.map(f.QUOTIENT, p.new(out.shape), a, b), value
    ),
    "lerp": lambda p, out, a, b, share: p.map(f.BETWEEN, out, a, b, share),
    "pow": _power,
    "sqrt": lambda p, out, x: p.map(f.SQUARE_ROOT, out, x),
    "rsqrt": lambda p, out, x: p.map(f.QUOTIENT, out, 1, p.map(f.SQUARE_ROOT, out, x)),
    "exp": lambda p, out, x: p.map(f.EXP, out, x),
    "expm1": lambda p, out, x: p.map(f.ADD_PRODUCT, out, p.map(f.EXP, out, x), -1),
    "log": lambda p, out, x: p.map(f.LOG, out, x),
    "log1p": lambda p, out, x: p.map(f.LOG, out, p.map(f.ADD_PRODUCT, out, x)),
    "erf": lambda p, out, x: p.map(f.ERF, out, x),
    "tanh": lambda p, out, x: p.map(f.TANH, out, x),
    "tanh_backward": lambda p, out, g, y: p.map(f.ADD_PRODUCT, out, g, p.map(f.PRODUCT, out, g, y, y), -1),
    "sigmoid": lambda p, out, x: p.map(f.SIGMOID, out, x),
    "sigmoid_backward": lambda p, out, g, y: p.map(f.PRODUCT, out, g, y, p.map(f.ADD_PRODUCT, out, 1, y, -1)),
    "softplus": _softplus,
    "relu": lambda p, out, x: p.map(f.AT_LEAST, out, x, 0),
    "threshold_backward": lambda p, out, g, y, limit: p.map(f.IF_LESS, out, limit, y, g),
    "abs": lambda p, out, x: p.map(f.AT_LEAST, out, x, p.map(f.PRODUCT, p.new(out.shape), x, -1)),
    "sgn": _sign,
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "mean": lambda p, out, x, dim=None, keepdim=False: p.sum(out, x, dim, out.numel() / x.numel()),
    "var_mean": _variance_and_mean,
    "linalg_vector_norm": _norm,
    "mm": lambda p, out, a, b: p.matmul(out, None, a, b),
    "bmm": lambda p, out, a, b: p.matmul(out, None, a, b),
    "addmm": Program.matmul,
    "baddbmm": Program.matmul,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "scatter_add": _scatter_add,
    "scan": _scan,
    "scan_backward": _scan_backward,
}
# These only move, compare or count values, so they serve flags and integers too.
ANY_TYPE: dict[str, Callable[..., object]] = {
    "sum": lambda p, out, x, dim=None, keepdim=False: p.sum(out, x, dim),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "maximum": lambda p, out, a, b: p.map(f.AT_LEAST, out, a, b),
    "minimum": lambda p, out, a, b: p.map(f.AT_MOST, out, a, b),
    "amax": lambda p, out, x, dim=None, keepdim=False: p.extreme(f.AT_LEAST, out, x, dim),
    "amin": lambda p, out, x, dim=None, keepdim=False: p.extreme(f.AT_MOST, out, x, dim),
    "where": lambda p, out, flag, a, b: p.map(f.IF_POSITIVE, out, flag, a, b),
    "masked_fill": lambda p, out, x, flag, value: p.map(f.IF_POSITIVE, out, flag, value, x),
    "eq": lambda p, out, a, b: p.map(f.IF_EQUAL, out, a, b),
    "ne": _differs,
    "lt": lambda p, out, a, b: p.map(f.IF_LESS, out, a, b),
    "gt": lambda p, out, a, b: p.map(f.IF_LESS, out, b, a),
    "le": _is_at_most,
    "ge": lambda p, out, a, b: _is_at_most(p, out, b, a),
    **dict.fromkeys(("logical_and", "bitwise_and"), _on_flags(lambda p, out, a, b: p.map(f.PRODUCT, out, a, b))),
    **dict.fromkeys(("logical_or", "bitwise_or"), _on_flags(lambda p, out, a, b: p.map(f.AT_LEAST, out, a, b))),
    **dict.fromkeys(("logical_not", "bitwise_not"), _on_flags(lambda p, out, x: p.map(f.IF_EQUAL, out, x, 0))),
    "any": _on_flags(
        lambda p, out, x, dim=None, keepdim=False: p.extreme(f.AT_LEAST, out, x, None if dim is None else [dim])
    ),
    "clone": lambda p, out, x, **_: p.copy(out, x),
    "_to_copy": _convert,
    "copy": lambda p, out, _, source, non_blocking=False: _convert(p, out, source),
    "cat": _cat,
    "stack": lambda p, out, parts, dim=0: _cat(p, out, [part.unsqueeze(dim) for part in parts], dim),
    "constant_pad_nd": _pad,
    "slice_backward": lambda p, out, g, _, *where: p.copy(th.ops.aten.slice(p.copy(out, 0), *where), g),
    "select_backward": lambda p, out, g, _, dim, index: p.copy(p.copy(out, 0).select(dim, index), g),
    "index": _index,
    "gather": _gather,
    **dict.fromkeys(("zeros", "new_zeros", "zeros_like", "zero"), _fill(0)),
    **dict.fromkeys(("ones", "ones_like"), _fill(1)),
    **dict.fromkeys(("full", "fill"), lambda p, out, _, value, **__: _convert(p, out, value)),
    "new_full": lambda p, out, _, size, value, **__: _convert(p, out, value),
    "scalar_tensor": _convert,
    **dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), lambda *_, **__: None),
}
RULES = ARITHMETIC | ANY_TYPE
# Torch can express these in the operations above.
DECOMPOSED = {
    *("native_layer_norm", "native_layer_norm_backward", "_softmax", "_softmax_backward_data", "softplus_backward"),
    *(name + half for name in ("silu", "gelu", "elu", "leaky_relu", "hardtanh", "mish") for half in ("", "_backward")),
}
