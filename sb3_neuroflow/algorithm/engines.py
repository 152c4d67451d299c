"""Three ways to run a fixed function of tensors: plain torch, a recorded tape, or torch's compiler.

An engine takes the function's inputs and returns its results, as flat lists of NumPy arrays.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch as th
from torch import Tensor

Engine = Callable[..., Sequence[np.ndarray]]
Function = Callable[..., Sequence[Tensor]]
Builder = Callable[[Function, list[Tensor], Sequence[np.ndarray]], Engine]

# Compiling saves about 2 ms an update over plain torch, and takes up to a minute. It never beats the tape.
UPDATES_THAT_REPAY_COMPILING = 30_000


def _tensor(array: np.ndarray) -> Tensor:
    return th.from_numpy(np.ascontiguousarray(array))


@contextmanager
def _undone(state: list[Tensor]) -> Iterator[None]:
    """Tracing runs the function once, and that run must leave no trace."""
    kept = [(tensor.detach(), tensor.detach().clone()) for tensor in state]
    try:
        yield
    finally:
        for tensor, value in kept:
            tensor.copy_(value)


def plain(function: Function, state: list[Tensor], example: Sequence[np.ndarray]) -> Engine:
    device = state[0].device
    return lambda *arrays: [x.numpy(force=True) for x in function(*[_tensor(x).to(device) for x in arrays])]


def taped(function: Function, state: list[Tensor], example: Sequence[np.ndarray], otherwise: Builder = plain) -> Engine:
    from sb3_neuroflow.tape.lowering import NotRecordableError  # imports Numba, which is slow
    from sb3_neuroflow.tape.recorder import Tape

    try:
        with _undone(state):
            return Tape(function, [_tensor(x).clone() for x in example])
    except NotRecordableError:
        return otherwise(function, state, example)  # an activation function that the tape does not know


def has_compiler() -> bool:
    """Whether the C++ compiler that torch would call is there."""
    default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default)) is not None


def compiled(function: Function, state: list[Tensor], example: Sequence[np.ndarray]) -> Engine:
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    print("NeuroFlow is compiling its update. That takes up to a minute, and less once cached.", file=sys.stderr)
    inputs, aliases = [_tensor(x).clone() for x in example], [tensor.detach() for tensor in state]
    with _undone(state):
        # The tracer knows the state's tensors by identity, so the function need not take them.
        graph = make_fx(lambda *tensors: function(*tensors[len(state) :]))(*state, *inputs)
    with th.no_grad():
        options = {"cpp.threads": 1, "size_asserts": False, "compile_threads": 1}
        run = torch._inductor.compile(graph, [*aliases, *inputs], options=options)
    return lambda *arrays: [x.numpy() for x in run(*aliases, *[_tensor(x) for x in arrays])]


class Runner:
    """Builds an engine on first use, and again if someone freezes a parameter or gives it new storage.

    :param state: returns the model's tensors that the function may read or change
    """

    def __init__(self, function: Function, state: Callable[[], list[Tensor]], build: Builder) -> None:
        self._function, self._state, self.build = function, state, build
        self._parameters = [tensor for tensor in state() if isinstance(tensor, th.nn.Parameter)]
        self._built_for: list[tuple[int, bool]] = []

    def __call__(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        parameters = [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters]
        if parameters != self._built_for:
            self.engine, self._built_for = self.build(self._function, self._state(), arrays), parameters
        return self.engine(*arrays)
