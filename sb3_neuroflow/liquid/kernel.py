"""The cells of ``cells.py`` run through time, forward and backward, as Numba kernels.

Shapes: T steps, B windows, H neurons, G gates. A cell's ``forward`` turns one step's summed gate
inputs into activations in place; its ``backward`` reads those and writes the gates' gradients.
"""

import math

import numpy as np
from numpy import float32, ndarray

from sb3_neuroflow.native.jit import jit
from sb3_neuroflow.native.matmul import SCRATCH, matmul
from sb3_neuroflow.native.simd import address_of, tanh

_ONE, _HALF = float32(1), float32(0.5)


@jit
def _tanh(x: float32) -> float32:
    return tanh(x, x, x)


@jit
def _sigmoid(x: float32) -> float32:
    return _HALF + _HALF * _tanh(_HALF * x)


@jit
def _liquid_forward(gates: ndarray, before: ndarray, elapsed: ndarray, after: ndarray, kept: ndarray) -> None:
    windows, neurons = before.shape
    for b in range(windows):
        if elapsed[b] != 1:
            for j in range(neurons):
                rate = gates[b, 0, j]
                kept[b, j] = math.exp(elapsed[b] * (min(rate, 0.0) - math.log1p(math.exp(-abs(rate)))))
        for g in range(2):
            for j in range(neurons):
                gates[b, g, j] = _sigmoid(gates[b, g, j])
        for j in range(neurons):
            gates[b, 2, j] = _tanh(gates[b, 2, j])
        if elapsed[b] == 1:
            for j in range(neurons):
                kept[b, j] = gates[b, 0, j]
        for j in range(neurons):
            target = gates[b, 1, j] * gates[b, 2, j]
            after[b, j] = target + kept[b, j] * (before[b, j] - target)


@jit
def _liquid_backward(
    d_state: ndarray, gates: ndarray, before: ndarray, elapsed: ndarray, kept: ndarray, d_gates: ndarray
) -> None:
    windows, neurons = before.shape
    for b in range(windows):
        step = elapsed[b]
        for j in range(neurons):
            gap = before[b, j] - gates[b, 1, j] * gates[b, 2, j]
            d_gates[b, 0, j] = d_state[b, j] * gap * step * kept[b, j] * (_ONE - gates[b, 0, j])
        for j in range(neurons):
            gate = gates[b, 1, j]
            d_gates[b, 1, j] = d_state[b, j] * (_ONE - kept[b, j]) * gates[b, 2, j] * gate * (_ONE - gate)
        for j in range(neurons):
            value = gates[b, 2, j]
            d_gates[b, 2, j] = d_state[b, j] * (_ONE - kept[b, j]) * gates[b, 1, j] * (_ONE - value * value)
        for j in range(neurons):
            d_state[b, j] *= kept[b, j]


@jit
def _cfc_forward(gates: ndarray, elapsed: ndarray, after: ndarray) -> None:
    windows, neurons = after.shape
    for b in range(windows):
        step = elapsed[b]
        for j in range(neurons):
            gates[b, 1, j] = _sigmoid(gates[b, 0, j] * step + gates[b, 1, j])
        for g in range(2, 4):
            for j in range(neurons):
                gates[b, g, j] = _tanh(gates[b, g, j])
        for j in range(neurons):
            after[b, j] = gates[b, 2, j] + gates[b, 1, j] * (gates[b, 3, j] - gates[b, 2, j])


@jit
def _cfc_backward(d_state: ndarray, gates: ndarray, elapsed: ndarray, d_gates: ndarray) -> None:
    windows, neurons = d_state.shape
    for b in range(windows):
        for j in range(neurons):
            blend, first, second = gates[b, 1, j], gates[b, 2, j], gates[b, 3, j]
            d_blend = d_state[b, j] * (second - first) * blend * (_ONE - blend)
            d_gates[b, 0, j] = d_blend * elapsed[b]
            d_gates[b, 1, j] = d_blend
            d_gates[b, 2, j] = d_state[b, j] * (_ONE - blend) * (_ONE - first * first)
            d_gates[b, 3, j] = d_state[b, j] * blend * (_ONE - second * second)
            d_state[b, j] = 0


@jit
def _matrix(array: ndarray) -> tuple[int, int, int]:
    return address_of(array), array.strides[0] // 4, array.strides[1] // 4


@jit
def forward(
    carries: bool,
    drive: ndarray,
    recurrent: ndarray,
    initial: ndarray,
    keep: ndarray,
    elapsed: ndarray,
    after: ndarray,
    before: ndarray,
    gates: ndarray,
    kept: ndarray,
) -> ndarray:
    """drive (T, B, G*H), recurrent (H, G*H), initial (B, H), keep and elapsed (T, B).

    Fills ``after`` with the state after each step, and the arrays that follow it for ``backward``.
    """
    steps, windows, width = drive.shape
    neurons = initial.shape[1]
    by_gate = gates.reshape(steps, windows, width // neurons, neurons)
    scratch = np.zeros(SCRATCH, float32)
    for t in range(steps):
        state = initial if t == 0 else after[t - 1]
        for b in range(windows):
            share = keep[t, b]
            for j in range(neurons):
                before[t, b, j] = state[b, j] * share
        size = windows, neurons, width
        matmul(_matrix(gates[t]), _matrix(drive[t]), _matrix(before[t]), _matrix(recurrent), size, address_of(scratch))
        if carries:
            _liquid_forward(by_gate[t], before[t], elapsed[t], after[t], kept[t])
        else:
            _cfc_forward(by_gate[t], elapsed[t], after[t])
    return scratch  # Numba frees an array after its last mention, even while its address is in use


@jit
def backward(
    carries: bool,
    d_after: ndarray,
    recurrent: ndarray,
    keep: ndarray,
    elapsed: ndarray,
    before: ndarray,
    gates: ndarray,
    kept: ndarray,
    d_drive: ndarray,
    d_state: ndarray,
) -> tuple[ndarray, ndarray]:
    """Fills the last two arrays with the gradients of ``forward``'s drive and initial state."""
    steps, windows, neurons = d_after.shape
    width = gates.shape[2]
    shape = (steps, windows, width // neurons, neurons)
    by_gate, d_by_gate = gates.reshape(shape), d_drive.reshape(shape)
    scratch, transposed = np.zeros(SCRATCH, float32), np.empty((width, neurons), float32)
    for i in range(width):
        for j in range(neurons):
            transposed[i, j] = recurrent[j, i]
    d_state[:] = 0
    for t in range(steps - 1, -1, -1):
        for b in range(windows):
            for j in range(neurons):
                d_state[b, j] += d_after[t, b, j]
        if carries:
            _liquid_backward(d_state, by_gate[t], before[t], elapsed[t], kept[t], d_by_gate[t])
        else:
            _cfc_backward(d_state, by_gate[t], elapsed[t], d_by_gate[t])
        into, size = _matrix(d_state), (windows, width, neurons)
        matmul(into, into, _matrix(d_drive[t]), _matrix(transposed), size, address_of(scratch))
        for b in range(windows):
            share = keep[t, b]
            for j in range(neurons):
                d_state[b, j] *= share
    return scratch, transposed  # kept alive, as in `forward`
