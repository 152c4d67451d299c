"""Envs and wrappers that go with NeuroFlow."""

from sb3_neuroflow.envs.multi_agent import MultiAgentVecEnv, register_agents
from sb3_neuroflow.envs.wrappers import FlatDict, PreviousReward

__all__ = ["FlatDict", "MultiAgentVecEnv", "PreviousReward", "register_agents"]
