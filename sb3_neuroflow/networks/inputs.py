"""What a network reads at each step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch as th
from torch import nn

from sb3_neuroflow.arrays import Array, ops
from sb3_neuroflow.spaces.normalizer import Normalizer
from sb3_neuroflow.spaces.observations import WHOLE


@dataclass(slots=True)
class Inputs(Generic[Array]):
    features: Array  # of the observation, (rows, n)
    sensory: Array  # what the inter neurons hear: the features, then the previous action's
    elapsed: Array | None  # the time since the step before, (rows, 1)


def build_inputs(
    normalizer: Normalizer,
    statistics: Mapping[str, Array],
    extractor: nn.Module | None,
    parts: Mapping[str, Array],
    previous_action: Array,
    raw: bool = True,
) -> Inputs[Array]:
    """The one way from observations to a network's input, for training, acting, asking and export alike.

    :param previous_action: its features; zeros at the start of an episode
    :param raw: False if the parts have been through the training env's ``VecNormalize``
    """
    prepared: dict[str, Array] = normalizer.prepare(statistics, parts, raw)
    if extractor is None:
        pieces = list(prepared.values())
        features = pieces[0] if len(pieces) == 1 else ops(previous_action).cat(pieces)
    else:
        features = _extract(normalizer, extractor, prepared)
    return join_inputs(features, previous_action, normalizer.elapsed(statistics, parts, raw))


def join_inputs(features: Array, previous_action: Array, elapsed: Array | None) -> Inputs[Array]:
    """The last stage of ``build_inputs``, for a caller that alters the features."""
    return Inputs(features, ops(features).cat((features, previous_action)), elapsed)


def _extract(normalizer: Normalizer, extractor: nn.Module, prepared: dict[str, Array]) -> Array:
    """An extractor gets what SB3 would give it: tensors in the space's shapes, with categories one-hot."""
    layout, shaped = normalizer.layout, {}
    for key, x in prepared.items():
        part, tensor = (
            layout.parts[key],
            th.from_numpy(np.require(x, requirements=("C", "W"))) if isinstance(x, np.ndarray) else x,
        )
        shaped[key] = tensor if part.categories else tensor.unflatten(1, part.shape or (1,))
    observation = shaped if layout.is_dict else shaped[WHOLE]
    if isinstance(x, np.ndarray):
        with th.no_grad():
            return extractor(observation).numpy()
    return extractor(observation)
