"""Reinforcement learning with memory for Stable-Baselines3."""

from sb3_neuroflow.algorithm.neuroflow import NeuroFlow

__all__ = ["NeuroFlow"]
