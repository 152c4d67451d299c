"""Sixteen floats at a time, and memory by address, for Numba. LLVM maps the lanes to the CPU's vectors.

An address here counts floats, not bytes.
"""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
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


def spread(builder: ir.IRBuilder, value: ir.Value, lanes: int = WIDTH) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, lanes)(None))


def padded(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
    """A narrower vector, filled up with zeros."""
    return builder.shuffle_vector(
        lanes, lanes.type(None), lane_numbers([min(i, lanes.type.count) for i in range(WIDTH)])
    )


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """a + b c, in one instruction where the CPU has it."""
    return builder.fadd(a, builder.fmul(b, c, flags=["contract"]), flags=["contract"])


def lane_numbers(numbers: Sequence[int]) -> ir.Value:
    return ir.VectorType(_INT, WIDTH)(list(numbers))


def first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """The mask of the first ``count`` lanes."""
    return builder.icmp_signed("<", lane_numbers(range(WIDTH)), spread(builder, builder.trunc(count, _INT)))


def _masked(builder: ir.IRBuilder, verb: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [x.type for x in arguments])
    return builder.call(get_or_insert_function(builder.module, kind, f"llvm.masked.{verb}.v{WIDTH}f32.p0"), arguments)


def load_lanes(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value | None) -> ir.Value:
    """Lanes outside the mask are 0, and their memory is not touched."""
    pointer = pointer_to(builder, address, VECTOR)
    if mask is None:
        return builder.load(pointer, align=4)
    return _masked(builder, "load", VECTOR, pointer, _INT(4), mask, VECTOR(None))


def store_lanes(builder: ir.IRBuilder, address: ir.Value, values: ir.Value, mask: ir.Value | None) -> None:
    pointer = pointer_to(builder, address, VECTOR)
    if mask is None:
        builder.store(values, pointer, align=4)
    else:
        _masked(builder, "store", ir.VoidType(), values, pointer, _INT(4), mask)


def leave_alone(builder: ir.IRBuilder, latch: ir.Instruction) -> None:
    """Keep LLVM from rewriting the loop that this branch closes. Version 22 has lost iterations when it unrolled."""
    module = builder.module
    options = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", _INT(1)]]
    node = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, *map(module.add_metadata, options))  # a loop's options begin with a link to themselves
    latch.set_metadata("llvm.loop", node)


def add_lanes(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
    for distance in (8, 4, 2, 1):
        partners = lane_numbers([lane ^ distance for lane in range(WIDTH)])
        lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, partners))
    return builder.extract_element(lanes, _INT(0))


_address, _float, _lanes = types.int64, types.float32, Lanes()
load = instruction(lambda _: _lanes(_address), lambda ll, at: ll.load(pointer_to(ll, at, VECTOR), align=4), 1)
load_first = instruction(
    lambda *_: _lanes(_address, _address), lambda ll, at, count: load_lanes(ll, at, first_lanes(ll, count)), 2
)
peek = instruction(lambda _: _float(_address), lambda ll, at: ll.load(pointer_to(ll, at, FLOAT)), 1)
store = instruction(lambda _, kind: kind(_address, kind), _store, 2)
splat = instruction(lambda _: _lanes(_float), spread, 1)
total = instruction(lambda _: _float(_lanes), add_lanes, 1)
add_product = instruction(lambda *_: _lanes(_lanes, _lanes, _lanes), multiply_add, 3)


@jit
def address_of(array: np.ndarray) -> int:
    return integer(array.ctypes.data) >> 2
