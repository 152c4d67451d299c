"""The one door to the accelerator. Whatever it cannot do, or if it is missing, runs on plain torch."""

import functools
import importlib.util
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch as th
from threadpoolctl import ThreadpoolController
from torch import Tensor

from sb3_neuroflow.arrays import to_numpy, to_tensor
from sb3_neuroflow.networks.scan import Scan, torch_scan
from sb3_neuroflow.watch import Derived, Watch

Engine = Callable[..., Sequence[np.ndarray]]

# A recording may differ from torch by this share of what the function changes, which is what rounding can do to Adam.
_TOLERANCE = 0.02
_ROUNDING = 2e-6
_thread_pools = functools.cache(ThreadpoolController)  # finding them takes milliseconds


@functools.cache
def why_unavailable() -> str | None:
    if importlib.util.find_spec("sb3_neuroflow._accel") is None:
        return "a missing accelerator (the folder sb3_neuroflow/_accel)"
    import numba  # slow, and acting does not need it

    return "NUMBA_DISABLE_JIT" if numba.config.DISABLE_JIT else None  # type: ignore[attr-defined]


def best_scan(fast: bool) -> Scan:
    if not fast or why_unavailable():
        return torch_scan
    from sb3_neuroflow._accel.scan import kernel_scan

    return kernel_scan


@functools.cache
def compiled[Function: Callable[..., object]](function: Function, fast: bool) -> Function:
    """A function of loops over NumPy arrays, as machine code if possible."""
    if not fast or why_unavailable():
        return function
    from sb3_neuroflow._accel.jit import kernel

    return kernel(function, check_bounds=True)


@contextmanager
def limited_threads(keep_torch_threads: bool) -> Iterator[None]:
    """Products this small get slower with more threads, and much slower beside another run."""
    threads = th.get_num_threads()
    try:
        with _thread_pools().limit(limits=1, user_api="blas"):
            th.set_num_threads(threads if keep_torch_threads else 1)
            yield
    finally:
        th.set_num_threads(threads)


class Job(Protocol):
    """A fixed sequence of tensor operations, with all that varies passed in."""

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def places(self) -> list[Collection[object]]:
        """Live views of everything that it reads besides its inputs, for a ``Watch``. Tensors among them may change."""

    def obstacle(self) -> str | None:
        """What a recording would miss, such as a hook, if there is anything."""


def _agree(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], starts: Sequence[np.ndarray | float]) -> bool:
    def length(x: np.ndarray) -> float:
        return float(np.linalg.norm(np.nan_to_num(x, posinf=0, neginf=0).astype(np.float64)))

    def distance(x: np.ndarray, y: np.ndarray, is_weights: bool) -> float:
        # Adam takes a whole step on a gradient that is mere rounding, so a few weights may differ. Its means may not.
        return length(np.sort(np.abs(x - y), None)[: x.size - is_weights * (x.size // 100)])

    with np.errstate(all="ignore"):
        return all(
            distance(x, y, isinstance(start, np.ndarray))
            <= _TOLERANCE * length(y - start) + _ROUNDING * (length(y) + y.size**0.5)
            and np.array_equal(np.isfinite(x), np.isfinite(y))
            for x, y, start in zip(ours, theirs, starts, strict=True)
        )


class Runner:
    """Runs a job on NumPy arrays: from a tape that has been checked, or else on torch.

    Its owner keeps a ``Watch`` on the job's places, and makes a new runner when they change.

    :param fast: False for plain torch
    :param on_obstacle: told what keeps the job off the tape
    """

    def __init__(self, job: Job, fast: bool, on_obstacle: Callable[[str], None]) -> None:
        self._job, self._fast, self._on_obstacle = job, fast, on_obstacle
        self._engine = Derived(Runner._build)
        self._example: Sequence[np.ndarray] = ()

    def engine(self, example: Sequence[np.ndarray]) -> Engine:
        """What to call with arrays shaped like these. It is valid until someone else touches the model."""
        self._example = example
        return self._engine.of(self)

    def _build(self) -> tuple[Engine, Watch]:
        places = self._job.places()
        state = list({id(x): x for place in places for x in place if isinstance(x, Tensor)}.values())
        device = next(x.device for x in state if isinstance(x, th.nn.Parameter))
        if self._fast:
            outcome = self._job.obstacle() or why_unavailable() or self._record(state)
            if not isinstance(outcome, str):
                owned = {x.untyped_storage().data_ptr() for x in state}
                return outcome[0], Watch([[x for x in outcome[1] if x.data_ptr() not in owned]])
            self._on_obstacle(outcome)
        return functools.partial(_on_torch, self._job, best_scan(self._fast), device), Watch([])

    def _record(self, state: list[Tensor]) -> tuple[Engine, list[Tensor]] | str:
        """A tape that agrees with plain torch on the example, and the tensors it points to; or why there is none."""
        from sb3_neuroflow._accel.program import NotRecordableError
        from sb3_neuroflow._accel.tape import Tape

        job, example, cpu = self._job, self._example, th.device("cpu")
        try:
            with _undone(state) as before:
                tape = Tape(lambda *inputs: job(best_scan(True), inputs), [to_tensor(x, cpu) for x in example])
        except NotRecordableError as error:
            return str(error)
        outcomes = []
        for engine in (tape, functools.partial(_on_torch, job, torch_scan, cpu)):
            with _undone(state):
                outcomes.append([x.copy() for x in (*engine(*example), *map(to_numpy, state))])
        # Only weights are judged by their change. An optimiser's averages may by chance hardly move.
        starts = [start if isinstance(x, th.nn.Parameter) else 0.0 for x, start in zip(state, before, strict=True)]
        if not _agree(outcomes[0], outcomes[1], [0.0] * (len(outcomes[0]) - len(state)) + starts):
            return "a recording whose results differ from torch's"
        return tape, tape.outside


def _on_torch(job: Job, scan: Scan, device: th.device, *arrays: np.ndarray) -> list[np.ndarray]:
    return [to_numpy(x) for x in job(scan, [to_tensor(x, device) for x in arrays])]


@contextmanager
def _undone(state: list[Tensor]) -> Iterator[list[np.ndarray]]:
    """A trial run must leave no trace in the model or in torch's generator."""
    kept = [to_numpy(tensor).copy() for tensor in state]
    try:
        with th.random.fork_rng([]):
            yield kept
    finally:
        for tensor, values in zip(state, kept, strict=True):
            to_numpy(tensor)[...] = values
