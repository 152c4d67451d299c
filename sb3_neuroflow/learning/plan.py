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
RECENCY = 3.0  # for Box actions: the newest eighth of the steps gets half of the draws


class Draw(NamedTuple):
    span: rule.Span
    windows: int
    from_episode_starts: bool = False
    terms: rule.Terms = rule.Terms()


class Plan(NamedTuple):
    values: Draw  # for the actor, the critic and the temperature, at every update
    memory: tuple[Draw | None, ...]  # for the memory's predictions, in turns
    recency: float  # how strongly the values' windows favour recent steps; 1 is not at all


def _value_steps(actions: Actions, sight: Sight) -> int:
    """Steps in one window are much alike, so values learn from the shortest windows that serve."""
    if sight is Sight.SYMBOLS:
        return 8  # their gradients go back through the memory
    # A discrete return needs the policy at each step that it follows, and neighbouring steps share that work.
    return 4 if isinstance(actions, DiscreteActions) else 1


@functools.lru_cache(maxsize=16)
def make_plan(
    actions: Actions,
    sight: Sight,
    length: int | None,
    burn_in: int,
    n_steps: int | None,
    batch_size: int,
    terms: rule.Terms,
) -> Plan:
    """:param length: the model's ``sequence_length``"""
    n_steps = n_steps or rule.default_n_steps(actions, sight)
    # A policy that imitated mostly its own newest steps would drift away from the logs.
    recency = 1.0 if isinstance(actions, DiscreteActions) or terms.imitation else RECENCY

    def draw(steps: int, batches: int, n_steps: int, from_episode_starts: bool = False) -> Draw:
        return Draw(rule.Span(burn_in, steps, n_steps), -(-batches * batch_size // steps), from_episode_starts)

    def values(steps: int) -> Draw:
        return draw(steps, 1, n_steps)._replace(terms=terms)

    if sight is Sight.EXTRACTED:  # nothing is predicted, so these windows are the memory's too
        return Plan(values(length or 16), (None,), recency)
    if length is not None:
        steps = length if sight is Sight.SYMBOLS else min(length, _value_steps(actions, sight))
        return Plan(values(steps), (draw(length, 1, 1),), recency)
    # Twice the rows at every other update cost less than the same rows at each.
    lengths = _TURNS_ON_SYMBOLS if sight is Sight.SYMBOLS else _TURNS
    turns = [each for turn in lengths for each in (draw(*turn, 1, from_episode_starts=turn != _SHORT), None)]
    return Plan(values(_value_steps(actions, sight)), tuple(turns), recency)
