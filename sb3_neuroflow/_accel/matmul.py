"""Matrix products for the small matrices of an update, where BLAS spends much of its time setting up.

A matrix is (address, row stride, column stride). The result and the base have a column stride of 1.
"""

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import types
from numba.core import cgutils

from sb3_neuroflow._accel import simd
from sb3_neuroflow._accel.jit import jit
from sb3_neuroflow._accel.simd import FLOAT, VECTOR, WIDTH, peek, pointer_to, store

Matrix = tuple[int, int, int]

DEPTH = 128  # terms summed in one pass, so that a panel of the right matrix stays in the first-level cache
# A tile of sums fills most of the registers: rows by vectors. On narrower CPUs one vector takes several registers.
TALLEST, WIDEST = (8, 3) if get_host_cpu_features().get("avx512f") else (6, 1)
SCRATCH = (DEPTH + WIDTH) * WIDEST * WIDTH  # floats of working memory that `matmul` needs
_HEIGHTS = (TALLEST, 4, 1)
_ROWS_WORTH_PACKING = 24


def _emit_tile(ll: ir.IRBuilder, rows: int, vectors: int, matrices: list[list[ir.Value]], job: list[ir.Value]) -> None:
    """Rows beyond the height repeat the last one, so a few shapes of tile serve any size."""
    (out, base, left, right), (height, depth, width) = matrices, job
    number, last = height.type, ll.sub(height, height.type(1))
    indices = [ll.select(ll.icmp_signed("<", last, number(i)), last, number(i)) for i in range(rows)]
    masks = [None] * (vectors - 1) + [simd.first_lanes(ll, ll.sub(width, number((vectors - 1) * WIDTH)))]
    cells = [(i, j) for i in range(rows) for j in range(vectors)]

    def place(matrix: list[ir.Value], row: ir.Value, vector: int) -> ir.Value:
        return ll.add(ll.add(matrix[0], ll.mul(row, matrix[1])), number(vector * WIDTH))

    starts = [simd.load_lanes(ll, place(base, indices[i], j), masks[j]) for i, j in cells]
    lefts, entry, loop, done = (
        [place(left, i, 0) for i in indices],
        ll.block,
        ll.append_basic_block(),
        ll.append_basic_block(),
    )
    ll.branch(loop)
    ll.position_at_end(loop)
    k, sums = ll.phi(number), [ll.phi(VECTOR) for _ in cells]
    weights = [simd.load_lanes(ll, place(right, k, j), None) for j in range(vectors)]
    column = ll.mul(k, left[2])
    inputs = [simd.spread(ll, ll.load(pointer_to(ll, ll.add(at, column), FLOAT))) for at in lefts]
    totals = [simd.multiply_add(ll, x, inputs[i], weights[j]) for x, (i, j) in zip(sums, cells, strict=True)]
    following = ll.add(k, number(1))
    for phi, first, later in zip((k, *sums), (number(0), *starts), (following, *totals), strict=True):
        phi.add_incoming(first, entry)
        phi.add_incoming(later, loop)
    simd.leave_alone(ll, ll.cbranch(ll.icmp_signed("<", following, depth), loop, done))
    ll.position_at_end(done)
    # A masked store is slow on AMD's CPUs without AVX-512, so a tile of full width uses none.
    with ll.if_else(ll.icmp_signed("==", width, number(vectors * WIDTH))) as branches:
        for branch, chosen in zip(branches, ([None] * vectors, masks), strict=True):
            with branch:
                for total, (i, j) in zip(totals, cells, strict=True):
                    simd.store_lanes(ll, place(out, indices[i], j), total, chosen[j])


def _emit_tiles(ll: ir.IRBuilder, matrices: ir.Value, sizes: ir.Value, shape: ir.Value) -> ir.Value:
    operands = [cgutils.unpack_tuple(ll, matrix) for matrix in cgutils.unpack_tuple(ll, matrices)]
    job, done = cgutils.unpack_tuple(ll, sizes), ll.append_basic_block()
    switch = ll.switch(shape, done)
    for rows in _HEIGHTS:
        for vectors in range(1, WIDEST + 1):
            switch.add_case(rows * WIDTH + vectors, block := ll.append_basic_block())
            ll.position_at_end(block)
            _emit_tile(ll, rows, vectors, operands, job)
            ll.branch(done)
    ll.position_at_end(done)
    return shape


def _emit_transposition(ll: ir.IRBuilder, to: ir.Value, source: ir.Value, sizes: ir.Value) -> ir.Value:
    """Of up to 16 x 16 floats, by shuffles. All 16 rows of the result are written."""
    (target, target_row), (at, row), (lines, length) = (cgutils.unpack_tuple(ll, x) for x in (to, source, sizes))
    number, last, mask = at.type, ll.sub(lines, lines.type(1)), simd.first_lanes(ll, length)
    indices = (ll.select(ll.icmp_signed("<", last, number(i)), last, number(i)) for i in range(WIDTH))
    rows, half = [simd.load_lanes(ll, ll.add(at, ll.mul(i, row)), mask) for i in indices], WIDTH // 2
    zips = [simd.lane_numbers([start + i // 2 + i % 2 * WIDTH for i in range(WIDTH)]) for start in (0, half)]
    for _ in range(4):
        rows = [ll.shuffle_vector(rows[i], rows[i + half], order) for i in range(half) for order in zips]
    for i, values in enumerate(rows):
        simd.store_lanes(ll, ll.add(target, ll.mul(number(i), target_row)), values, None)
    return at


_TWO, _THREE = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)
_tile = simd.instruction(lambda *_: types.int64(types.UniTuple(_THREE, 4), _THREE, types.int64), _emit_tiles, 3)
_transpose = simd.instruction(lambda *_: types.int64(_TWO, _TWO, _TWO), _emit_transposition, 3)


@jit
def _shifted(matrix: Matrix, rows: int, columns: int) -> Matrix:
    return matrix[0] + rows * matrix[1] + columns * matrix[2], matrix[1], matrix[2]


@jit
def _pack(panel: Matrix, source: Matrix, depth: int, width: int) -> None:
    """Copy into whole, adjacent vectors. Lanes beyond the width get any numbers."""
    for j in range(0, width, WIDTH):
        lanes = min(WIDTH, width - j)
        if source[2] == 1:
            for k in range(depth):
                store(panel[0] + k * panel[1] + j, simd.load_first(source[0] + k * source[1] + j, lanes))
        elif source[1] == 1:
            for k in range(0, depth, WIDTH):
                to, at = _shifted(panel, k, j)[0], _shifted(source, k, j)[0]
                _transpose((to, panel[1]), (at, source[2]), (lanes, min(WIDTH, depth - k)))
        else:
            for k in range(depth):
                for lane in range(j, j + lanes):
                    store(_shifted(panel, k, lane)[0], peek(_shifted(source, k, lane)[0]))


@jit
def matmul(out: Matrix, base: Matrix, left: Matrix, right: Matrix, size: tuple[int, int, int], scratch: int) -> None:
    """out = base + left @ right, for size = (rows, depth, columns)."""
    rows, full_depth, columns = size
    passes = -(-full_depth // DEPTH)
    step = -(-full_depth // passes)
    for k in range(0, full_depth, step):
        depth, j = min(step, full_depth - k), 0
        while j < columns:
            vectors = -(-(columns - j) // WIDTH)
            vectors = -(-vectors // -(-vectors // WIDEST))  # panels of about equal width
            width, weights = min(vectors * WIDTH, columns - j), _shifted(right, k, j)
            if width % WIDTH or weights[2] != 1 or (rows >= _ROWS_WORTH_PACKING and weights[1] != width):
                panel = scratch, vectors * WIDTH, simd.integer(1)
                _pack(panel, weights, depth, width)
                weights = panel
            for i in range(0, rows, TALLEST):
                height = min(TALLEST, rows - i)
                shape = (TALLEST if height > 4 else 4 if height > 1 else 1) * WIDTH + vectors
                matrices = _shifted(out, i, j), _shifted(base, i, j), _shifted(left, i, k), weights
                _tile(matrices, (height, depth, width), shape)
            j += width
        base = out
