"""From the members' actions to the ensemble's. Arrays have a leading axis of members, and weights sum to 1."""

from sb3_neuroflow.arrays import Array, ops
from sb3_neuroflow.spaces.actions import Actions
from sb3_neuroflow.spaces.discrete import Categorical, DiscreteActions


def methods_for(actions: Actions) -> tuple[str, ...]:
    """The first is the default."""
    return ("vote", "probabilities") if isinstance(actions, DiscreteActions) else ("mean", "median")


def _median(stored: Array, weights: Array) -> Array:
    """It lies between the least action with half the weight at or below it, and its mirror image."""
    xp, others, half = ops(stored), stored[:, None], 0.5 - 1e-6
    below, above = ((xp.floats(side) * weights[:, None]).sum(0) for side in (others <= stored, others >= stored))
    return (xp.amin(xp.where(below >= half, stored, 2.0), 0) + xp.amax(xp.where(above >= half, stored, -2.0), 0)) / 2


def _vote(actions: DiscreteActions, stored: Array, mean: Array, weights: Array) -> Array:
    """A tie goes to the action that is likelier on average, and then to the first."""
    xp, votes = ops(mean), actions.by_branch((actions.features(stored) * weights).sum(0), -1.0)
    tied = votes >= xp.amax(votes, -1)[..., None] - 1e-6
    return actions.best(mean, actions.by_feature(tied))


def combine(
    actions: Actions,
    method: str,
    stored: Array,
    outputs: Array,
    weights: Array,
    normal: Array | None,
    masks: Array | None,
) -> Array:
    """The ensemble's stored action, from the members' stored actions and their actors' outputs."""
    if not isinstance(actions, DiscreteActions):
        return (stored * weights).sum(0) if method == "mean" else _median(stored, weights)
    distribution = Categorical(actions)
    mean = (distribution.probabilities(outputs, masks) * weights).sum(0)
    if method == "vote":
        return _vote(actions, stored, mean, weights)
    return distribution.choose(mean if normal is None else ops(mean).log(mean + 1e-30), normal, masks)


def disagreement(actions: Actions, stored: Array, chosen: Array, weights: Array) -> Array:
    """How far the members' actions lie apart, from 0 to 1, (rows,)."""
    if isinstance(actions, DiscreteActions):
        return (ops(stored).floats(stored != chosen) * weights).sum(0).mean(-1)
    deviations = actions.features(stored - (stored * weights).sum(0))
    return ((deviations * deviations * weights).sum(0) ** 0.5).mean(-1)
