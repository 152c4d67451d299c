"""One deterministic step of a model or an ensemble, for use without Python. A new format starts from the ONNX graph."""

from sb3_neuroflow.export.c import export_c
from sb3_neuroflow.export.onnx import export_onnx

__all__ = ["export_c", "export_onnx"]
