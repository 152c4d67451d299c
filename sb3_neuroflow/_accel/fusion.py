"""Joining element-wise passes into loops, so that what lies between them never reaches memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from sb3_neuroflow._accel import machine
from sb3_neuroflow._accel.elementwise import EXP, FEWEST_LANES, SUM
from sb3_neuroflow._accel.loops import Loop, Number, Operation
from sb3_neuroflow._accel.simd import WIDTH
from sb3_neuroflow._accel.steps import Place, Step

SMALLEST = 512  # floats in a pass that may join a loop
# A loop takes milliseconds to compile, which saving fewer passes over a vector than this would hardly ever repay.
LEAST_SAVING = 2000


def _suits_a_loop(step: Step) -> bool:
    if not (step.code < EXP or step.code == SUM) or math.prod(step.sizes) < SMALLEST or step.sizes[-1] < FEWEST_LANES:
        return False
    along = [place.strides[-1] for place in step.places]
    return along[0] == (step.code != SUM) and max(along) <= 1 and _common_axes([step]) is not None


def _along(step: Step, place: Place, units: Sequence[int]) -> Place:
    """With strides for other axes, each of which is given by how many entries one step along it skips."""
    own = [(math.prod(step.sizes[i + 1 :]), place.strides[i]) for i in range(3)]
    strides = (next(stride * (unit // mine) for mine, stride in own if mine <= unit) for unit in units)
    return place._replace(strides=tuple(strides))


def _common_axes(steps: Sequence[Step]) -> list[int] | None:
    """Axes, as ``_along`` takes them, over which these passes can take turns entry by entry, if there are any."""
    total = math.prod(steps[0].sizes)
    units = sorted({math.prod(step.sizes[i:]) for step in steps for i in (1, 2, 3)} - {total}, reverse=True)
    if any(math.prod(step.sizes) != total for step in steps) or any(a % b for a, b in itertools.pairwise(units)):
        return None
    last = steps[-1]  # the others are known to agree with each other
    for step in steps:
        for (i, x), (j, y) in itertools.product(enumerate(step.places), enumerate(last.places)):
            if 0 in (i, j) and x.overlaps(y):
                x, y = _along(step, x, units), _along(last, y, units)
                accumulates = 0 in x.strides  # then only its own pass may see it before the loop has ended
                if x != y or (accumulates and step is not last):
                    return None
    return units


def _chains(steps: Sequence[Step]) -> list[list[Step]]:
    """A pass joins the last one that it must wait for. Small ones run as early as they can, so as not to be that."""
    turns: list[tuple[list[Step], list[Step]]] = [([], [])]  # a chain or one large step, and the small ones after it
    touches = defaultdict[int, list[tuple[tuple[int, bool], Place, bool]]](list)
    for step in steps:
        own = [(place, i < step.n_written) for i, place in enumerate(step.places)]
        awaited = (
            when
            for place, writes in own
            for when, other, wrote in touches[place.storage]
            if (writes or wrote) and place.overlaps(other)
        )
        turn, is_after = max(awaited, default=(0, True))
        chain = turns[turn][0]
        if step.code <= SUM and math.prod(step.sizes) < SMALLEST:
            is_after = True
        elif is_after or not (_suits_a_loop(step) and _suits_a_loop(chain[0]) and _common_axes([*chain, step])):
            turn, is_after = len(turns), False
            turns.append(([], []))
        turns[turn][is_after].append(step)
        for place, writes in own:
            touches[place.storage].append(((turn, is_after), place, writes))
    return [each for chain, small in turns for each in (chain, *([step] for step in small)) if each]


def _repays_compiling(chain: Sequence[Step]) -> bool:
    """A loop saves all passes but one, and the machine's work of starting each line, which is worth about four."""
    vectors, lines = math.prod(chain[0].sizes) / WIDTH, sum(math.prod(step.sizes[:-1]) for step in chain)
    return _suits_a_loop(chain[0]) and vectors * (len(chain) - 1) + 4 * lines >= LEAST_SAVING


def _as_loop(chain: Sequence[Step], unread: Collection[int], one: int) -> Step:
    """:param unread: storages that nothing reads after this chain"""
    units = _common_axes(chain)
    assert units is not None
    units = units if len(units) > 1 else [math.prod(chain[0].sizes), *units]
    rows = [(step.code, [_along(step, place, units) for place in step.places]) for step in chain]
    in_registers, loaded = dict[Place, None](), dict[Place, None]()
    for code, (result, *arguments) in rows:
        loaded |= {x: None for x in arguments if x not in in_registers and x.storage != one}
        in_registers |= {} if code == SUM else {result: None}
    stored = [x for x in in_registers if x.storage not in unread]
    written = [*stored, *(places[0] for code, places in rows if code == SUM)]
    in_memory = dict.fromkeys((*written, *loaded))
    slots = {x: i for i, x in enumerate(in_memory | in_registers)}
    operations = (
        Operation(code, slots[result], tuple(Number(1.0) if x.storage == one else slots[x] for x in arguments))
        for code, (result, *arguments) in rows
    )
    count, *sizes = (a // b for a, b in itertools.pairwise((math.prod(chain[0].sizes), *units)))
    loop = Loop(tuple(sizes), tuple(x.strides for x in in_memory), tuple(range(len(stored))), tuple(operations))
    return Step(machine.LOOP, (count,), tuple(in_memory), len(written), loop)


def fused(steps: Sequence[Step], movable: Collection[int], one: int) -> list[Step]:
    """
    :param movable: the storages whose values are not needed after the program
    :param one: the storage that holds the constant 1
    """
    result, unread = [], set(movable)
    for chain in reversed(_chains(steps)):
        result += [_as_loop(chain, unread, one)] if _repays_compiling(chain) else chain[::-1]
        unread -= {place.storage for step in chain for place in step.places}
    return result[::-1]
