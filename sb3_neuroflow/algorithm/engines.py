"""Three ways to run the one update: plain torch, a recorded tape, or torch's compiler.

An engine is a function from the update's inputs to its results, as flat lists of NumPy arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch as th
from torch import Tensor

from sb3_neuroflow.algorithm.update import Update

Engine = Callable[..., Sequence[np.ndarray]]


def plain(update: Update) -> Engine:
    device = update.policy.device
    return lambda *arrays: [x.numpy(force=True) for x in update(*[th.from_numpy(x).to(device) for x in arrays])]


@contextmanager
def _undone(update: Update) -> Iterator[None]:
    """Tracing runs the update once, and that run must leave no trace."""
    kept = [(tensor.detach(), tensor.detach().clone()) for tensor in update.state()]
    try:
        yield
    finally:
        for tensor, value in kept:
            tensor.copy_(value)


def taped(update: Update, example: Sequence[np.ndarray]) -> Engine:
    from sb3_neuroflow.tape.lowering import NotRecordableError  # imports Numba, which is slow
    from sb3_neuroflow.tape.recorder import Tape

    try:
        with _undone(update):
            return Tape(update, [th.tensor(x) for x in example])
    except NotRecordableError:
        return plain(update)  # an activation function that the tape does not know


def compiled(update: Update, example: Sequence[np.ndarray]) -> Engine:
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    state, inputs = update.state(), [th.tensor(x) for x in example]

    def function(*tensors: Tensor) -> list[Tensor]:
        return update(*tensors[len(state) :])  # the tracer knows the state's tensors by identity

    with _undone(update):
        graph = make_fx(function)(*state, *inputs)
    state = [tensor.detach() for tensor in state]
    with th.no_grad():
        run = torch._inductor.compile(graph, [*state, *inputs], options={"cpp.threads": 1, "size_asserts": False})
    return lambda *arrays: [x.numpy() for x in run(*state, *map(th.from_numpy, arrays))]
