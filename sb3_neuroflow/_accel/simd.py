"""Sixteen floats at a time, and memory by address, for Numba. LLVM maps the lanes to the CPU's vectors.

An address here counts floats, not bytes.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing import Signature
from numba.extending import intrinsic, models, register_model

from sb3_neuroflow._accel.jit import jit

WIDTH = 16
# Numba compiles a function again for each literal that it is given, which this conversion prevents.
integer = cast(Callable[[float], int], np.int64)
FLOAT, _INT = ir.FloatType(), ir.IntType(32)
VECTOR = ir.VectorType(FLOAT, WIDTH)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: Lanes) -> None:
        super().__init__(manager, numba_type, VECTOR)


def instruction(signature: Callable[..., Signature], build: Callable[..., ir.Value], arity: int) -> Callable:
    """A function for compiled code that emits ``build(builder, *arguments)`` in place."""

    def typed(*argument_types: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
        return signature(*argument_types), lambda context, builder, _, arguments: build(builder, *arguments)

    by_arity: dict[int, Callable[..., object]] = {
        1: lambda _, a: typed(a),
        2: lambda _, a, b: typed(a, b),
        3: lambda _, a, b, c: typed(a, b, c),
    }
    return intrinsic(by_arity[arity])


def pointer_to(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.inttoptr(builder.shl(address, address.type(2)), kind.as_pointer())


def _store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    builder.store(value, pointer_to(builder, address, value.type), align=4)
    return value


def spread(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(VECTOR(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, WIDTH)(None))


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """a + b c, in one instruction where the CPU has it."""
    return builder.fadd(a, builder.fmul(b, c, flags=["contract"]), flags=["contract"])


def _total(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
    for distance in (8, 4, 2, 1):
        partners = ir.VectorType(_INT, WIDTH)([lane ^ distance for lane in range(WIDTH)])
        lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, partners))
    return builder.extract_element(lanes, _INT(0))


_address, _float, _lanes = types.int64, types.float32, Lanes()
load = instruction(lambda _: _lanes(_address), lambda ll, at: ll.load(pointer_to(ll, at, VECTOR), align=4), 1)
peek = instruction(lambda _: _float(_address), lambda ll, at: ll.load(pointer_to(ll, at, FLOAT)), 1)
store = instruction(lambda _, kind: kind(_address, kind), _store, 2)
splat = instruction(lambda _: _lanes(_float), spread, 1)
total = instruction(lambda _: _float(_lanes), _total, 1)
add_product = instruction(lambda *_: _lanes(_lanes, _lanes, _lanes), multiply_add, 3)


@jit
def address_of(array: np.ndarray) -> int:
    return integer(array.ctypes.data) >> 2
