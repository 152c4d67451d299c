"""Export to ONNX."""

import json
import logging
import os
import warnings
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_neuroflow import extras
from sb3_neuroflow.ensemble import Ensemble
from sb3_neuroflow.export.agent import AgentStep
from sb3_neuroflow.export.step import ExportedStep
from sb3_neuroflow.networks.options import float32_by_default
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.storage import files

if TYPE_CHECKING:
    from onnx import ModelProto


def _described(space: spaces.Space) -> dict[str, object]:
    """As strict JSON, in which a missing bound is null."""
    described: dict[str, object] = {"type": type(space).__name__}
    if isinstance(space, spaces.Dict):
        return described | {"spaces": {key: _described(member) for key, member in space.items()}}
    for name in ("low", "high", "n", "nvec", "start"):
        if hasattr(space, name):
            values = np.asarray(getattr(space, name))
            values = values.flat[0] if values.ndim > 1 and (values == values.flat[0]).all() else values
            described[name] = np.ma.masked_invalid(values).tolist()
    return described | {"shape": space.shape, "dtype": str(space.dtype)}


def _metadata(step: ExportedStep) -> dict[str, str]:
    entries: dict[str, object] = {
        "observation_space": _described(step.spaces[0]),
        "action_space": _described(step.spaces[1]),
        "observation_names": step.names.observations,
        "action_names": step.names.actions,
    }
    return {key: json.dumps(x) for key, x in entries.items()} | {"sb3_neuroflow_version": version("sb3_neuroflow")}


@float32_by_default()
def onnx_graph(model: NeuroFlow | Ensemble, any_batch_size: bool, hand_over: bool, agent: str | None) -> ModelProto:
    """The step for batches of any size or of 1."""
    for module in ("onnx", "onnxscript"):
        extras.require(module, "export")
    step = ExportedStep(model, hand_over) if agent is None else AgentStep(model, hand_over, agent)
    inputs = step.example_inputs(batch=2 if any_batch_size else 1)
    batch = th.export.Dim("batch")
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about torch's own internals
        program = th.onnx.export(
            step,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=step.output_names,
            dynamic_shapes=(tuple({0: batch} for _ in inputs),) if any_batch_size else None,
            opset_version=18,
            verbose=False,
        )
    proto = program.model_proto  # type: ignore[union-attr]
    graph = proto.graph
    # Stack traces would put the exporting machine's paths into the file.
    for item in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.input, *graph.output):
        item.ClearField("metadata_props")
    for key, value in _metadata(step).items():
        proto.metadata_props.add(key=key, value=value)
    return proto


def export_onnx(
    model: NeuroFlow | Ensemble, path: str | os.PathLike[str], hand_over: bool = False, agent: str | None = None
) -> None:
    """Write one deterministic step of a ``NeuroFlow`` model, or of an ``Ensemble`` of them.

    The inputs are ``obs`` (raw; ``obs.KEY`` for each key of a Dict), ``state`` (batch, width) and, if the model
    uses them, ``action_masks``. The outputs are ``action``, ``next_state``, ``fault`` and, for an ensemble,
    ``disagreement``. A state of zeros starts an episode.

    :param hand_over: add the input ``previous_action``, for the action that was really executed
    :param agent: of a model that was trained on a ``MultiAgentVecEnv``, export this agent alone, in its own spaces
    """
    graph = onnx_graph(model, any_batch_size=True, hand_over=hand_over, agent=agent)
    with files.atomic_writer(path, ".onnx") as file:
        file.write(graph.SerializeToString())
