"""Export to ONNX."""

import logging
import os
import warnings
from typing import TYPE_CHECKING

import torch as th

from sb3_neuroflow import extras
from sb3_neuroflow.ensemble import Ensemble
from sb3_neuroflow.export.step import ExportedStep
from sb3_neuroflow.networks.options import float32_by_default
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.storage import files

if TYPE_CHECKING:
    from onnx import ModelProto


@float32_by_default()
def onnx_graph(agent: NeuroFlow | Ensemble, any_batch_size: bool) -> "ModelProto":
    """The step for batches of any size or of 1."""
    for module in ("onnx", "onnxscript"):
        extras.require(module, "export")
    step = ExportedStep(agent)
    inputs = step.example_inputs(batch=2 if any_batch_size else 1)
    batch = th.export.Dim("batch")
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about torch's own internals
        program = th.onnx.export(
            step,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["action", "next_state"],
            dynamic_shapes=(tuple({0: batch} for _ in inputs),) if any_batch_size else None,
            opset_version=18,
            verbose=False,
        )
    proto = program.model_proto  # type: ignore[union-attr]
    graph = proto.graph
    # Stack traces would put the exporting machine's paths into the file.
    for item in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.input, *graph.output):
        item.ClearField("metadata_props")
    return proto


def export_onnx(model: NeuroFlow | Ensemble, path: str | os.PathLike[str]) -> None:
    """Write one deterministic step of a ``NeuroFlow`` model, or of an ``Ensemble`` of them.

    The inputs are ``obs`` (raw; ``obs.KEY`` for each key of a Dict), ``state`` (batch, width) and, if the model
    uses them, ``action_masks``. The outputs are ``action`` and ``next_state``. A state of zeros starts an episode.
    """
    graph = onnx_graph(model, any_batch_size=True)
    with files.atomic_writer(path, ".onnx") as file:
        file.write(graph.SerializeToString())
