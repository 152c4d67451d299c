"""Run a cell through time: by the Numba kernel on the CPU, by the torch cell elsewhere."""

from collections.abc import Callable
from typing import Any

import torch as th
from torch import Tensor

from sb3_neuroflow.liquid.cells import CELLS

# Registered as operators so that torch's compiler sees each kernel as one opaque step.
_library = th.library.Library("neuroflow", "DEF")
_library.define(
    "scan(bool carries, Tensor drive, Tensor recurrent, Tensor initial, Tensor keep, Tensor elapsed)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "scan_backward(bool carries, Tensor d_after, Tensor recurrent, Tensor keep, Tensor elapsed,"
    " Tensor before, Tensor gates, Tensor kept) -> (Tensor, Tensor)"
)


def _on_numpy(name: str, allocate: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    def run(carries: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        from sb3_neuroflow.liquid import kernel  # importing Numba is slow, and acting does not need it

        results = allocate(carries, *tensors)
        getattr(kernel, name)(carries, *[tensor.contiguous().numpy(force=True) for tensor in (*tensors, *results)])
        return results

    return run


def _scan_results(carries: bool, drive: Tensor, recurrent: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    states = (*drive.shape[:2], recurrent.shape[0])
    return tuple(drive.new_empty(shape) for shape in (states, states, drive.shape, states))


def _backward_results(carries: bool, d_after: Tensor, recurrent: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return d_after.new_empty((*d_after.shape[:2], recurrent.shape[1])), d_after.new_empty(d_after.shape[1:])


_library.impl("scan", _on_numpy("forward", _scan_results), "CPU")
_library.impl("scan_backward", _on_numpy("backward", _backward_results), "CPU")
_library.impl("scan", _scan_results, "Meta")
_library.impl("scan_backward", _backward_results, "Meta")


class _KernelScan(th.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, carries: bool, drive: Tensor, recurrent: Tensor, initial: Tensor, keep: Tensor, elapsed: Tensor
    ) -> Tensor:
        after, *saved = th.ops.neuroflow.scan.default(carries, drive, recurrent, initial, keep, elapsed)
        ctx.carries = carries
        ctx.save_for_backward(recurrent, keep, elapsed, *saved)
        return after

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, d_after: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        d_drive, d_initial = th.ops.neuroflow.scan_backward.default(ctx.carries, d_after, *saved)
        d_recurrent = saved[3].flatten(0, 1).T @ d_drive.flatten(0, 1)
        return None, d_drive, d_recurrent, d_initial, None, None


def torch_scan(
    cell: str, drive: Tensor, recurrent: Tensor, state: Tensor, keep: Tensor, elapsed: Tensor | None
) -> Tensor:
    """``scan`` as a loop over the torch cell: any device, and differentiable to any order."""
    step, states = CELLS[cell].step, []
    for t, drive_t in enumerate(drive):
        state = state * keep[t, :, None]
        state = step(th.addmm(drive_t, state, recurrent), state, None if elapsed is None else elapsed[t, :, None])
        states.append(state)
    return th.stack(states)


def scan(cell: str, drive: Tensor, recurrent: Tensor, state: Tensor, keep: Tensor, elapsed: Tensor | None) -> Tensor:
    """The state after each of T steps, (T, B, H).

    :param drive: input to the gates from outside the cell, (T, B, G*H)
    :param recurrent: weights from the state to the gates, (H, G*H)
    :param state: the state before the first step, (B, H)
    :param keep: 0 where the state is reset before a step and 1 elsewhere, (T, B)
    :param elapsed: time since the step before, (T, B); None means 1
    """
    if not drive.is_cpu or (elapsed is not None and elapsed.requires_grad):
        return torch_scan(cell, drive, recurrent, state, keep, elapsed)
    elapsed = th.ones_like(keep) if elapsed is None else elapsed
    return _KernelScan.apply(cell == "liquid", drive, recurrent, state, keep, elapsed)
