"""Running a cell through time."""

from collections.abc import Callable

import torch as th
from torch import Tensor

from sb3_neuroflow.networks.cells import Step

Scan = Callable[[Step, Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]


def torch_scan(
    step: Step, drive: Tensor, recurrent: Tensor, state: Tensor, keep: Tensor, elapsed: Tensor | None
) -> Tensor:
    """The state after each of T steps, (T, B, H). The accelerator has a quicker ``Scan`` that computes the same.

    :param drive: input to the G gates from outside the cell, (T, B, G*H)
    :param recurrent: weights from the state to the gates, (H, G*H)
    :param state: the state before the first step, (B, H)
    :param keep: 0 where the state is reset before a step and 1 elsewhere, (T, B)
    :param elapsed: time since the step before, (T, B); None means 1
    """
    states = []
    for t, drive_t in enumerate(drive):
        state = state * keep[t, :, None]
        state = step(th.addmm(drive_t, state, recurrent), state, None if elapsed is None else elapsed[t, :, None])
        states.append(state)
    return th.stack(states)
