"""A recorded program with its memory laid out, ready to be replayed."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch as th
from torch import Tensor

from sb3_neuroflow._accel import machine
from sb3_neuroflow._accel.matmul import SCRATCH
from sb3_neuroflow._accel.program import Instruction, NotRecordableError, Program, storage_of
from sb3_neuroflow._accel.recorder import record
from sb3_neuroflow._accel.simd import WIDTH

_LARGEST_EXACT_INTEGER = 2**24  # in float32


def _storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _can_overwrite(step: Instruction, storage: int) -> bool:
    """Whether each entry of that storage is read just before the result's entry at the same place is written."""
    layouts = {
        (operand.tensor.storage_offset() + operand.offset, operand.strides)
        for operand in step.operands
        if operand is step.operands[0] or storage_of(operand.tensor) == storage
    }
    return step.code < machine.SUM and len(layouts) == 1


def _share_memory(program: Program, pinned: Sequence[Tensor]) -> tuple[dict[int, int], int]:
    """An offset for each temporary, and the total size. Reusing dead ones keeps the work in the CPU's cache."""
    # One extra vector keeps equal-sized blocks from competing for the same cache sets.
    sizes = {storage_of(x): -(-_storage_size(x) // WIDTH) * WIDTH + WIDTH for x in program.temporaries.values()}
    uses = [{storage_of(operand.tensor) for operand in step.operands} & sizes.keys() for step in program.instructions]
    last_use = {storage: i for i, used in enumerate(uses) for storage in used}
    offsets, total = {}, SCRATCH
    for storage in dict.fromkeys(map(storage_of, pinned)):
        offsets[storage], total, last_use[storage] = total, total + sizes[storage], -1
    free: dict[int, list[int]] = defaultdict(list)
    for i, (step, used) in enumerate(zip(program.instructions, uses, strict=True)):
        dying = sorted((storage for storage in used if last_use[storage] == i), key=lambda s: offsets.get(s, -1))
        for storage in dict.fromkeys(storage_of(operand.tensor) for operand in step.operands):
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

    Float tensors that the function finds elsewhere, such as weights, are read and changed where they lie, and are
    listed in ``outside``. Any others count as constants. The function's path must not depend on the values.

    :raises NotRecordableError: if the function does something that a tape cannot
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], example: Sequence[Tensor]) -> None:
        program, results = record(function, example)
        offsets, size = _share_memory(program, [*example, *results])
        memory = th.zeros(size, dtype=th.float32)
        self._scratch, self._keep_alive = memory.data_ptr() // 4, [memory]
        self.outside: list[Tensor] = []
        addresses = {storage: self._scratch + offset for storage, offset in offsets.items()}
        self._rows = np.zeros((len(program.instructions), machine.ROW_LENGTH), np.int64)
        for row, (code, sizes, operands) in zip(self._rows, program.instructions, strict=True):
            numbers = [code, *sizes]
            for tensor, offset, strides in operands:
                if storage_of(tensor) not in addresses:
                    addresses[storage_of(tensor)] = self._hold(tensor)
                numbers += [addresses[storage_of(tensor)] + int(tensor.storage_offset()) + offset, *strides]
            row[: len(numbers)] = numbers

        def view(x: Tensor) -> np.ndarray:
            return memory.as_strided(x.shape, x.stride(), offsets[storage_of(x)] + x.storage_offset()).numpy()

        self._inputs, self._results = [view(x) for x in example], [view(x) for x in results]

    def _hold(self, tensor: Tensor) -> int:
        whole = th.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())  # no autograd graph hangs on this
        if tensor.dtype != th.float32:
            if not whole.is_floating_point() and (whole.long().abs() >= _LARGEST_EXACT_INTEGER).any():
                raise NotRecordableError("an integer that float32 cannot hold")
            whole = whole.float()
        elif len(whole) > 1:  # nearly all single numbers are the program's own
            self.outside.append(whole)
        self._keep_alive.append(whole)
        return whole.data_ptr() // 4

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The results are views that the next call overwrites."""
        for ours, theirs in zip(self._inputs, inputs, strict=True):
            ours[...] = theirs
        machine.run(self._rows, self._scratch)
        return self._results
