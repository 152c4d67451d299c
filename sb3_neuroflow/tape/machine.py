"""Runs a tape. An instruction is a row of integers: its code, three sizes, then its operands.

An operand is an address and three strides, all counted in floats.
"""

import math

from numpy import float32, ndarray

from sb3_neuroflow.liquid import kernel
from sb3_neuroflow.native import simd
from sb3_neuroflow.native.jit import jit
from sb3_neuroflow.native.matmul import matmul
from sb3_neuroflow.native.simd import WIDTH, array_at, load, peek, splat, store

# out = f(a, b, c), entry by entry. `native/simd.py` defines those before EXP, for whole vectors too.
ADD_PRODUCT, PRODUCT, IF_POSITIVE, AT_LEAST, AT_MOST, QUOTIENT, SQUARE_ROOT, TANH, IF_LESS, IF_EQUAL = range(10)
EXP, LOG, POWER = range(10, 13)
SUM, MATMUL, SCAN, SCAN_BACKWARD = range(13, 17)
ROW_LENGTH = 4 + 4 * 10


@jit
def _arithmetic(code: int, a: float32, b: float32, c: float32) -> float32:
    if code == ADD_PRODUCT:
        return simd.add_product(a, b, c)
    if code == PRODUCT:
        return simd.product(a, b, c)
    if code == IF_POSITIVE:
        return simd.if_positive(a, b, c)
    if code == AT_LEAST:
        return simd.at_least(a, b, c)
    if code == AT_MOST:
        return simd.at_most(a, b, c)
    if code == QUOTIENT:
        return simd.quotient(a, b, c)
    if code == SQUARE_ROOT:
        return simd.square_root(a, b, c)
    if code == TANH:
        return simd.tanh(a, b, c)
    if code == IF_LESS:
        return simd.if_less(a, b, c)
    return simd.if_equal(a, b, c)


@jit
def _library_function(code: int, a: float32, b: float32) -> float32:
    if code == EXP:
        return math.exp(a)  # type: ignore[return-value]
    if code == LOG:
        return math.log(a)  # type: ignore[return-value]
    return a**b


@jit
def _operand(row: ndarray, index: int) -> tuple[int, int, int, int]:
    return row[4 + 4 * index], row[5 + 4 * index], row[6 + 4 * index], row[7 + 4 * index]


@jit
def _read(address: int, stride: int) -> simd.Lanes:
    return load(address) if stride else splat(peek(address))


@jit
def _entry_by_entry(row: ndarray) -> None:
    code, planes, lines, length = row[0], row[1], row[2], row[3]
    out, a, b, c = _operand(row, 0), _operand(row, 1), _operand(row, 2), _operand(row, 3)
    vectorised = code < EXP and out[3] == 1 and max(a[3], b[3], c[3]) <= 1
    whole = length - length % WIDTH if vectorised else 0
    for i in range(planes):
        for j in range(lines):
            to, x = out[0] + i * out[1] + j * out[2], a[0] + i * a[1] + j * a[2]
            y, z = b[0] + i * b[1] + j * b[2], c[0] + i * c[1] + j * c[2]
            for k in range(0, whole, WIDTH):
                lanes = _read(x + k * a[3], a[3]), _read(y + k * b[3], b[3]), _read(z + k * c[3], c[3])
                store(to + k, _arithmetic(code, *lanes))
            for k in range(whole, length):
                first, second, third = peek(x + k * a[3]), peek(y + k * b[3]), peek(z + k * c[3])
                value = (
                    _arithmetic(code, first, second, third) if code < EXP else _library_function(code, first, second)
                )
                store(to + k * out[3], value)


@jit
def _sum(row: ndarray) -> None:
    """out += a * b, summed along the last axis, where both lie densely."""
    out, a, b = _operand(row, 0), _operand(row, 1), _operand(row, 2)
    length = row[3]
    whole = length - length % WIDTH
    for i in range(row[1]):
        for j in range(row[2]):
            to, x, y = out[0] + i * out[1] + j * out[2], a[0] + i * a[1] + j * a[2], b[0] + i * b[1] + j * b[2]
            lanes = splat(float32(0))
            for k in range(0, whole, WIDTH):
                lanes = simd.add_product(lanes, load(x + k), _read(y + k * b[3], b[3]))
            total = peek(to) + simd.total(lanes)
            for k in range(whole, length):
                total += peek(x + k) * peek(y + k * b[3])
            store(to, total)


@jit
def _matrix(row: ndarray, index: int) -> tuple[int, int, int]:
    return row[4 + 4 * index], row[6 + 4 * index], row[7 + 4 * index]


@jit
def _dense2(row: ndarray, index: int) -> ndarray:
    """The kernels' operands are dense, so they carry their shapes in place of strides."""
    return array_at(row[4 + 4 * index], (row[6 + 4 * index], row[7 + 4 * index]))


@jit
def _dense3(row: ndarray, index: int) -> ndarray:
    return array_at(row[4 + 4 * index], (row[5 + 4 * index], row[6 + 4 * index], row[7 + 4 * index]))


@jit
def run(tape: ndarray, scratch: int) -> None:
    for row in tape:
        code = row[0]
        if code < SUM:
            _entry_by_entry(row)
        elif code == SUM:
            _sum(row)
        elif code == MATMUL:
            matmul(
                _matrix(row, 0), _matrix(row, 1), _matrix(row, 2), _matrix(row, 3), (row[1], row[2], row[3]), scratch
            )
        elif code == SCAN:
            given = _dense3(row, 0), _dense2(row, 1), _dense2(row, 2), _dense2(row, 3), _dense2(row, 4)
            kernel.forward(row[1] == 1, *given, _dense3(row, 5), _dense3(row, 6), _dense3(row, 7), _dense3(row, 8))
        else:
            known = _dense3(row, 0), _dense2(row, 1), _dense2(row, 2), _dense2(row, 3), _dense3(row, 4)
            kernel.backward(row[1] == 1, *known, _dense3(row, 5), _dense3(row, 6), _dense3(row, 7), _dense2(row, 8))
