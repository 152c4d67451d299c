"""Several trained models that act as one."""

from sb3_neuroflow.ensemble.ensemble import Ensemble, EnsembleController, Opinion

__all__ = ["Ensemble", "EnsembleController", "Opinion"]
