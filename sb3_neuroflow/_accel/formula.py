"""A cell's step and its slopes, as a loop over (windows, neurons). Both are derived from the cell's torch equation.

The loop's slots in memory are the gates, the state before, the elapsed time, the state after, and its slopes by each
gate and by the state before.
"""

import itertools
import math

import torch as th
from torch import Tensor

from sb3_neuroflow._accel.elementwise import ADD_PRODUCT, N_CODES, PRODUCT
from sb3_neuroflow._accel.loops import Loop, Number, Operation
from sb3_neuroflow._accel.program import NotRecordableError, Program, storage_of
from sb3_neuroflow._accel.recorder import record
from sb3_neuroflow.networks.cells import Step

# A number, the name of a stream, or a code with its three arguments.
Term = float | str | tuple[int, "Term", "Term", "Term"]


def _simplify(code: int, a: Term, b: Term, c: Term) -> Term:
    """Autograd pads with zeros and multiplies by ones, which would take most of the time."""
    if code == ADD_PRODUCT:
        product = _simplify(PRODUCT, b, c, 1.0)
        if 0.0 in (a, product):
            return product if a == 0.0 else a
        if isinstance(product, tuple) and product[0] == PRODUCT and product[3] == 1.0:
            return code, a, product[1], product[2]
    elif code == PRODUCT:
        number = math.prod((x for x in (a, b, c) if isinstance(x, float)), start=1.0)
        factors = [x for x in (a, b, c) if not isinstance(x, float)]
        if number == 0 or not factors:
            return number
        if number == 1 and len(factors) == 1:
            return factors[0]
        a, b, c = [*factors, number, 1.0][:3]
    return code, a, b, c


def _follow(program: Program, known: dict[tuple[int, int], Term]) -> None:
    """Run the program on terms. ``known`` holds the term at each (storage, offset)."""
    for code, sizes, operands in program.instructions:
        if code >= N_CODES:
            raise NotRecordableError("a cell that mixes its neurons")
        for position in itertools.product(*map(range, sizes)):
            places, terms = [], []
            for tensor, offset, strides in operands:
                offset += int(tensor.storage_offset()) + sum(i * s for i, s in zip(position, strides, strict=True))
                places.append((storage_of(tensor), offset))
                terms.append(
                    known.get(places[-1], 0.0) if program.owns(tensor) else float(tensor.as_strided((), (), offset))
                )
            known[places[0]] = _simplify(code, *terms[1:])


def _operations(results: list[Term], inputs: list[str]) -> tuple[Operation, ...]:
    operations: list[Operation] = []
    slots: dict[Term, int] = {name: slot for slot, name in enumerate(inputs)}

    def value_of(term: Term) -> int | Number:
        if isinstance(term, tuple) and term not in slots:
            arguments = tuple(map(value_of, term[1:]))
            slots[term] = len(results) + len(slots)
            operations.append(Operation(term[0], slots[term], arguments))
        return Number(term) if isinstance(term, float) else slots[term]

    copies = [
        Operation(PRODUCT, slot, tuple(map(value_of, (x, 1.0, 1.0)))) for slot, x in enumerate(results, len(inputs))
    ]
    return (*operations, *copies)


def derive(step: Step, n_gates: int, neurons: int, timed: bool, with_slopes: bool) -> Loop:
    """It is worked out for one neuron, and so is only true of a cell that treats all its neurons alike and apart."""

    def stepped(gates: Tensor, state: Tensor, elapsed: Tensor) -> list[Tensor]:
        after = step(gates, state, elapsed if timed else None)
        slopes = th.autograd.grad(after, (gates, state), th.ones_like(after), materialize_grads=True)
        return [after, *slopes][: 3 if with_slopes else 1]

    def places(tensors: list[Tensor]) -> list[tuple[int, int]]:
        return [(storage_of(x), int(entry.storage_offset())) for x in tensors for entry in x.detach()[0]]

    inputs = [th.ones(1, n, dtype=th.float32, requires_grad=i < 2) for i, n in enumerate((n_gates, 1, 1))]
    with th.enable_grad():
        program, results = record(stepped, inputs)
    streams = [*(f"gate {g}" for g in range(n_gates)), "state", "elapsed"]
    known: dict[tuple[int, int], Term] = dict(zip(places(inputs), streams, strict=True))
    with th.no_grad():
        _follow(program, known)
    terms = [known[place] for place in places(results)]
    dense, stored = (neurons, 1), range(len(streams), len(streams) + len(terms))
    strides = [(n_gates * neurons, 1)] * n_gates + [dense, (1, 0)] + [dense] * len(terms)
    return Loop((neurons,), tuple(strides), tuple(stored), _operations(terms, streams))
