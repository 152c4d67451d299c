"""Reinforcement learning with memory for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_neuroflow.acting.controller import Controller
    from sb3_neuroflow.ensemble import Ensemble
    from sb3_neuroflow.networks.policy import CnnLiquidPolicy, MlpLiquidPolicy, MultiInputLiquidPolicy
    from sb3_neuroflow.neuroflow import NeuroFlow

__all__ = ["CnnLiquidPolicy", "Controller", "Ensemble", "MlpLiquidPolicy", "MultiInputLiquidPolicy", "NeuroFlow"]

_HOMES = {"NeuroFlow": "neuroflow", "Controller": "acting.controller", "Ensemble": "ensemble"}


def __getattr__(name: str) -> object:
    """Import on first use, so that ``neuroflow --help`` does not wait for torch."""
    if name in ("envs", "evaluation", "export", "inspection", "logs", "replay", "zoo"):
        return import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'networks.policy')}"), name)
