"""Seeing inside a trained policy. The data comes as xarray Datasets; ``pictures`` draws them."""

from sb3_neuroflow.inspection.behaviour import episode
from sb3_neuroflow.inspection.structure import summary, weight_counts, wiring

__all__ = ["episode", "summary", "weight_counts", "wiring"]
