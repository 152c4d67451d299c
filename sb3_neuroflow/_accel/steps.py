"""A program's instructions by the memory that they touch, without unused results and needless copies."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from sb3_neuroflow._accel import machine
from sb3_neuroflow._accel.elementwise import PRODUCT, SUM
from sb3_neuroflow._accel.loops import Loop
from sb3_neuroflow._accel.program import Instruction, Program, storage_of


class Place(NamedTuple):
    storage: int
    offset: int
    strides: tuple[int, ...]
    extent: int  # from the first float that is touched to just past the last

    def overlaps(self, other: Place) -> bool:
        return self.storage == other.storage and -other.extent < other.offset - self.offset < self.extent


class Step(NamedTuple):
    code: int
    sizes: tuple[int, ...]
    places: tuple[Place, ...]
    n_written: int  # the first so many places may be changed
    loop: Loop | None = None


def _extent(sizes: Iterable[int], strides: Iterable[int]) -> int:
    return 1 + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True))


def _as_step(instruction: Instruction) -> Step:
    code, sizes, operands = instruction
    places = tuple(
        Place(
            storage_of(x),
            int(x.storage_offset()) + offset,
            strides,
            _extent(sizes, strides) if code <= SUM else _extent(x.shape, x.stride()),
        )
        for x, offset, strides in operands
    )
    return Step(code, sizes, places, len(places) if code in (machine.SCAN, machine.SCAN_BACKWARD) else 1)


def _without_unused(steps: list[Step], droppable: Collection[int]) -> list[Step]:
    read, kept = set[int](), []
    for step in reversed(steps):
        if any(place.storage in read or place.storage not in droppable for place in step.places[: step.n_written]):
            read.update(place.storage for place in step.places)
            kept.append(step)
    return kept[::-1]


def _without_copies(steps: list[Step], movable: dict[int, int], temporaries: Collection[int], one: int) -> list[Step]:
    """Where a whole temporary ends up being copied into another, it is computed there in the first place."""
    uses = defaultdict(list)
    for i, step in enumerate(steps):
        for place in step.places:
            uses[place.storage].append(i)
    saved = set()
    for i, step in enumerate(steps):
        to, source, *factors = step.places
        is_copy = step.code == PRODUCT and all(x.storage == one for x in factors)
        if not is_copy or to.storage not in temporaries or to.storage == source.storage:
            continue
        size, users = movable.get(source.storage), uses[source.storage]
        if (to.strides, source.extent, math.prod(step.sizes), max(users)) != (source.strides, size, size, i):
            continue
        meanwhile = [steps[j] for j in uses[to.storage] if min(users) <= j < i and j not in saved]
        if not any(to.overlaps(place) for other in meanwhile for place in other.places):
            for j in set(users):
                moved = (
                    x._replace(storage=to.storage, offset=x.offset + to.offset) if x.storage == source.storage else x
                    for x in steps[j].places
                )
                steps[j] = steps[j]._replace(places=tuple(moved))
            uses[to.storage] += users
            saved.add(i)
    return [step for i, step in enumerate(steps) if i not in saved]


def lean_steps(program: Program, movable: dict[int, int]) -> list[Step]:
    """:param movable: the size of each temporary that is neither an input nor a result"""
    steps = _without_unused([_as_step(instruction) for instruction in program.instructions], movable)
    return _without_copies(steps, movable, program.temporaries, storage_of(program.one))
