"""Machine code for a run of element-wise operations, as one loop that keeps their values in registers."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core.registry import cpu_target

from sb3_neuroflow._accel import simd
from sb3_neuroflow._accel.elementwise import FUNCTIONS, SUM
from sb3_neuroflow._accel.simd import FLOAT, WIDTH, pointer_to

_INTEGER = ir.IntType(64)
_SIGNATURE = ir.FunctionType(ir.VoidType(), [_INTEGER, _INTEGER])
_NAMES = map("loop{}".format, itertools.count())
Values = list[ir.Value]


class Number(NamedTuple):
    value: float


class Operation(NamedTuple):
    code: int  # an element-wise one; or SUM, which adds the product of its first two arguments along the last axis
    result: int
    arguments: tuple[int | Number, ...]  # slots and numbers


class Loop(NamedTuple):
    """The first slots lie in memory, and any others only in registers. A call gives the first axis's length."""

    sizes: tuple[int, ...]  # of the other axes
    strides: tuple[tuple[int, ...], ...]  # of each slot in memory, along every axis; the last is 0 or 1
    stored: tuple[int, ...]  # the slots whose values go back to memory
    operations: tuple[Operation, ...]


def _repeat(
    ll: ir.IRBuilder, count: ir.Value, carried: Values, body: Callable[[ir.Value, Values], Values]
) -> list[ir.Value]:
    """Emit ``carried = body(index, carried)`` for a count of at least 1."""
    entry, start = ll.block, ll.append_basic_block()
    ll.branch(start)
    ll.position_at_end(start)
    index, *given = (ll.phi(x.type) for x in (count, *carried))
    results, following, done = body(index, given), ll.add(index, _INTEGER(1)), ll.append_basic_block()
    for phi, first, later in zip((index, *given), (_INTEGER(0), *carried), (following, *results), strict=True):
        phi.add_incoming(first, entry)
        phi.add_incoming(later, ll.block)
    ll.cbranch(ll.icmp_signed("<", following, count), start, done)
    ll.position_at_end(done)
    return results


def _emit_lanes(ll: ir.IRBuilder, loop: Loop, at: Values, lanes: int, sums: Values) -> Values:
    """The operations on this many neighbouring entries. Returns the sums with their new terms."""
    kind, values, earlier, later = ir.VectorType(FLOAT, lanes), dict[int, ir.Value](), iter(sums), []

    def read(x: int | Number) -> ir.Value:
        if isinstance(x, Number):
            return kind([FLOAT(x.value)] * lanes)
        if x not in values:
            value = ll.load(ll.bitcast(at[x], kind.as_pointer()) if loop.strides[x][-1] else at[x], align=4)
            values[x] = value if loop.strides[x][-1] else simd.spread(ll, value, lanes)
        return values[x]

    for code, result, arguments in loop.operations:
        if code == SUM:
            later.append(simd.multiply_add(ll, next(earlier), *(simd.padded(ll, read(x)) for x in arguments[:2])))
        else:
            values[result] = FUNCTIONS[code](ll, *map(read, arguments))
    for slot in loop.stored:
        ll.store(values[slot], ll.bitcast(at[slot], kind.as_pointer()), align=4)
    return later


def _moved(ll: ir.IRBuilder, loop: Loop, at: Values, axis: int, steps: ir.Value) -> Values:
    jumps = {stride: ll.mul(steps, _INTEGER(stride)) for stride in {strides[axis] for strides in loop.strides} - {0}}
    return [ll.gep(x, [jumps[by[axis]]]) if by[axis] else x for x, by in zip(at, loop.strides, strict=True)]


def _emit_line(ll: ir.IRBuilder, loop: Loop, at: Values) -> None:
    whole, rest = divmod(loop.sizes[-1], WIDTH)
    totals = [at[result] for code, result, _ in loop.operations if code == SUM]
    sums = [simd.VECTOR(None)] * len(totals)

    def vector(index: ir.Value, sums: Values, lanes: int = WIDTH) -> Values:
        return _emit_lanes(ll, loop, _moved(ll, loop, at, -1, ll.mul(index, _INTEGER(WIDTH))), lanes, sums)

    if whole:
        sums = _repeat(ll, _INTEGER(whole), sums, vector)
    if rest:
        sums = vector(_INTEGER(whole), sums, rest)
    for total, lanes in zip(totals, sums, strict=True):
        ll.store(ll.fadd(ll.load(total), simd.add_lanes(ll, lanes)), total)


def _emit_axes(ll: ir.IRBuilder, loop: Loop, at: Values, counts: Sequence[ir.Value]) -> Values:
    if counts:
        axis = len(loop.sizes) - len(counts)
        return _repeat(ll, counts[0], [], lambda i, _: _emit_axes(ll, loop, _moved(ll, loop, at, axis, i), counts[1:]))
    _emit_line(ll, loop, at)
    return []


def _make_engine() -> binding.ExecutionEngine:
    """For the CPU that Numba compiles for. LLVM's optimiser is left out: it would take long, and find little."""
    _, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    target = binding.Target.from_default_triple().create_target_machine(cpu, features, opt=1, jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), target)


_ENGINE = _make_engine()


@functools.cache
def compiled(loop: Loop) -> int:
    """The address of the loop's code, for ``call``. It stays valid until the process ends."""
    module = ir.Module()
    function = ir.Function(module, _SIGNATURE, next(_NAMES))
    ll, (count, table) = ir.IRBuilder(function.append_basic_block()), function.args
    table = ll.inttoptr(table, _INTEGER.as_pointer())
    at = [pointer_to(ll, ll.load(ll.gep(table, [_INTEGER(slot)])), FLOAT) for slot in range(len(loop.strides))]
    _emit_axes(ll, loop, at, [count, *map(_INTEGER, loop.sizes[:-1])])
    ll.ret_void()
    _ENGINE.add_module(binding.parse_assembly(str(module)))
    _ENGINE.finalize_object()
    return _ENGINE.get_function_address(function.name)


def _emit_call(ll: ir.IRBuilder, address: ir.Value, count: ir.Value, table: ir.Value) -> ir.Value:
    ll.call(ll.inttoptr(address, _SIGNATURE.as_pointer()), [count, table])
    return count


# call(the code's address, the first axis's length, the byte address of an int64 array with each slot's address)
call = simd.instruction(lambda *_: types.int64(types.int64, types.int64, types.int64), _emit_call, 3)
