"""A tape while it is being written. Tensors only say where values lie; nothing is computed here."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_neuroflow._accel import machine
from sb3_neuroflow._accel.elementwise import ADD_PRODUCT, AT_LEAST, FEWEST_LANES, PRODUCT, SUM
from sb3_neuroflow._accel.simd import WIDTH

Value = Tensor | float
Axes = Sequence[int] | None  # None and () mean all


class NotRecordableError(Exception):
    """The function does something that a tape cannot. The message names it."""


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Operand(NamedTuple):
    tensor: Tensor
    offset: int
    strides: tuple[int, ...]


class Instruction(NamedTuple):
    code: int
    sizes: tuple[int, ...]
    operands: list[Operand]


def _loops(tensors: Sequence[Tensor]) -> list[tuple[int, tuple[int, ...]]]:
    """The (length, strides) of as few nested loops as cover tensors of one shape, the best to vectorise last."""
    axes = [(n, tuple(t.stride(d) for t in tensors)) for d, n in enumerate(tensors[0].shape) if n != 1]
    loops: list[tuple[int, tuple[int, ...]]] = []
    for n, strides in sorted(axes, key=lambda axis: -max(axis[1])):
        if loops and all(outer == n * inner for outer, inner in zip(loops[-1][1], strides, strict=True)):
            n *= loops.pop()[0]
        loops.append((n, strides))
    loops.sort(
        key=lambda loop: (
            loop[0] >= FEWEST_LANES and max(loop[1]) <= 1 and (loop[0] >= WIDTH or loop[1][0] == 1),
            min(loop[0], WIDTH),
        )
    )
    return [(1, (0,) * len(tensors))] * (3 - len(loops)) + loops


class Program:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        # By storage. Their memory is the tape's to lay out, and holds floats whatever their type.
        self.temporaries: dict[int, Tensor] = {}
        self.one = th.ones((), dtype=th.float32)

    def own(self, tensor: Tensor) -> Tensor:
        self.temporaries[storage_of(tensor)] = tensor
        return tensor

    def owns(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self.temporaries

    def new(self, shape: Sequence[int]) -> Tensor:
        return self.own(th.empty(tuple(shape), dtype=th.float32))

    def _emit_loops(self, code: int, tensors: Sequence[Tensor], loops: list[tuple[int, tuple[int, ...]]]) -> None:
        outer, inner = loops[:-3], loops[-3:]
        for position in itertools.product(*(range(n) for n, _ in outer)):
            offsets = [sum(p * s[i] for p, (_, s) in zip(position, outer, strict=True)) for i in range(len(tensors))]
            operands = [Operand(t, offsets[i], tuple(s[i] for _, s in inner)) for i, t in enumerate(tensors)]
            self.instructions.append(Instruction(code, tuple(n for n, _ in inner), operands))

    def _expand(self, values: Sequence[Value], shape: th.Size) -> list[Tensor]:
        tensors = (
            x if isinstance(x, Tensor) else self.one if x == 1 else th.tensor(x, dtype=th.float32) for x in values
        )
        return [x.expand(shape) for x in tensors]

    def map(self, code: int, out: Tensor, a: Value, b: Value = 1, c: Value = 1) -> Tensor:
        """out = f(a, b, c), where numbers and smaller tensors are broadcast."""
        if out.numel():
            tensors = [out, *self._expand((a, b, c), out.shape)]
            self._emit_loops(code, tensors, _loops(tensors))
        return out

    def copy(self, out: Tensor, source: Value) -> Tensor:
        return self.map(PRODUCT, out, source)

    def dense(self, x: Tensor) -> Tensor:
        return x if x.is_contiguous() else self.copy(self.new(x.shape), x)

    def spread(self, out: Tensor, x: Tensor, dims: Axes) -> Tensor:
        """A reduction's result, seen in the shape of what it reduces."""
        reduced = {d % max(x.ndim, 1) for d in dims} if dims else set(range(x.ndim))
        return out.view([1 if d in reduced else n for d, n in enumerate(x.shape)]).expand(x.shape)

    def sum(self, out: Tensor, x: Tensor, dims: Axes, factor: Value = 1) -> Tensor:
        """out = the sum of x * factor over ``dims``."""
        tensors = [self.spread(self.copy(out, 0), x, dims), *self._expand((x, factor), x.shape)]
        loops = _loops(tensors)
        length, strides = loops[-1]
        if x.numel() and length >= WIDTH and strides[:2] == (0, 1) and strides[2] <= 1:
            self._emit_loops(SUM, tensors, loops)
        else:
            self.map(ADD_PRODUCT, tensors[0], *tensors)
        return out

    def extreme(self, code: int, out: Tensor, x: Tensor, dims: Axes) -> Tensor:
        """out = the largest (AT_LEAST) or smallest (AT_MOST) of x over ``dims``."""
        running = self.spread(self.copy(out, -th.inf if code == AT_LEAST else th.inf), x, dims)
        self.map(code, running, running, x)
        return out

    def matmul(self, out: Tensor, base: Tensor | None, left: Tensor, right: Tensor) -> None:
        """out = base + left @ right, for matrices or batches of them."""
        depth, columns = right.shape[-2:]
        if not depth or not out.numel():
            self.copy(out, 0 if base is None else base)
            return
        if depth == 1:
            self.map(ADD_PRODUCT, out, 0 if base is None else base, left, right)
            return
        if columns == 1 and depth >= WIDTH and right.stride(-2) == 1:
            total = self.sum(self.new(out.shape), left, [-1], right.mT)
            self.map(ADD_PRODUCT, out, total, 0 if base is None else base)
            return
        base = th.zeros(columns, dtype=th.float32) if base is None else base
        if columns > 1 and (out.stride(-1), base.expand(out.shape).stride(-1)) != (1, 1):
            plain = self.copy(self.new(out.shape), base)
            self.matmul(plain, plain, left, right)
            self.copy(out, plain)
            return
        batches = [x if x.ndim == 3 else x[None] for x in (out, base.expand(out.shape), left, right)]
        for matrices in zip(*batches, strict=True):
            operands = [Operand(matrix, 0, (0, *matrix.stride())) for matrix in matrices]
            self.instructions.append(Instruction(machine.MATMUL, (*left.shape[-2:], right.shape[-1]), operands))

    def scan(self, code: int, sizes: tuple[int, ...], tensors: Sequence[Tensor]) -> None:
        """One of the recurrence's kernels, which take dense arrays."""
        self.instructions.append(Instruction(code, sizes, [Operand(self.dense(x), 0, ()) for x in tensors]))
