"""From raw observation parts to what networks read: standardise, one-hot encode, or scale pixels."""

import warnings
from collections.abc import Mapping
from operator import itemgetter

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from sb3_neuroflow.arrays import CLIP, Array, ops, to_numpy
from sb3_neuroflow.spaces.discrete import OneHot
from sb3_neuroflow.spaces.envs import wrapper_statistics
from sb3_neuroflow.spaces.observations import ACHIEVED, DESIRED, ObservationLayout, Parts
from sb3_neuroflow.watch import Derived, Watch

_TIME_TOLERANCE = 0.05  # standard deviations; the wrapper that normalised a time may have slightly other statistics
_WILD = 20.0
_ROUNDING = 2e-7  # a spread below this share of the mean is float32 rounding, not signal


def _tamed(deviations: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Cut off values far beyond both the spread so far and all but a few of their fellows.

    One wild reading would otherwise set the scale for good. A lasting change passes, since many values share it.
    """
    few = max(len(deviations) // 100, 2)
    usual = np.partition(np.abs(deviations), -1 - few, 0)[-1 - few] if len(deviations) > few else 0
    reach = _WILD * np.maximum(usual, spread)
    return np.where(reach > 0, np.clip(deviations, -reach, reach), deviations)


class Normalizer(nn.Module):
    """Each Box part is ``clip((x - mean) * gain)``, by our own running statistics or a ``VecNormalize``'s.

    Methods take the statistics as an argument, so that they serve torch, NumPy and stacked ensemble members alike.

    :param standardized: the keys of the Box parts that get statistics of our own
    :param changing: the keys of those whose change is an input, in the layout's order
    :param scale_images: whether to divide images by 255
    """

    pace: Tensor
    change_moments: Tensor
    relative_goal = False  # whether networks read the way to the goal, which serves all goals alike
    hidden: Normalizer | None  # for the keys that only the critic reads

    def __init__(
        self, layout: ObservationLayout, standardized: set[str], changing: list[str], scale_images: bool
    ) -> None:
        super().__init__()
        self.layout, self.standardized, self.changing, self.hidden = layout, standardized, changing, None
        self._pixel_scale = 1 / 255 if scale_images else 1.0
        self._one_hots = {key: OneHot(*part.categories) for key, part in layout.parts.items() if part.categories}
        self.sizes = {key: self._one_hots.get(key, part).size for key, part in layout.parts.items()}
        self._boxes = {  # buffers are numbered, since keys may not be valid names
            key: str(i)
            for i, (key, part) in enumerate(layout.parts.items())
            if isinstance(part.space, spaces.Box) and not part.is_image
        }
        for key, i in self._boxes.items():
            limit, size = CLIP if key in standardized else np.finfo(np.float32).max, self.sizes[key]
            for name, initial in dict(shift=0.0, rest=0.0, gain=1.0, low=-limit, high=limit).items():
                self.register_buffer(name + i, th.full((1, size), float(initial)))
            self.register_buffer("moments" + i, th.zeros(3, size, dtype=th.float64))  # count, mean, variance
            self.register_buffer("wrapped" + i, th.zeros(1, 1))  # 1 if a VecNormalize owns the statistics
        self.n_changing = sum(self.sizes[key] for key in changing)
        if changing:
            self.register_buffer("pace", th.zeros(1, self.n_changing))  # makes a typical change 1
            self.register_buffer("change_moments", th.zeros(2, self.n_changing, dtype=th.float64))  # count, squares
        names = "shift", "rest", "gain", "low", "high"
        self._readers = {key: itemgetter(*(name + i for name in names)) for key, i in self._boxes.items()}
        self._writable = Derived(Normalizer._view_statistics)

    @property
    def statistics(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._buffers.items() if tensor is not None}

    def _view_statistics(self) -> tuple[dict[str, np.ndarray], Watch]:
        views = {name: tensor.numpy() for name, tensor in self.statistics.items() if tensor.is_cpu}
        return views, Watch([self._buffers.values()])

    def prepare(self, c: Mapping[str, Array], parts: Mapping[str, Array], raw: bool = True) -> dict[str, Array]:
        """The given parts as float32, in the layout's order.

        :param c: the statistics
        :param raw: False if the parts have been through the training env's ``VecNormalize``
        """
        prepared = {}
        for key, part in self.layout.parts.items():
            if (x := parts.get(key)) is None:
                continue
            i = self._boxes.get(key)
            xp = ops(x)
            x = self._one_hots[key](x) if part.categories else xp.floats(x)
            if part.is_image and x is parts[key]:
                x = x * self._pixel_scale
            elif part.is_image:
                x *= self._pixel_scale  # the conversion has made a copy, and a batch of pictures is large
            elif i is not None and (raw or c["wrapped" + i].item() != 1):
                shift, rest, gain, low, high = self._readers[key](c)
                x = xp.clip((x - shift - rest) * gain, low, high)
            prepared[key] = x
        if self.relative_goal and DESIRED in prepared:
            prepared[DESIRED] = prepared[DESIRED] - prepared[ACHIEVED]
        return prepared

    def trail_of(self, earlier: Mapping[str, Tensor], has_past: Tensor) -> Tensor:
        """The trail that raw parts, (..., rows, size), leave for the step after them, if that has a past."""
        readings = self.prepare(self.statistics, {key: earlier[key].flatten(0, -2) for key in self.changing})
        return th.cat([*readings.values(), has_past[:, None].float()], 1) * has_past[:, None]

    def elapsed(self, c: Mapping[str, Array], parts: Mapping[str, Array], raw: bool = True) -> Array | None:
        """The time since the last step in the env's units, (rows, 1), if the observation holds it."""
        if self.layout.clock is None:
            return None
        key, index = self.layout.clock
        time = ops(parts[key]).floats(parts[key][..., index : index + 1])
        if raw or not self.is_wrapped(key):
            return time
        gain, limit, shift = (c[name + self._boxes[key]][0, index] for name in ("gain", "high", "shift"))
        if abs(time).max() >= limit:
            warnings.warn(
                "VecNormalize has clipped the elapsed time, so predict() cannot recover it. Raise its clip_obs, "
                "drop it (NeuroFlow normalises by itself), or give raw observations to a controller().",
                stacklevel=1,
            )
        time = time / gain + shift
        if time.min() * gain < -_TIME_TOLERANCE:
            raise ValueError(f"The observation has a negative elapsed time, {float(time.min()):.4g}. Fix the env.")
        return ops(time).relu(time)

    def is_wrapped(self, key: str) -> bool:
        return key in self._boxes and self.statistics["wrapped" + self._boxes[key]].item() == 1

    def _moments(self, key: str) -> RunningMeanStd:
        table = to_numpy(self.statistics["moments" + self._boxes[key]]).astype(np.float64)
        moments = RunningMeanStd(epsilon=float(table[0, 0]), shape=table.shape[1:])
        moments.mean, moments.var = table[1], table[2]
        return moments

    def _store(self, key: str, moments: RunningMeanStd, gain: np.ndarray, limit: float, wrapped: bool) -> None:
        i, mean, views = self._boxes[key], moments.mean.ravel(), self._writable.of(self)
        table = np.stack([np.full(mean.shape, moments.count), mean, moments.var.ravel()])
        values = dict(moments=table, shift=mean, gain=gain.ravel(), low=-limit, high=limit, wrapped=float(wrapped))
        values["rest"] = mean - mean.astype(np.float32)  # matters where the mean is far larger than the spread
        for name, value in values.items():
            if views:
                views[name + i][...] = value  # quicker than torch, and under VecNormalize this runs at every step
            else:
                self.get_buffer(name + i).copy_(th.from_numpy(np.asarray(value)))

    @property
    def fitted_keys(self) -> set[str]:
        return self.standardized | (set() if self.hidden is None else self.hidden.standardized)

    def fit(self, parts: Parts, changes: Parts) -> None:
        """Add raw observations, and their changes from the step before, to our own statistics."""
        if self.hidden is not None:
            self.hidden.fit(parts, {})
        for key in self.standardized:
            if not self.is_wrapped(key):
                moments, values = self._moments(key), parts[key].astype(np.float64)
                centre = moments.mean if moments.count else np.median(values, 0)
                moments.update(centre + _tamed(values - centre, np.sqrt(moments.var)))
                spread = np.sqrt(moments.var)
                # An entry that has never varied is ignored until it does.
                varies = spread > _ROUNDING * np.abs(moments.mean) + 1e-30
                self._store(key, moments, np.divide(1, spread, out=np.zeros_like(spread), where=varies), CLIP, False)
        if self.changing:
            self._fit_pace(np.concatenate([changes[key] for key in self.changing], 1, dtype=np.float64))

    def _fit_pace(self, changes: np.ndarray) -> None:
        count, squares = to_numpy(self.change_moments)
        squares = squares + np.square(_tamed(changes, np.sqrt(squares / np.maximum(count, 1)))).sum(0)
        count = count + len(changes)
        gains = np.concatenate([to_numpy(self.statistics["gain" + self._boxes[key]])[0] for key in self.changing])
        typical = np.sqrt(squares / np.maximum(count, 1)) * gains
        self.change_moments.copy_(th.from_numpy(np.stack((count, squares))))
        self.pace.copy_(th.from_numpy(np.divide(1, typical, out=np.zeros_like(typical), where=typical > _ROUNDING)))

    def follow(self, wrapper: VecNormalize | None) -> None:
        """Take over a ``VecNormalize``'s present statistics, so that nothing is normalised twice."""
        if self.hidden is not None:
            self.hidden.follow(wrapper)
        for key, moments in wrapper_statistics(wrapper).items():
            if (
                wrapper is not None and key in self._boxes and np.isfinite(moments.var).all()
            ):  # one NaN from the env spoils them
                self._store(key, moments, (moments.var + wrapper.epsilon) ** -0.5, wrapper.clip_obs, True)

    def attach(self, wrapper: VecNormalize | None) -> None:
        """Start on a new env. A ``VecNormalize`` that has seen nothing yet is given the statistics that we hold."""
        theirs = wrapper_statistics(wrapper)
        if self.hidden is not None:
            self.hidden.attach(wrapper)
        for key, i in self._boxes.items():
            self.get_buffer("wrapped" + i).zero_()
            ours = self._moments(key)
            if key in theirs and theirs[key].count < 1 <= ours.count:
                shape = theirs[key].mean.shape
                theirs[key].mean, theirs[key].var = ours.mean.reshape(shape), ours.var.reshape(shape)
                theirs[key].count = ours.count
        self.follow(wrapper)
