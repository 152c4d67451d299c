"""Any cell through time, forward and backward. The cell itself arrives as a formula, which ``formula.py`` describes.

Shapes: T steps, B windows, H neurons, G gates. Arrays are dense, and are given by their addresses. The forward pass
also stores the slopes of each new state by its gates and by the state before, so the backward pass is linear.
"""

import numpy as np
from numpy import float32, ndarray

from sb3_neuroflow._accel.elementwise import ADD_PRODUCT, PRODUCT, apply
from sb3_neuroflow._accel.jit import jit
from sb3_neuroflow._accel.matmul import matmul
from sb3_neuroflow._accel.simd import address_of, integer, peek, store

Sizes = tuple[int, int, int, int]  # T, B, H, G

CONSTANT = -1  # the code of a formula's row that puts a number into a slot
ROW = 5  # a formula's row is a code and four slots
_CHUNK = 512  # entries that a formula takes at a time, so that its working slots stay in the first-level cache


@jit
def _evaluate(program: ndarray, slots: ndarray, n_streams: int, entries: int) -> None:
    """The first slots are streams of ``entries`` floats. The others hold one chunk, or one constant."""
    none = integer(0)
    for start in range(0, entries, _CHUNK):
        for row in program:
            out, a, b, c = row[1], row[2], row[3], row[4]
            at = (
                slots[out, 0] + start * (out < n_streams),
                slots[a, 0] + start * (a < n_streams),
                slots[b, 0] + start * (b < n_streams),
                slots[c, 0] + start * (c < n_streams),
            )
            strides = slots[out, 1], slots[a, 1], slots[b, 1], slots[c, 1]
            apply(row[0], (none + 1, min(_CHUNK, entries - start)), at, (none, none, none, none), strides)


@jit
def _read_formula(formula: int, rows: int, n_streams: int, registers: int) -> tuple[ndarray, ndarray]:
    """Its instructions as integers, and each slot's address and stride."""
    program, slots, count = np.empty((rows, ROW), np.int64), np.ones((n_streams + rows, 2), np.int64), 0
    for i in range(rows):
        row = formula + i * ROW
        slot = integer(peek(row + 1))
        if peek(row) == CONSTANT:
            slots[slot, 0], slots[slot, 1] = row + 2, 0
        else:
            slots[slot, 0] = registers + i * _CHUNK
            for j in range(ROW):
                program[count, j] = integer(peek(row + j))
            count += 1
    return program[:count], slots


@jit
def forward(sizes: Sizes, rows: int, at: ndarray, scratch: int) -> ndarray:
    """Fills the state after and before each step, (T, B, H), and the slopes, (T, G + 1, B, H), if the formula has them.

    :param rows: of the formula
    :param at: the addresses of the formula, drive (T, B, G*H), recurrent (H, G*H), the first state (B, H),
        keep (T, B), elapsed (T, B), and then the three results
    """
    formula, drive, recurrent, state, keep, elapsed = at[0], at[1], at[2], at[3], at[4], at[5]
    after, before, slopes = at[6], at[7], at[8]
    steps, windows, neurons, gates = sizes
    entries, width, n_streams, one, none = windows * neurons, gates * neurons, 2 * gates + 4, integer(1), integer(0)
    memory = np.empty((gates + 1) * entries + rows * _CHUNK, float32)
    sums = address_of(memory)
    times = sums + gates * entries
    program, slots = _read_formula(formula, rows, n_streams, times + entries)
    timed = False
    for row in program:
        timed |= row[2] == gates + 1 or row[3] == gates + 1 or row[4] == gates + 1
    unit = scratch  # `matmul` leaves what it likes there, so the 1 is put back at each step
    for t in range(steps):
        store(unit, float32(1))
        by_window = neurons, neurons, one, none
        apply(PRODUCT, (windows, neurons), (before, state, keep, unit), by_window, (one, one, none, none))
        if timed:
            apply(
                PRODUCT,
                (windows, neurons),
                (times, unit, elapsed, unit),
                (neurons, none, one, none),
                (one, none, none, none),
            )
        for g in range(gates):
            out, base, weights = sums + g * entries, drive + g * neurons, recurrent + g * neurons
            size = windows, neurons, neurons
            matmul(
                (out, neurons, one), (base, width, one), (before, neurons, one), (weights, width, one), size, scratch
            )
            slots[g, 0] = out
        slots[gates, 0], slots[gates + 1, 0], slots[gates + 2, 0] = before, times, after
        for g in range(gates + 1):
            slots[gates + 3 + g, 0] = slopes + (t * (gates + 1) + g) * entries
        _evaluate(program, slots, n_streams, entries)
        state, after, before = after, after + entries, before + entries
        drive, keep, elapsed = drive + windows * width, keep + windows, elapsed + windows
    return memory  # Numba frees an array after its last mention, even while its address is in use


@jit
def backward(sizes: Sizes, at: ndarray, scratch: int) -> ndarray:
    """Fills the gradients of ``forward``'s drive and first state.

    :param at: the addresses of the states' gradient (T, B, H), recurrent, keep, the slopes, and then the two results
    """
    d_after, recurrent, keep, slopes, d_drive, d_state = at[0], at[1], at[2], at[3], at[4], at[5]
    steps, windows, neurons, gates = sizes
    entries, width, one, none = windows * neurons, gates * neurons, integer(1), integer(0)
    memory = np.empty(width * neurons + 1, float32)
    transposed, unit = address_of(memory), address_of(memory) + width * neurons
    store(unit, float32(1))
    still, dense = (none, none, none, none), (one, one, one, none)
    apply(
        PRODUCT,
        (width, neurons),
        (transposed, recurrent, unit, unit),
        (neurons, one, none, none),
        (one, width, none, none),
    )
    for i in range(entries):
        store(d_state + i, float32(0))
    for t in range(steps - 1, -1, -1):
        d_gates, slope = d_drive + t * windows * width, slopes + t * (gates + 1) * entries
        apply(ADD_PRODUCT, (one, entries), (d_state, d_state, d_after + t * entries, unit), still, dense)
        for g in range(gates):
            operands = d_gates + g * neurons, d_state, slope + g * entries, unit
            apply(PRODUCT, (windows, neurons), operands, (width, neurons, neurons, none), dense)
        apply(PRODUCT, (one, entries), (d_state, d_state, slope + gates * entries, unit), still, dense)
        into = d_state, neurons, one
        matmul(into, into, (d_gates, width, one), (transposed, neurons, one), (windows, width, neurons), scratch)
        operands = d_state, d_state, keep + t * windows, unit
        apply(PRODUCT, (windows, neurons), operands, (neurons, neurons, one, none), (one, one, none, none))
    return memory  # kept alive, as in `forward`
