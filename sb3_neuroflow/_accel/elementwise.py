"""The functions f(a, b, c) that a tape applies entry by entry, and the loop that applies them.

Each is written once, as LLVM instructions that take floats or vectors alike.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sb3_neuroflow._accel import simd
from sb3_neuroflow._accel.jit import jit
from sb3_neuroflow._accel.simd import FLOAT, VECTOR, WIDTH, instruction, multiply_add, pointer_to, spread

Four = tuple[int, int, int, int]  # for the result, a, b and c

ADD_PRODUCT, PRODUCT, QUOTIENT, AT_LEAST, AT_MOST, IF_POSITIVE, IF_LESS, IF_EQUAL = range(8)
SQUARE_ROOT, TRUNCATE, TANH, SIGMOID, BETWEEN = range(8, 13)
EXP, LOG, ERF, POWER = range(13, 17)  # these come from the C library, one float at a time
SUM = N_CODES = 17  # not element-wise: result += a * b, summed along the last axis
FEWEST_LANES = 4  # shorter lines are quicker one float at a time

# The coefficients of the minimax rational approximation of tanh that Eigen uses, exact to float32 rounding.
_TANH_LIMIT = 7.90531110763549805
_TANH_ODD: tuple[float, ...] = (4.89352455891786e-03, 6.37261928875436e-04, 1.48572235717979e-05, 5.12229709037114e-08)
_TANH_ODD += (-8.60467152213735e-11, 2.00018790482477e-13, -2.76076847742355e-16)
_TANH_EVEN = (4.89352518554385e-03, 2.26843463243900e-03, 1.18534705686654e-04, 1.19825839466702e-06)


def _number(like: ir.Value, value: float) -> ir.Value:
    return FLOAT(value) if like.type == FLOAT else like.type([FLOAT(value)] * like.type.count)


def _call(ll: ir.IRBuilder, name: str, *arguments: ir.Value) -> ir.Value:
    kind = arguments[0].type
    if name.startswith("llvm."):
        name += ".f32" if kind == FLOAT else f".v{kind.count}f32"
    return ll.call(
        cgutils.get_or_insert_function(ll.module, ir.FunctionType(kind, [kind] * len(arguments)), name), arguments
    )


def _tanh(ll: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Unlike the C library's tanh, this one vectorises."""

    def polynomial(coefficients: tuple[float, ...]) -> ir.Value:
        result = _number(x, coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = multiply_add(ll, _number(x, coefficient), result, square)
        return result

    for comparison, limit in ((">", _number(x, _TANH_LIMIT)), ("<", _number(x, -_TANH_LIMIT))):
        x = ll.select(ll.fcmp_ordered(comparison, x, limit), limit, x)
    square = ll.fmul(x, x)
    return ll.fdiv(ll.fmul(x, polynomial(_TANH_ODD)), polynomial(_TANH_EVEN))


def _sigmoid(ll: ir.IRBuilder, x: ir.Value) -> ir.Value:
    half = _number(x, 0.5)
    return multiply_add(ll, half, half, _tanh(ll, ll.fmul(half, x)))


def _bound(ll: ir.IRBuilder, comparison: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """b where a lies beyond it, and otherwise a. As in torch, a NaN in either is the result."""
    return ll.select(ll.or_(ll.fcmp_ordered(comparison, a, b), ll.fcmp_unordered("uno", b, b)), b, a)


FUNCTIONS: dict[int, Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]] = {
    ADD_PRODUCT: multiply_add,
    PRODUCT: lambda ll, a, b, c: ll.fmul(ll.fmul(a, b), c),
    QUOTIENT: lambda ll, a, b, c: ll.fdiv(a, b),
    AT_LEAST: lambda ll, a, b, c: _bound(ll, "<", a, b),
    AT_MOST: lambda ll, a, b, c: _bound(ll, ">", a, b),
    IF_POSITIVE: lambda ll, a, b, c: ll.select(ll.fcmp_ordered(">", a, _number(a, 0)), b, c),
    IF_LESS: lambda ll, a, b, c: ll.select(ll.fcmp_ordered("<", a, b), c, _number(a, 0)),
    IF_EQUAL: lambda ll, a, b, c: ll.select(ll.fcmp_ordered("==", a, b), c, _number(a, 0)),
    SQUARE_ROOT: lambda ll, a, b, c: _call(ll, "llvm.sqrt", a),
    TRUNCATE: lambda ll, a, b, c: _call(ll, "llvm.trunc", a),
    TANH: lambda ll, a, b, c: _tanh(ll, a),
    SIGMOID: lambda ll, a, b, c: _sigmoid(ll, a),
    BETWEEN: lambda ll, a, b, c: multiply_add(ll, a, ll.fsub(b, a), c),
    EXP: lambda ll, a, b, c: _call(ll, "llvm.exp", a),
    LOG: lambda ll, a, b, c: _call(ll, "llvm.log", a),
    ERF: lambda ll, a, b, c: _call(ll, "erff", a),
    POWER: lambda ll, a, b, c: _call(ll, "llvm.pow", a, b),
}


@contextmanager
def _plain_loop(ll: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    with cgutils.for_range(ll, count) as loop:
        yield loop.index
        last = ll.block
    simd.leave_alone(ll, last.terminator)


def _loops(kind: ir.Type, ll: ir.IRBuilder, job: ir.Value, addresses: ir.Value, strides: ir.Value) -> ir.Value:
    """A switch over the codes with the loops in each case, so that no loop holds a branch."""
    code, lines, count = cgutils.unpack_tuple(ll, job)
    starts = cgutils.unpack_tuple(ll, addresses)
    line_steps, steps = (cgutils.unpack_tuple(ll, x) for x in cgutils.unpack_tuple(ll, strides))
    copies = [cgutils.alloca_once(ll, VECTOR) for _ in starts]

    def first_of_line(i: int, line: ir.Value) -> ir.Value:
        at = ll.add(starts[i], ll.mul(line, line_steps[i]))
        if kind != VECTOR or i == 0:
            return at
        # An operand that does not move is read from a vector of its copies.
        ll.store(spread(ll, ll.load(pointer_to(ll, at, FLOAT))), copies[i])
        address = ll.lshr(ll.ptrtoint(copies[i], code.type), code.type(2))
        return ll.select(ll.icmp_signed("==", steps[i], code.type(0)), address, at)

    jumps = [ll.mul(step, code.type(WIDTH if kind == VECTOR else 1)) for step in steps]
    whole, rest = count, code.type(0)
    if kind == VECTOR:
        whole, rest = ll.udiv(count, code.type(WIDTH)), ll.urem(count, code.type(WIDTH))
    mask, done = simd.first_lanes(ll, rest), ll.append_basic_block()

    def compute(case: int, firsts: list[ir.Value], entry: ir.Value, mask: ir.Value | None) -> None:
        out, *given = (ll.add(at, ll.mul(entry, by)) for at, by in zip(firsts, jumps, strict=True))
        if kind == VECTOR:
            simd.store_lanes(ll, out, FUNCTIONS[case](ll, *(simd.load_lanes(ll, x, mask) for x in given)), mask)
        else:
            result = FUNCTIONS[case](ll, *(ll.load(pointer_to(ll, x, kind)) for x in given))
            ll.store(result, pointer_to(ll, out, kind))

    switch = ll.switch(code, done)
    for case in range(EXP if kind == VECTOR else N_CODES):
        switch.add_case(case, block := ll.append_basic_block())
        ll.position_at_end(block)
        with _plain_loop(ll, lines) as line:
            firsts = [first_of_line(i, line) for i in range(len(starts))]
            with _plain_loop(ll, whole) as entry:
                compute(case, firsts, entry, None)
            if kind == VECTOR:
                with ll.if_then(ll.icmp_signed("!=", rest, code.type(0))):
                    compute(case, firsts, whole, mask)
        ll.branch(done)
    ll.position_at_end(done)
    return count


_FOUR = types.UniTuple(types.int64, 4)
_SIGNATURE = types.int64(types.UniTuple(types.int64, 3), _FOUR, types.UniTuple(_FOUR, 2))
_by_vectors, _by_floats = (instruction(lambda *_: _SIGNATURE, partial(_loops, kind), 3) for kind in (VECTOR, FLOAT))


@jit
def apply(code: int, sizes: tuple[int, int], at: Four, line_strides: Four, strides: Four) -> None:
    """result = f(a, b, c) over (lines, length) entries, each column in the order of its lines."""
    lines, length = sizes
    if length >= FEWEST_LANES and code < EXP and strides[0] == 1 and max(strides[1], strides[2], strides[3]) <= 1:
        _by_vectors((code, lines, length), at, (line_strides, strides))
    else:
        _by_floats((code, lines, length), at, (line_strides, strides))


@jit
def moved(at: Four, strides: Four, steps: int) -> Four:
    return (
        at[0] + steps * strides[0],
        at[1] + steps * strides[1],
        at[2] + steps * strides[2],
        at[3] + steps * strides[3],
    )
