"""Which windows each update draws."""

import functools
from typing import NamedTuple

from sb3_neuroflow.learning import rule
from sb3_neuroflow.networks.inputs import Sight
from sb3_neuroflow.spaces.actions import Actions
from sb3_neuroflow.spaces.discrete import DiscreteActions

# The memory's windows, as (steps, how many batches' worth). Most are short, and so varied; a few reach far back.
_SHORT, _LONG, _LONGEST = (16, 2), (128, 4), (512, 4)
_TURNS = (_SHORT, _SHORT, _SHORT, _LONG, _SHORT, _SHORT, _SHORT, _LONGEST)
_TURNS_ON_SYMBOLS = (_LONG, _LONG, _LONG, _LONGEST)  # there the values' windows are the memory's short ones


class Draw(NamedTuple):
    span: rule.Span
    windows: int
    from_episode_starts: bool = False


class Plan(NamedTuple):
    values: Draw  # for the actor, the critic and the temperature, at every update
    memory: tuple[Draw | None, ...]  # for the memory's predictions, in turns


def _value_steps(actions: Actions, sight: Sight) -> int:
    """Steps in one window are much alike, so values learn from the shortest windows that serve."""
    if sight is Sight.SYMBOLS:
        return 8  # their gradients go back through the memory
    # A discrete return needs the policy at each step that it follows, and neighbouring steps share that work.
    return 4 if isinstance(actions, DiscreteActions) else 1


@functools.lru_cache(maxsize=16)
def make_plan(
    actions: Actions, sight: Sight, length: int | None, burn_in: int, n_steps: int | None, batch_size: int
) -> Plan:
    """:param length: the model's ``sequence_length``"""
    n_steps = n_steps or rule.default_n_steps(actions, sight)

    def draw(steps: int, batches: int, n_steps: int, from_episode_starts: bool = False) -> Draw:
        return Draw(rule.Span(burn_in, steps, n_steps), -(-batches * batch_size // steps), from_episode_starts)

    if sight is Sight.EXTRACTED:  # nothing is predicted, so these windows are the memory's too
        return Plan(draw(length or 16, 1, n_steps), (None,))
    if length is not None:
        steps = length if sight is Sight.SYMBOLS else min(length, _value_steps(actions, sight))
        return Plan(draw(steps, 1, n_steps), (draw(length, 1, 1),))
    # Twice the rows at every other update cost less than the same rows at each.
    lengths = _TURNS_ON_SYMBOLS if sight is Sight.SYMBOLS else _TURNS
    turns = [each for turn in lengths for each in (draw(*turn, 1, from_episode_starts=turn != _SHORT), None)]
    return Plan(draw(_value_steps(actions, sight), 1, n_steps), tuple(turns))
