"""What a network reads at each step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic

import numpy as np
import torch as th

from sb3_neuroflow.arrays import Array, device_of, ops
from sb3_neuroflow.spaces.normalizer import Normalizer
from sb3_neuroflow.spaces.observations import WHOLE

Extract = Callable[[Any], Any]  # a feature extractor


class Sight(Enum):
    """What kind of features the networks get. That decides what their memory can learn from."""

    READINGS = auto()  # real numbers, at least some of them
    SYMBOLS = auto()  # only categories, flags and integers
    EXTRACTED = auto()  # whatever a feature extractor makes of the observation


@dataclass(slots=True)
class Seen(Generic[Array]):
    """An observation as the networks see it. Each field is (rows, n)."""

    features: Array
    readings: Array | None  # the features whose change is an input too
    elapsed: Array | None  # the time since the step before

    def trail(self) -> Array:
        """What the next step needs to know of this one: the readings, and a 1 that says that there was a step."""
        xp = ops(self.features)
        return xp.with_one(self.features[..., :1])[..., 1:] if self.readings is None else xp.with_one(self.readings)


def see(
    normalizer: Normalizer,
    statistics: Mapping[str, Array],
    extractor: Extract | None,
    parts: Mapping[str, Array],
    raw: bool = True,
) -> Seen[Array]:
    """:param raw: False if the parts have been through the training env's ``VecNormalize``"""
    prepared: dict[str, Array] = normalizer.prepare(statistics, parts, raw)
    elapsed, changing = normalizer.elapsed(statistics, parts, raw), normalizer.changing
    if extractor is not None:
        return Seen(_extract(normalizer, extractor, prepared), None, elapsed)
    features = side_by_side(list(prepared.values()))
    if len(changing) == len(prepared):
        return Seen(features, features, elapsed)
    return Seen(features, side_by_side([prepared[key] for key in changing]) if changing else None, elapsed)


def side_by_side(pieces: list[Array]) -> Array:
    return pieces[0] if len(pieces) == 1 else ops(pieces[0]).cat(pieces)


def build_inputs(statistics: Mapping[str, Array], seen: Seen[Array], previous_action: Array, trail: Array) -> Array:
    """The one way to a network's input, for training, acting, asking and export alike.

    It holds the features, the previous action's features, the readings' change since the step before, and a 1 at the
    start of an episode. A small change is lost in the reading itself, and so a speed would be hard to learn without it.

    :param previous_action: its features; zeros at the start of an episode, unless the policy takes over
    :param trail: of the step before; zeros at the start of an episode
    """
    xp, has_past = ops(previous_action), trail[..., -1:]
    if seen.readings is None:
        return xp.cat((seen.features, previous_action, 1 - has_past))
    change = (seen.readings - trail[..., :-1]) * (statistics["pace"] * has_past)
    return xp.cat((seen.features, previous_action, xp.within_clip(change), 1 - has_past))


def inputs_of(normalizer: Normalizer, key: str, n_action_features: int) -> list[int]:
    """Which entries of the input come from this key of the observation."""
    sizes, changing = normalizer.sizes, normalizer.changing
    origins = np.repeat(
        [*sizes, "", *changing], [*sizes.values(), n_action_features, *map(sizes.__getitem__, changing)]
    )
    return np.flatnonzero(origins == key).tolist()


def next_features(normalizer: Normalizer, inputs: Array) -> list[Array]:
    """What a memory predicts of the next step's inputs: the readings' change, then all other features."""
    pieces, start = [inputs[..., -1 - normalizer.n_changing : -1]], 0
    for key, size in normalizer.sizes.items():
        if key not in normalizer.changing:
            pieces.append(ops(inputs).within_clip(inputs[..., start : start + size]))
        start += size
    return pieces


def _extract(normalizer: Normalizer, extractor: Extract, prepared: dict[str, Array]) -> Array:
    """An extractor gets what SB3 would give it: tensors in the space's shapes, with categories one-hot."""
    layout, shaped, device = normalizer.layout, {}, device_of(extractor)
    for key, x in prepared.items():
        part = layout.parts[key]
        tensor = th.from_numpy(np.require(x, requirements=("C", "W"))) if isinstance(x, np.ndarray) else x
        shaped[key] = (tensor if part.categories else tensor.unflatten(1, part.shape or (1,))).to(device)
    observation = shaped if layout.is_dict else shaped[WHOLE]
    if isinstance(x, np.ndarray):
        with th.no_grad():
            return extractor(observation).numpy(force=True)
    return extractor(observation).to(x.device)
