"""Recording a function of tensors, and laying out the memory that its replay uses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_neuroflow.native.matmul import SCRATCH
from sb3_neuroflow.native.simd import WIDTH
from sb3_neuroflow.tape import machine
from sb3_neuroflow.tape.lowering import RULES, NotRecordableError
from sb3_neuroflow.tape.program import Instruction, Program


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []  # also keeps each tensor, and so its address, alive

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func is not th.ops.aten._unsafe_view.default:
            self.calls.append((func, result, args, kwargs or {}))
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


@th.no_grad()
def _lower(calls: list[tuple[Any, Any, Any, Any]]) -> Program:
    program = Program()
    for func, result, args, kwargs in calls:
        name = func.overloadpacket.__name__
        if name.removesuffix("_") not in RULES:
            raise NotRecordableError(name)
        if not name.endswith("_"):
            program.temporaries += result if isinstance(result, tuple) else [result]
        RULES[name.removesuffix("_")](program, result, *args, **kwargs)
    return program


def _can_overwrite(step: Instruction, storage: int) -> bool:
    """Whether each entry of that storage is read just before the result's entry at the same place is written."""
    layouts = {
        (operand.tensor.storage_offset() + operand.offset, operand.strides)
        for operand in step.operands
        if operand is step.operands[0] or _storage(operand.tensor) == storage
    }
    return step.code < machine.SUM and len(layouts) == 1


def _share_memory(program: Program, pinned: Sequence[Tensor]) -> tuple[dict[int, int], int]:
    """An offset for each temporary, and the total size. Reusing dead ones keeps the work in the CPU's cache."""
    # One extra vector keeps equal-sized blocks from competing for the same cache sets.
    sizes = {_storage(x): -(-_storage_size(x) // WIDTH) * WIDTH + WIDTH for x in (*program.temporaries, *pinned)}
    uses = [{_storage(operand.tensor) for operand in step.operands} & sizes.keys() for step in program.instructions]
    last_use = {storage: i for i, used in enumerate(uses) for storage in used}
    offsets, total = {}, SCRATCH
    for storage in dict.fromkeys(map(_storage, pinned)):
        offsets[storage], total, last_use[storage] = total, total + sizes[storage], -1
    free: dict[int, list[int]] = defaultdict(list)
    for i, (step, used) in enumerate(zip(program.instructions, uses, strict=True)):
        dying = sorted((storage for storage in used if last_use[storage] == i), key=lambda s: offsets.get(s, -1))
        for storage in dict.fromkeys(_storage(operand.tensor) for operand in step.operands):
            if storage in offsets or storage not in used:
                continue
            donors = [s for s in dying if s in offsets and sizes[s] == sizes[storage] and _can_overwrite(step, s)]
            if donors:
                offsets[storage] = offsets[donors[0]]
                dying.remove(donors[0])
            elif free[sizes[storage]]:
                offsets[storage] = free[sizes[storage]].pop()
            else:
                offsets[storage], total = total, total + sizes[storage]
        for storage in dying:
            free[sizes[storage]].append(offsets[storage])
    return offsets, total


class Tape:
    """Calls ``function(*example)`` once, then does the same for other inputs of the same shapes.

    Float tensors that the function finds elsewhere, such as weights, are read and changed where they
    lie. Any others count as constants. The function's path must not depend on the values.

    :raises NotRecordableError: if the function uses an operation that has no rule
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], example: Sequence[Tensor]) -> None:
        with _Recorder() as recorder:
            results = function(*example)
        program = _lower(recorder.calls)
        offsets, size = _share_memory(program, [*example, *results])
        memory = th.zeros(size)
        self._scratch, self._keep_alive = memory.data_ptr() // 4, [memory.untyped_storage()]
        addresses = {storage: self._scratch + offset for storage, offset in offsets.items()}
        self._rows = np.zeros((len(program.instructions), machine.ROW_LENGTH), np.int64)
        for row, (code, sizes, operands) in zip(self._rows, program.instructions, strict=True):
            numbers = [code, *sizes]
            for tensor, offset, strides in operands:
                if _storage(tensor) not in addresses:
                    addresses[_storage(tensor)] = self._hold(tensor)
                numbers += [addresses[_storage(tensor)] + int(tensor.storage_offset()) + offset, *strides]
            row[: len(numbers)] = numbers

        def view(x: Tensor) -> np.ndarray:
            return memory.as_strided(x.shape, x.stride(), offsets[_storage(x)] + x.storage_offset()).numpy()

        self._inputs, self._results = [view(x) for x in example], [view(x) for x in results]

    def _hold(self, tensor: Tensor) -> int:
        whole = tensor.detach().as_strided((_storage_size(tensor),), (1,), 0)
        if not th.equal(whole.float().to(whole.dtype), whole) and whole.dtype != th.float32:
            raise NotRecordableError("a constant that float32 cannot hold")
        whole = whole.float()
        self._keep_alive.append(whole.untyped_storage())
        return whole.data_ptr() // 4

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The results are views that the next call overwrites."""
        for ours, theirs in zip(self._inputs, inputs, strict=True):
            ours[...] = theirs
        machine.run(self._rows, self._scratch)
        return self._results
