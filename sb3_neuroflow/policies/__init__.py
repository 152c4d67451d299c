"""The policy: observations in, actions out."""

from sb3_neuroflow.policies.liquid_policy import CnnLiquidPolicy, MlpLiquidPolicy, MultiInputLiquidPolicy

__all__ = ["CnnLiquidPolicy", "MlpLiquidPolicy", "MultiInputLiquidPolicy"]
