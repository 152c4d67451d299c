"""Matrix products for the small matrices of an update, where BLAS spends much of its time setting up.

A matrix is (address, row stride, column stride).
"""

import numpy as np

from sb3_neuroflow.native.jit import jit
from sb3_neuroflow.native.simd import WIDTH, add_product, load, peek, splat, store

Matrix = tuple[int, int, int]

DEPTH = 128  # terms summed in one pass, so that a panel of the right matrix stays in the first-level cache
SCRATCH = (DEPTH + 4) * WIDTH  # floats of working memory that `matmul` needs


@jit
def _tile(
    out: int, out_row: int, base: int, base_row: int, left: Matrix, right: int, right_row: int, depth: int
) -> None:
    """Four rows of sixteen columns, summed in registers."""
    at, row, column = left
    sum0, sum1, sum2, sum3 = load(base), load(base + base_row), load(base + 2 * base_row), load(base + 3 * base_row)
    for _ in range(depth):
        weights = load(right)
        sum0 = add_product(sum0, splat(peek(at)), weights)
        sum1 = add_product(sum1, splat(peek(at + row)), weights)
        sum2 = add_product(sum2, splat(peek(at + 2 * row)), weights)
        sum3 = add_product(sum3, splat(peek(at + 3 * row)), weights)
        at += column
        right += right_row
    store(out, sum0)
    store(out + out_row, sum1)
    store(out + 2 * out_row, sum2)
    store(out + 3 * out_row, sum3)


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
    one, wide = np.int64(1), np.int64(WIDTH)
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
                spread = 1 if i + 4 <= rows else 0  # a leftover row fills the tile by itself
                height = 1 + 3 * spread
                to, start, inputs = _shifted(out, i, j), _shifted(base, i, j), _shifted(left, i, k)
                inputs = inputs[0], inputs[1] * spread, inputs[2]
                if in_place:
                    _tile(to[0], to[1] * spread, start[0], start[1] * spread, inputs, weights[0], weights[1], depth)
                else:
                    for lanes in range(4):
                        store(spare[0] + lanes * WIDTH, splat(np.float32(0)))
                    _tile(spare[0], wide, spare[0], wide, inputs, weights[0], weights[1], depth)
                    for r in range(height):
                        for c in range(width):
                            value = peek(start[0] + r * start[1] + c * start[2]) + peek(spare[0] + r * WIDTH + c)
                            store(to[0] + r * to[1] + c * to[2], value)
                i += height
        base = out
