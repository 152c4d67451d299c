"""A ``Scan`` that runs a cell through time in one kernel, on a tape or within plain torch."""

import functools
from collections.abc import Callable

import numpy as np
import torch as th
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.utils._python_dispatch import _disable_current_modes

from sb3_neuroflow._accel import formula, loops, machine
from sb3_neuroflow._accel.lowering import RULES
from sb3_neuroflow._accel.matmul import SCRATCH
from sb3_neuroflow._accel.program import NotRecordableError, Program
from sb3_neuroflow.networks.cells import Step
from sb3_neuroflow.networks.scan import torch_scan

Allocate = Callable[..., tuple[Tensor, ...]]

# As operators, so that a recording sees each kernel as one step.
_library = th.library.Library("neuroflow", "DEF")
_library.define(
    "scan(int formula, Tensor drive, Tensor recurrent, Tensor first, Tensor keep, Tensor elapsed, bool with_slopes)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.define("scan_backward(Tensor d_after, Tensor recurrent, Tensor keep, Tensor slopes) -> (Tensor, Tensor)")


def _scan_results(formula: int, drive: Tensor, recurrent: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    (steps, windows, width), neurons = drive.shape, len(recurrent)
    states, slopes = (steps, windows, neurons), (steps if rest[-1] else 0, width // neurons + 1, windows, neurons)
    return tuple(drive.new_empty(shape) for shape in (states, states, slopes))


def _backward_results(d_after: Tensor, recurrent: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return d_after.new_empty((*d_after.shape[:2], recurrent.shape[1])), d_after.new_empty(d_after.shape[1:])


def _run_alone(name: str, allocate: Allocate, *arguments: Tensor) -> tuple[Tensor, ...]:
    """The operator as a tape of one instruction."""
    arguments = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in arguments)
    results, program, scratch = allocate(*arguments), Program(), np.zeros(SCRATCH, np.float32)
    RULES[name](program, results, *arguments)
    ((code, sizes, operands),) = program.instructions
    machine.run(np.array([[code, *sizes, *(x.tensor.data_ptr() // 4 for x in operands)]]), scratch.ctypes.data // 4)
    return results


_library.impl("scan", functools.partial(_run_alone, "scan", _scan_results), "CPU")
_library.impl("scan_backward", functools.partial(_run_alone, "scan_backward", _backward_results), "CPU")


class _KernelScan(th.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, code: int, drive: Tensor, recurrent: Tensor, first: Tensor, keep: Tensor, elapsed: Tensor
    ) -> Tensor:
        after, before, slopes = th.ops.neuroflow.scan.default(code, drive, recurrent, first, keep, elapsed, True)
        ctx.save_for_backward(recurrent, keep, slopes, before)
        return after

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, d_after: Tensor) -> tuple[Tensor | None, ...]:
        *known, before = ctx.saved_tensors  # type: ignore[attr-defined]
        d_drive, d_first = th.ops.neuroflow.scan_backward.default(d_after, *known)
        return None, d_drive, before.flatten(0, 1).T @ d_drive.flatten(0, 1), d_first, None, None


def _agrees(step: Step, code: int, n_gates: int, neurons: int, timed: bool) -> bool:
    """Whether the formula gives the cell's own values and gradients, which it does not if it mixes its neurons."""
    draw = functools.partial(th.randn, generator=th.Generator().manual_seed(0), dtype=th.float32)
    given = [draw(2, 3, n_gates * neurons), draw(neurons, n_gates * neurons) / neurons**0.5, draw(3, neurons)]
    given, weights, keep = [x.requires_grad_() for x in given], draw(2, 3, neurons), th.ones(2, 3, dtype=th.float32)
    elapsed = draw(2, 3).exp() if timed else keep
    ours, theirs = (
        _KernelScan.apply(code, *given, keep, elapsed),
        torch_scan(step, given[0], given[1], given[2], keep, elapsed if timed else None),
    )
    results = [(states, *th.autograd.grad(states, given, weights)) for states in (ours, theirs)]
    return all((x - y).norm() <= 1e-3 * y.norm() for x, y in zip(*results, strict=True))


@functools.cache
def _formulas(step: Step, n_gates: int, neurons: int, timed: bool) -> list[int] | None:
    """Without slopes and with them, or None if the cell has no true formula."""
    with _disable_current_modes(), DisableTorchFunction(), th.inference_mode(False), th.enable_grad():
        try:
            codes = [loops.compiled(formula.derive(step, n_gates, neurons, timed, slopes)) for slopes in (False, True)]
        except NotRecordableError, RuntimeError:  # the second, if the equation needs more than one neuron
            return None
        return codes if _agrees(step, codes[1], n_gates, neurons, timed) else None


def kernel_scan(
    step: Step, drive: Tensor, recurrent: Tensor, state: Tensor, keep: Tensor, elapsed: Tensor | None
) -> Tensor:
    """``torch_scan``, to which it leaves whatever the kernel cannot do."""
    neurons, given = len(recurrent), (drive, recurrent, state, keep, keep if elapsed is None else elapsed)
    suits = all(x.is_cpu and x.dtype == th.float32 for x in given) and not given[-1].requires_grad
    codes = _formulas(step, drive.shape[2] // neurons, neurons, elapsed is not None) if suits else None
    if codes is None:
        return torch_scan(step, drive, recurrent, state, keep, elapsed)
    if th.is_grad_enabled() and any(x.requires_grad for x in given):
        return _KernelScan.apply(codes[1], *given)
    return th.ops.neuroflow.scan.default(codes[0], *given, False)[0]
