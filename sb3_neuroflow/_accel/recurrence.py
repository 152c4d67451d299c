"""Any cell through time, forward and backward. The cell itself arrives as a loop, which ``formula.py`` describes.

Shapes: T steps, B windows, H neurons, G gates. Arrays are dense, and are given by their addresses. The forward pass
also stores the slopes of each new state by its gates and by the state before, so the backward pass is linear.
"""

import numpy as np
from numpy import float32, ndarray

from sb3_neuroflow._accel import loops
from sb3_neuroflow._accel.elementwise import ADD_PRODUCT, PRODUCT, apply
from sb3_neuroflow._accel.jit import jit
from sb3_neuroflow._accel.matmul import matmul
from sb3_neuroflow._accel.simd import address_of, integer, store

Sizes = tuple[int, int, int, int]  # T, B, H, G


@jit
def forward(sizes: Sizes, formula: int, at: ndarray, scratch: int) -> tuple[ndarray, ndarray]:
    """Fills the state after and before each step, (T, B, H), and the slopes, (T, G + 1, B, H), if the formula has them.

    :param formula: the address of its code
    :param at: the addresses of drive (T, B, G*H), recurrent (H, G*H), the first state (B, H), keep (T, B),
        elapsed (T, B), and then the three results
    """
    drive, recurrent, state, keep, elapsed, after, before, slopes = (
        at[0],
        at[1],
        at[2],
        at[3],
        at[4],
        at[5],
        at[6],
        at[7],
    )
    steps, windows, neurons, gates = sizes
    entries, width, one, none = windows * neurons, gates * neurons, integer(1), integer(0)
    memory, slots = np.empty(gates * entries + 1, float32), np.empty(2 * gates + 4, np.int64)
    sums, unit = address_of(memory), address_of(memory) + gates * entries
    store(unit, float32(1))
    for t in range(steps):
        by_window = neurons, neurons, one, none
        apply(PRODUCT, (windows, neurons), (before, state, keep, unit), by_window, (one, one, none, none))
        size = windows, neurons, width
        matmul((sums, width, one), (drive, width, one), (before, neurons, one), (recurrent, width, one), size, scratch)
        slots[gates], slots[gates + 1], slots[gates + 2] = before, elapsed, after
        for g in range(gates):
            slots[g] = sums + g * neurons
        for g in range(gates + 1):
            slots[gates + 3 + g] = slopes + (t * (gates + 1) + g) * entries
        loops.call(formula, windows, integer(slots.ctypes.data))
        state, after, before = after, after + entries, before + entries
        drive, keep, elapsed = drive + windows * width, keep + windows, elapsed + windows
    return memory, slots  # Numba frees an array after its last mention, even while its address is in use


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
