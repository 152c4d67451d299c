"""Everything that differs between action spaces. A new kind is one more ``ActionType``."""

from gymnasium import spaces

from sb3_neuroflow.actions.base import ActionType
from sb3_neuroflow.actions.continuous import ContinuousActions
from sb3_neuroflow.actions.discrete import DiscreteActions

__all__ = ["ActionType", "ContinuousActions", "DiscreteActions", "action_type"]


def action_type(space: spaces.Space, log_std_bounds: tuple[float, float] = (-5.0, 2.0)) -> ActionType:
    if isinstance(space, spaces.Box):
        return ContinuousActions(space, log_std_bounds)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space)
    raise ValueError(
        f"NeuroFlow does not support the action space {space}. "
        "Turn it into a Box, Discrete, MultiDiscrete or MultiBinary space with a gymnasium.ActionWrapper."
    )
