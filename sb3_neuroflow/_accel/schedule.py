"""Making a program cheaper without changing what it computes.

Unused results are dropped, and copies are saved by computing in place. Neighbouring passes over large arrays become a
*group*, which takes its arrays a piece at a time, so that each piece stays in the first-level cache for all passes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from sb3_neuroflow._accel import machine
from sb3_neuroflow._accel.elementwise import PRODUCT
from sb3_neuroflow._accel.program import Instruction, storage_of
from sb3_neuroflow._accel.simd import WIDTH

_PIECE = 1024  # floats
_SMALL = 2048  # a pass over fewer floats is not worth a group, and may move past one


class Place(NamedTuple):
    storage: int
    offset: int
    strides: tuple[int, ...]
    extent: int  # from the first float that is touched to just past the last

    def overlaps(self, other: "Place") -> bool:
        return self.storage == other.storage and -self.extent < self.offset - other.offset < other.extent


class Step(NamedTuple):
    code: int
    sizes: tuple[int, ...]
    places: tuple[Place, ...]
    is_copy: bool = False

    @property
    def written(self) -> tuple[Place, ...]:
        return self.places if self.code >= machine.SCAN else self.places[:1]

    def conflicts(self, other: "Step") -> bool:
        pairs = (self.written, other.places), (other.written, self.places)
        return any(x.overlaps(y) for written, touched in pairs for x in written for y in touched)


class Group(NamedTuple):
    """Steps that take ``pieces`` in turns. A ``local`` storage is used nowhere else, and needs room for one piece."""

    steps: list[Step]
    rest: list[Step]  # for what the whole pieces leave over
    pieces: int
    local: dict[int, int]


def _extent(sizes: Iterable[int], strides: Iterable[int]) -> int:
    return 1 + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True))


def _as_step(instruction: Instruction, ones: Collection[int]) -> Step:
    code, sizes, operands = instruction
    places = tuple(
        Place(
            storage_of(x),
            int(x.storage_offset()) + offset,
            strides,
            _extent(sizes, strides) if code <= machine.SUM else _extent(x.shape, x.stride()),
        )
        for x, offset, strides in operands
    )
    return Step(code, sizes, places, code == PRODUCT and all(place.storage in ones for place in places[2:]))


def _without_unused(steps: list[Step], droppable: Collection[int]) -> list[Step]:
    read, kept = set[int](), []
    for step in reversed(steps):
        if any(place.storage in read or place.storage not in droppable for place in step.written):
            read.update(place.storage for place in step.places)
            kept.append(step)
    return kept[::-1]


def _without_copies(steps: list[Step], movable: dict[int, int], temporaries: Collection[int]) -> list[Step]:
    """Where a whole temporary ends up being copied into another, it is computed there in the first place."""
    uses = defaultdict(list)
    for i, step in enumerate(steps):
        for place in step.places:
            uses[place.storage].append(i)
    saved = set()
    for i, step in enumerate(steps):
        to, source = steps[i].places[:2] if step.is_copy else (None, None)
        if to is None or source is None or to.storage not in temporaries or to.storage == source.storage:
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


def _outer(step: Step) -> int:
    """The axis along which a pass is cut into pieces."""
    return 1 if step.sizes[1] > 1 else 2


def _sliced(step: Step, units: int) -> list[tuple[int, int]]:
    """For each place, how far it moves with one of the group's units, and how far it reaches within one."""
    axis = _outer(step)
    share = step.sizes[axis] // units
    sizes = (*step.sizes[:axis], share, *step.sizes[axis + 1 :])
    return [(share * place.strides[axis], _extent(sizes, place.strides)) for place in step.places]


def _units(steps: list[Step]) -> int:
    """The number of slices into which all these passes divide without a slice touching another's results; or 0."""
    if any(
        step.code > machine.SUM or step.sizes[0] > 1 or (step.code, _outer(step)) == (machine.SUM, 2) for step in steps
    ):
        return 0
    units = math.gcd(*(step.sizes[_outer(step)] for step in steps))
    if units < 2 * WIDTH or max(math.prod(step.sizes) for step in steps) > units * _PIECE // 4:
        return 0
    touches = [
        (i, x, *cut) for i, step in enumerate(steps) for x, cut in zip(step.places, _sliced(step, units), strict=True)
    ]
    for written in {step.places[0] for step in steps}:
        near = [touch for touch in touches if touch[1].overlaps(written)]
        reach = max(x.offset + extent for _, x, _, extent in near) - min(x.offset for _, x, _, _ in near)
        advances = {advance for _, _, advance, _ in near}
        if len({touch[0] for touch in near}) > 1 and (len(advances) > 1 or reach > min(advances)):
            return 0
    return units


def _gathered(steps: list[Step]) -> list[list[Step]]:
    groups, growing = list[list[Step]](), list[Step]()
    for step in steps:
        is_small = step.code <= machine.SUM and math.prod(step.sizes) < _SMALL
        if growing and is_small and not any(map(step.conflicts, growing)):
            groups.append([step])
        elif growing and _units([*growing, step]):
            growing.append(step)
        else:
            groups += [growing] if growing else []
            growing = [step] if not is_small and _units([step]) else []
            groups += [] if growing else [[step]]
    return groups + ([growing] if growing else [])


def _in_pieces(steps: list[Step], private: Collection[int]) -> Group:
    if len(steps) == 1:
        return Group(steps, [], 0, {})
    units = _units(steps)
    piece = max(_PIECE * units // max(math.prod(step.sizes) for step in steps) // WIDTH, 1) * WIDTH
    pieces, left_over = divmod(units, piece)
    cuts: dict[int, set[tuple[int, int]]] = defaultdict(set)
    for step in steps:
        for place, (advance, extent) in zip(step.places, _sliced(step, units), strict=True):
            cuts[place.storage].add((advance, place.offset + extent))
    local = {
        storage: piece * min(seen)[0]
        for storage, seen in cuts.items()
        if storage in private and all(reach <= advance == min(seen)[0] for advance, reach in seen)
    }

    def part(step: Step, first: int, count: int) -> Step:
        axis, places = _outer(step), []
        for place, (advance, _) in zip(step.places, _sliced(step, units), strict=True):
            jump = 0 if place.storage in local else piece * advance
            places.append(place._replace(offset=place.offset + first * jump, strides=(jump, *place.strides[1:])))
        sizes = (*step.sizes[:axis], step.sizes[axis] // units * count, *step.sizes[axis + 1 :])
        return step._replace(sizes=sizes, places=tuple(places))

    rest = [part(step, pieces, left_over) for step in steps if left_over]
    return Group([part(step, 0, piece) for step in steps], rest, pieces, local)


def schedule(
    instructions: list[Instruction], temporaries: dict[int, int], pinned: Collection[int], ones: Collection[int]
) -> list[Group]:
    """
    :param temporaries: the size of each storage that the program owns
    :param pinned: those among them that hold its inputs and results
    :param ones: the storages that hold the constant 1
    """
    movable = {storage: size for storage, size in temporaries.items() if storage not in pinned}
    steps = _without_unused([_as_step(instruction, ones) for instruction in instructions], movable)
    groups = _gathered(_without_copies(steps, movable, temporaries))
    users = Counter(storage for group in groups for storage in {x.storage for step in group for x in step.places})
    private = {storage for storage in movable if users[storage] == 1}
    return [_in_pieces(group, private) for group in groups]
