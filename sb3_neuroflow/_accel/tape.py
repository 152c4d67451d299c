"""A recorded program with its memory laid out, ready to be replayed."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch as th
from torch import Tensor

from sb3_neuroflow._accel import loops, machine
from sb3_neuroflow._accel.elementwise import SUM
from sb3_neuroflow._accel.fusion import fused
from sb3_neuroflow._accel.matmul import SCRATCH
from sb3_neuroflow._accel.program import NotRecordableError, storage_of
from sb3_neuroflow._accel.recorder import record
from sb3_neuroflow._accel.simd import WIDTH
from sb3_neuroflow._accel.steps import Step, lean_steps

_LARGEST_EXACT_INTEGER = 2**24  # in float32


def _storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _can_overwrite(step: Step, old: int, new: int) -> bool:
    """Whether each entry of the old storage is read just before the new one's entry at the same place is written."""
    layouts = {place[1:] for place in step.places if place.storage in (old, new)}
    is_written = any(place.storage == old for place in step.places[: step.n_written])
    return (step.code < SUM or step.code == machine.LOOP) and len(layouts) == 1 and not is_written


def _lowest_gap(taken: Iterable[tuple[int, int]], size: int) -> int:
    offset = SCRATCH
    for start, end in sorted(taken):
        if start - offset >= size:
            break
        offset = end
    return offset


def _share_memory(steps: list[Step], sizes: dict[int, int], pinned: Sequence[int]) -> dict[int, int]:
    """An offset for each temporary. Reusing the room of dead ones keeps the work in the CPU's cache."""
    # One extra vector keeps equal-sized blocks from competing for the same cache sets.
    blocks = {x: -(-size // WIDTH) * WIDTH + WIDTH for x, size in sizes.items()}
    last_use = {x.storage: i for i, step in enumerate(steps) for x in step.places} | dict.fromkeys(pinned, len(steps))
    offsets, living = dict[int, int](), dict[int, tuple[int, int]]()

    def place(storage: int, offset: int | None = None) -> None:
        offsets[storage] = start = offset or _lowest_gap(living.values(), blocks[storage])
        living[storage] = start, start + blocks[storage]

    for storage in dict.fromkeys(pinned):
        place(storage)
    for i, step in enumerate(steps):
        used = dict.fromkeys(x.storage for x in step.places if x.storage in sizes)
        for new in [x for x in used if x not in offsets]:
            dying = (x for x in used if x in living and last_use[x] == i and blocks[x] == blocks[new])
            old = next((x for x in dying if _can_overwrite(step, x, new)), None)
            place(new, None if old is None else living.pop(old)[0])
        for storage in used:
            if last_use[storage] == i:
                living.pop(storage, None)
    return offsets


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
        movable = {storage: size for storage, size in sizes.items() if storage not in pinned}
        steps = fused(lean_steps(program, movable), movable, storage_of(program.one))
        offsets = _share_memory(steps, sizes, pinned)
        size = max((offset + sizes[storage] + WIDTH for storage, offset in offsets.items()), default=SCRATCH)
        memory = th.zeros(size, dtype=th.float32)
        self._scratch, self._keep_alive = memory.data_ptr() // 4, list[object]([memory])
        self.outside: list[Tensor] = []
        found = {storage_of(x.tensor): x.tensor for step in program.instructions for x in step.operands}
        addresses = {storage: self._hold(x) for storage, x in found.items() if storage not in sizes}
        addresses |= {storage: self._scratch + offset for storage, offset in offsets.items()}
        rows = [self._row(step, addresses) for step in steps]
        self._rows = np.array([row + [0] * (machine.ROW_LENGTH - len(row)) for row in rows], np.int64)
        self._rows = self._rows.reshape(-1, machine.ROW_LENGTH)

        def view(x: Tensor) -> np.ndarray:
            return memory.as_strided(x.shape, x.stride(), offsets[storage_of(x)] + x.storage_offset()).numpy()

        self._inputs, self._results = [view(x) for x in example], [view(x) for x in results]

    def _row(self, step: Step, addresses: dict[int, int]) -> list[int]:
        if step.loop is None:
            return [
                step.code,
                *step.sizes,
                *(n for x in step.places for n in (addresses[x.storage] + x.offset, *x.strides)),
            ]
        table = np.array([addresses[x.storage] + x.offset for x in step.places], np.int64)
        self._keep_alive.append(table)
        return [step.code, loops.compiled(step.loop), *step.sizes, table.ctypes.data]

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
