"""The recurrent cells. Each file in this folder defines one ``CELL``, and the file's name is its ``cell=`` option.

A cell's equation is written once, with the operations of ``sb3_neuroflow.arrays``. Acting, training, its gradients,
the fast path and exports are all derived from it.
"""

import pkgutil
from collections.abc import Callable, Hashable
from importlib import import_module
from typing import NamedTuple, Protocol

from torch import Tensor

from sb3_neuroflow.arrays import Array


class Step(Hashable, Protocol):
    def __call__(self, gates: Array, state: Array, elapsed: Array | None) -> Array:
        """The next state.

        :param gates: the summed synaptic input of each gate, side by side, (..., gates * neurons)
        :param state: (..., neurons)
        :param elapsed: the time since the step before, (..., 1); None means 1
        """


class Cell(NamedTuple):
    step: Step
    gates: tuple[str, ...]  # the first is the rate
    gains: tuple[float, ...]  # the spread of each gate's input at the start
    initial_biases: Callable[[int], Tensor]  # of all gates, given the number of neurons
    time_constant: Callable[[Tensor], Tensor]  # from the rate gate's input
    onset: float = 0.0  # added to the rate gate's input at an episode's first step
    only_driven: tuple[str, ...] = ()  # gates that do not hear the state
    only_recurrent: tuple[str, ...] = ()  # gates that hear nothing else


CELLS: dict[str, Cell] = {
    module.name: import_module(f"{__name__}.{module.name}").CELL for module in pkgutil.iter_modules(__path__)
}
