"""Sixteen floats at a time, and memory by address, for Numba. LLVM maps the lanes to the CPU's vectors.

An address here counts floats, not bytes. Arithmetic takes three floats or three ``Lanes`` alike.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from sb3_neuroflow.native.jit import jit

WIDTH = 16
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, WIDTH)
_FUSED = ["contract"]
# The coefficients of the minimax rational approximation of tanh that Eigen uses, exact to float32 rounding.
_TANH_LIMIT = 7.90531110763549805
_TANH_ODD: tuple[float, ...] = (4.89352455891786e-03, 6.37261928875436e-04, 1.48572235717979e-05, 5.12229709037114e-08)
_TANH_ODD += (-8.60467152213735e-11, 2.00018790482477e-13, -2.76076847742355e-16)
_TANH_EVEN = (4.89352518554385e-03, 2.26843463243900e-03, 1.18534705686654e-04, 1.19825839466702e-06)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _instruction(signature: Callable[..., Any], build: Callable[..., Any], arity: int) -> Any:
    """A function for compiled code that emits ``build(builder, *arguments)`` in place."""

    def typed(*argument_types: Any) -> Any:
        return signature(*argument_types), lambda context, builder, _, arguments: build(builder, *arguments)

    by_arity = {1: lambda _, a: typed(a), 2: lambda _, a, b: typed(a, b), 3: lambda _, a, b, c: typed(a, b, c)}
    return intrinsic(by_arity[arity])


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.shl(address, address.type(2)), kind.as_pointer())


def _store(builder: Any, address: Any, value: Any) -> Any:
    builder.store(value, _pointer(builder, address, value.type), align=4)
    return value


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, WIDTH)(None))


def _total(builder: Any, lanes: Any) -> Any:
    for distance in (8, 4, 2, 1):
        partners = ir.VectorType(_INT, WIDTH)([lane ^ distance for lane in range(WIDTH)])
        lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, partners))
    return builder.extract_element(lanes, _INT(0))


def _square_root(builder: Any, x: Any) -> Any:
    name = f"llvm.sqrt.v{WIDTH}f32" if x.type == _VECTOR else "llvm.sqrt.f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(x.type, [x.type]), name), [x])


def _tanh(builder: Any, x: Any) -> Any:
    """Unlike the C library's tanh, this one vectorises."""

    def constant(value: float) -> Any:
        return x.type([_FLOAT(value)] * WIDTH) if x.type == _VECTOR else _FLOAT(value)

    def polynomial(coefficients: tuple[float, ...]) -> Any:
        result = constant(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = builder.fadd(builder.fmul(result, square, flags=_FUSED), constant(coefficient), flags=_FUSED)
        return result

    for comparison, limit in ((">", constant(_TANH_LIMIT)), ("<", constant(-_TANH_LIMIT))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    square = builder.fmul(x, x)
    return builder.fdiv(builder.fmul(x, polynomial(_TANH_ODD)), polynomial(_TANH_EVEN))


def _arithmetic(build: Callable[..., Any]) -> Any:
    return _instruction(lambda kind, *_: kind(kind, kind, kind), build, 3)


_address, _float, _lanes = types.int64, types.float32, Lanes()
load = _instruction(lambda _: _lanes(_address), lambda ll, at: ll.load(_pointer(ll, at, _VECTOR), align=4), 1)
peek = _instruction(lambda _: _float(_address), lambda ll, at: ll.load(_pointer(ll, at, _FLOAT)), 1)
store = _instruction(lambda _, kind: kind(_address, kind), _store, 2)
pointer = _instruction(lambda _: types.CPointer(_float)(_address), lambda ll, at: _pointer(ll, at, _FLOAT), 1)
splat = _instruction(lambda _: _lanes(_float), _splat, 1)
total = _instruction(lambda _: _float(_lanes), _total, 1)

add_product = _arithmetic(lambda ll, a, b, c: ll.fadd(a, ll.fmul(b, c, flags=_FUSED), flags=_FUSED))
product = _arithmetic(lambda ll, a, b, c: ll.fmul(ll.fmul(a, b), c))
quotient = _arithmetic(lambda ll, a, b, c: ll.fdiv(a, b))
square_root = _arithmetic(lambda ll, a, b, c: _square_root(ll, a))
tanh = _arithmetic(lambda ll, a, b, c: _tanh(ll, a))
at_least = _arithmetic(lambda ll, a, b, c: ll.select(ll.fcmp_ordered("<", a, b), b, a))
at_most = _arithmetic(lambda ll, a, b, c: ll.select(ll.fcmp_ordered(">", a, b), b, a))
if_positive = _arithmetic(lambda ll, a, b, c: ll.select(ll.fcmp_ordered(">", a, a.type(None)), b, c))
if_less = _arithmetic(lambda ll, a, b, c: ll.select(ll.fcmp_ordered("<", a, b), c, a.type(None)))
if_equal = _arithmetic(lambda ll, a, b, c: ll.select(ll.fcmp_ordered("==", a, b), c, a.type(None)))


@jit
def address_of(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data) >> 2  # type: ignore[return-value]


@jit
def array_at(address: int, shape: tuple[int, ...]) -> np.ndarray:
    return numba.carray(pointer(address), shape)
