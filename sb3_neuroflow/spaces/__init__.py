"""All that differs between observation spaces, and between action spaces."""

from gymnasium import spaces

from sb3_neuroflow.spaces.actions import Actions
from sb3_neuroflow.spaces.continuous import ContinuousActions
from sb3_neuroflow.spaces.discrete import DiscreteActions


def action_type(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Box):
        return ContinuousActions(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space)
    raise ValueError(
        f"NeuroFlow does not support the action space {space}. "
        "Turn it into a Box, Discrete, MultiDiscrete or MultiBinary space with a gymnasium.ActionWrapper."
    )
