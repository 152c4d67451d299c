"""Runs a tape. An instruction is a row of integers: its code, three sizes, then four operands.

An operand is an address and three strides, all counted in floats. The two scans differ: their rows hold five sizes,
then bare addresses. A ``LOOP``'s row holds the arguments of ``loops.call``.
"""

from numpy import float32, ndarray

from sb3_neuroflow._accel import elementwise, loops, recurrence, simd
from sb3_neuroflow._accel.elementwise import SUM
from sb3_neuroflow._accel.jit import jit, kernel
from sb3_neuroflow._accel.matmul import matmul
from sb3_neuroflow._accel.simd import WIDTH, load, peek, splat, store

LOOP, MATMUL, SCAN, SCAN_BACKWARD = range(SUM + 1, SUM + 5)
ROW_LENGTH = 4 + 4 * 4


@jit
def _across_operands(row: ndarray, field: int) -> tuple[int, int, int, int]:
    return row[4 + field], row[8 + field], row[12 + field], row[16 + field]


@jit
def _sum(lines: int, length: int, at: elementwise.Four, line_strides: elementwise.Four, factor_stride: int) -> None:
    """out += a * b, summed along the last axis, where a lies densely."""
    rest = length % WIDTH
    whole = length - rest
    for line in range(lines):
        to, x, y, _ = elementwise.moved(at, line_strides, line)
        lanes = splat(float32(0))
        for k in range(0, whole, WIDTH):
            lanes = simd.add_product(lanes, load(x + k), load(y + k) if factor_stride else splat(peek(y)))
        if rest:
            last = simd.load_first(y + whole, rest) if factor_stride else splat(peek(y))
            lanes = simd.add_product(lanes, simd.load_first(x + whole, rest), last)
        store(to, peek(to) + simd.total(lanes))


@jit
def _pass(row: ndarray, plane: int) -> None:
    line_strides, strides = _across_operands(row, 2), _across_operands(row, 3)
    at = elementwise.moved(_across_operands(row, 0), _across_operands(row, 1), plane)
    if row[0] == SUM:
        _sum(row[2], row[3], at, line_strides, strides[2])
    else:
        elementwise.apply(row[0], (row[2], row[3]), at, line_strides, strides)


@jit
def _matrix(row: ndarray, index: int) -> tuple[int, int, int]:
    return row[4 + 4 * index], row[6 + 4 * index], row[7 + 4 * index]


@kernel
def run(tape: ndarray, scratch: int) -> None:
    for row in tape:
        code = row[0]
        if code <= SUM:
            for plane in range(row[1]):
                _pass(row, plane)
        elif code == LOOP:
            loops.call(row[1], row[2], row[3])
        elif code == MATMUL:
            matmul(
                _matrix(row, 0), _matrix(row, 1), _matrix(row, 2), _matrix(row, 3), (row[1], row[2], row[3]), scratch
            )
        elif code == SCAN:
            recurrence.forward((row[1], row[2], row[3], row[4]), row[5], row[6:], scratch)
        else:
            recurrence.backward((row[1], row[2], row[3], row[4]), row[6:], scratch)
