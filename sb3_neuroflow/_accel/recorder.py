"""Running a function of tensors once, and turning the operations that it makes into a program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch as th
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_neuroflow._accel.lowering import ARITHMETIC, DECOMPOSED, RULES
from sb3_neuroflow._accel.program import NotRecordableError, Program

_ESCAPES = {Tensor.numpy, Tensor.tolist, Tensor.__array__}  # they hand values to Python without an operation


class _Call(NamedTuple):
    name: str
    result: Tensor | Sequence[Tensor]
    args: Sequence[object]
    kwargs: Mapping[str, object]


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []  # also keeps each tensor, and so its address, alive

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name.removesuffix("_") in DECOMPOSED:
            plain = getattr(th.ops.aten, name[:-1]).default if name.endswith("_") else func
            with self:
                result = decomposition_table[plain](*args, **kwargs)
                return result if plain is func else args[0].copy_(result)
        with self:  # autograd has already taken such operations apart, except within a decomposition
            result = func.decompose(*args, **kwargs) if func._can_decompose() else NotImplemented
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        if not func.is_view and name != "_unsafe_view":
            self.calls.append(_Call(name, result, args, kwargs))
        return result


class _Escapes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if func in _ESCAPES:
            self.found.append(f"Tensor.{func.__name__}()")
        return func(*args, **kwargs or {})


def _lower(program: Program, call: _Call) -> None:
    name, in_place = call.name.removesuffix("_"), call.name.endswith("_")
    if name not in RULES:
        raise NotRecordableError("Tensor.item()" if name == "_local_scalar_dense" else f"the operation {call.name}")
    for result in [call.result] if isinstance(call.result, Tensor) else call.result:
        is_float = name in ARITHMETIC or result.is_floating_point() or (in_place and not program.owns(result))
        if is_float and result.dtype != th.float32:
            raise NotRecordableError(f"the operation {call.name} on {result.dtype}")
        if not in_place:
            program.own(result)
    try:
        RULES[name](program, call.result, *call.args, **call.kwargs)
    except TypeError as error:  # an argument that the rule does not take
        raise NotRecordableError(f"this form of the operation {call.name}") from error


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> tuple[Program, list[Tensor]]:
    """The program that does what ``function(*inputs)`` does, and the tensors in which it leaves the results."""
    with _Operations() as operations, _Escapes() as escapes:
        results = function(*inputs)
    if escapes.found:
        raise NotRecordableError(escapes.found[0])
    program = Program()
    for tensor in inputs:
        program.own(tensor)
    with th.no_grad():
        for call in operations.calls:
            _lower(program, call)
        if any(tensor.dtype != th.float32 for tensor in results):
            raise NotRecordableError("a result that is not float32")
        return program, [x if program.owns(x) else program.copy(program.new(x.shape), x) for x in results]
