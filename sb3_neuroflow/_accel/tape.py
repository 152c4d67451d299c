"""A recorded program with its memory laid out, ready to be replayed."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch as th
from torch import Tensor

from sb3_neuroflow._accel import machine
from sb3_neuroflow._accel.matmul import SCRATCH
from sb3_neuroflow._accel.program import NotRecordableError, storage_of
from sb3_neuroflow._accel.recorder import record
from sb3_neuroflow._accel.schedule import Group, Step, schedule
from sb3_neuroflow._accel.simd import WIDTH

_LARGEST_EXACT_INTEGER = 2**24  # in float32


def _storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _can_overwrite(step: Step, storage: int) -> bool:
    """Whether each entry of that storage is read just before the result's entry at the same place is written."""
    layouts = {place[1:] for place in step.places if place is step.places[0] or place.storage == storage}
    return step.code < machine.SUM and len(layouts) == 1


def _share_memory(groups: list[Group], sizes: dict[int, int], pinned: Sequence[int]) -> tuple[dict[int, int], int]:
    """An offset for each temporary, and the total size. Reusing dead ones keeps the work in the CPU's cache."""
    local = {storage: size for group in groups for storage, size in group.local.items()}
    # One extra vector keeps equal-sized blocks from competing for the same cache sets.
    blocks = {x: (-(-size // WIDTH) * WIDTH + WIDTH, x in local) for x, size in (sizes | local).items()}
    steps, last_use = list[tuple[Step, bool]](), dict[int, int]()
    for group in groups:
        end = len(steps) + len(group.steps) - 1  # all else that a group uses is in use until its last piece
        for step in group.steps:
            last_use |= {
                x.storage: len(steps) if x.storage in local else end for x in step.places if x.storage in sizes
            }
            steps.append((step, len(group.steps) > 1))
    offsets, total = {}, SCRATCH
    for storage in dict.fromkeys(pinned):
        offsets[storage], total, last_use[storage] = total, total + blocks[storage][0], -1
    free, deaths = defaultdict[tuple[int, bool], list[int]](list), defaultdict[int, list[int]](list)
    for storage, i in last_use.items():
        deaths[i].append(storage)
    for i, (step, grouped) in enumerate(steps):
        for storage in dict.fromkeys(x.storage for x in step.places if x.storage in sizes and x.storage not in offsets):
            block = blocks[storage]
            donors = [x for x in deaths[i] if x in offsets and blocks[x] == block and _can_overwrite(step, x)]
            if donors and grouped == (storage in local) and storage == step.places[0].storage:
                offsets[storage] = offsets[donors[0]]
                deaths[i].remove(donors[0])
            elif free[block]:
                offsets[storage] = free[block].pop()
            else:
                offsets[storage], total = total, total + block[0]
        for storage in deaths[i]:
            free[blocks[storage]].append(offsets[storage])
    return offsets, total


class Tape:
    """Calls ``function(*example)`` once, then does the same for other inputs of the same shapes.

    Float tensors that the function finds elsewhere, such as weights, are read and changed where they lie, and are
    listed in ``outside``. Any others count as constants. The function's path must not depend on the values.

    :raises NotRecordableError: if the function does something that a tape cannot
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], example: Sequence[Tensor]) -> None:
        program, results = record(function, example)
        sizes = {storage: _storage_size(x) for storage, x in program.temporaries.items()}
        pinned = [storage_of(x) for x in (*example, *results)]
        groups = schedule(program.instructions, sizes, pinned, [storage_of(program.one)])
        offsets, size = _share_memory(groups, sizes, pinned)
        memory = th.zeros(size, dtype=th.float32)
        self._scratch, self._keep_alive = memory.data_ptr() // 4, [memory]
        self.outside: list[Tensor] = []
        found = {storage_of(x.tensor): x.tensor for step in program.instructions for x in step.operands}
        addresses = {storage: self._hold(x) for storage, x in found.items() if storage not in sizes}
        addresses |= {storage: self._scratch + offset for storage, offset in offsets.items()}
        rows = []
        for group in groups:
            rows += [[machine.GROUP, len(group.steps), group.pieces]] * (len(group.steps) > 1)
            for code, lengths, places, _ in (*group.steps, *group.rest):
                rows.append(
                    [code, *lengths, *(n for x in places for n in (addresses[x.storage] + x.offset, *x.strides))]
                )
        self._rows = np.array([row + [0] * (machine.ROW_LENGTH - len(row)) for row in rows], np.int64)
        self._rows = self._rows.reshape(-1, machine.ROW_LENGTH)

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
