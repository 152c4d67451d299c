"""Matrix products for the small matrices of an update, where BLAS spends much of its time setting up.

A matrix is (address, row stride, column stride).
"""

import numpy as np
from llvmlite.binding import get_host_cpu_features

from sb3_neuroflow._accel.jit import jit
from sb3_neuroflow._accel.simd import WIDTH, Lanes, add_product, integer, load, peek, splat, store

Matrix = tuple[int, int, int]
FourRows = tuple[Lanes, Lanes, Lanes, Lanes]

DEPTH = 128  # terms summed in one pass, so that a panel of the right matrix stays in the first-level cache
# Eight sums in flight keep the multipliers busy. On narrower CPUs each row is several sums already.
TALLEST = 8 if get_host_cpu_features().get("avx512f") else 4
SCRATCH = (DEPTH + TALLEST) * WIDTH  # floats of working memory that `matmul` needs


@jit
def _load_four(at: int, row: int) -> FourRows:
    return load(at), load(at + row), load(at + 2 * row), load(at + 3 * row)


@jit
def _store_four(at: int, row: int, sums: FourRows) -> None:
    store(at, sums[0])
    store(at + row, sums[1])
    store(at + 2 * row, sums[2])
    store(at + 3 * row, sums[3])


@jit
def _add_four(sums: FourRows, at: int, row: int, weights: Lanes) -> FourRows:
    return (
        add_product(sums[0], splat(peek(at)), weights),
        add_product(sums[1], splat(peek(at + row)), weights),
        add_product(sums[2], splat(peek(at + 2 * row)), weights),
        add_product(sums[3], splat(peek(at + 3 * row)), weights),
    )


@jit
def _tile(out: Matrix, base: Matrix, left: Matrix, right: Matrix, height: int, depth: int) -> None:
    """One, four or eight rows of sixteen columns, summed in registers."""
    spread = 1 if height > 1 else 0  # a single row fills the tile by itself
    at, row, column = left[0], left[1] * spread, left[2]
    upper = _load_four(base[0], base[1] * spread)
    if height == 8:
        lower = _load_four(base[0] + 4 * base[1], base[1])
        for k in range(depth):
            weights = load(right[0] + k * right[1])
            upper = _add_four(upper, at + k * column, row, weights)
            lower = _add_four(lower, at + k * column + 4 * row, row, weights)
        _store_four(out[0] + 4 * out[1], out[1], lower)
    else:
        for k in range(depth):
            upper = _add_four(upper, at + k * column, row, load(right[0] + k * right[1]))
    _store_four(out[0], out[1] * spread, upper)


@jit
def _copy(to: Matrix, source: Matrix, rows: int, columns: int) -> None:
    for j in range(columns):
        for i in range(rows):
            store(to[0] + i * to[1] + j * to[2], peek(source[0] + i * source[1] + j * source[2]))


@jit
def _shifted(matrix: Matrix, rows: int, columns: int) -> Matrix:
    return matrix[0] + rows * matrix[1] + columns * matrix[2], matrix[1], matrix[2]


@jit
def matmul(out: Matrix, base: Matrix, left: Matrix, right: Matrix, size: tuple[int, int, int], scratch: int) -> None:
    """out = base + left @ right, for size = (rows, depth, columns). ``scratch`` must hold finite numbers."""
    rows, full_depth, columns = size
    one, wide = integer(1), integer(WIDTH)
    panel, spare = (scratch, wide, one), (scratch + DEPTH * WIDTH, wide, one)
    for k in range(0, full_depth, DEPTH):
        depth = min(DEPTH, full_depth - k)
        for j in range(0, columns, WIDTH):
            width, weights = min(WIDTH, columns - j), _shifted(right, k, j)
            if width < WIDTH or weights[2] != 1:
                _copy(panel, weights, depth, width)
                weights = panel
            in_place = width == WIDTH and out[2] == 1 and base[2] == 1
            i = 0
            while i < rows:
                height = TALLEST if i + TALLEST <= rows else 4 if i + 4 <= rows else 1
                to, start, inputs = _shifted(out, i, j), _shifted(base, i, j), _shifted(left, i, k)
                if in_place:
                    _tile(to, start, inputs, weights, height, depth)
                else:
                    store(spare[0], splat(np.float32(0)))
                    _tile(spare, (spare[0], 0 * one, one), inputs, weights, height, depth)
                    for r in range(height):
                        for c in range(width):
                            value = peek(start[0] + r * start[1] + c * start[2]) + peek(spare[0] + r * WIDTH + c)
                            store(to[0] + r * to[1] + c * to[2], value)
                i += height
        base = out
