"""Integral action. A *level* is a slow average of one entry of the executed action, and the actor acts relative to it.

This is the "automatic reset" of an industrial PI loop. Any lasting push by the actor moves the level until the push is
no longer needed, so an unknown load leaves little steady offset.
"""

from sb3_neuroflow.arrays import Array, ops

TIME_CONSTANT = 25  # steps
_REACH = 0.99  # of the action's range; beyond it, a saturated action could not come back


def gates(previous_action: Array, first_step: Array) -> Array:
    """A first step sets the level at once, so that taking over a running plant causes no bump."""
    rate = first_step * (1 - 1 / TIME_CONSTANT) + 1 / TIME_CONSTANT
    return ops(rate).cat((rate + 0 * previous_action, previous_action))


def step(gates: Array, state: Array, elapsed: Array | None) -> Array:
    n = state.shape[-1]
    return state + gates[..., :n] * (gates[..., n:] - state)


def lift(outputs: Array, levels: Array) -> Array:
    """Shift a squashed Gaussian's mean, so that an output of 0 gives the level."""
    xp, x = ops(levels), levels * _REACH
    return outputs + xp.cat((0.5 * xp.log((1 + x) / (1 - x)), 0 * x))
