"""From raw observation parts to network inputs: standardise, one-hot encode, or scale pixels."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow.actions.discrete import one_hot_layout
from sb3_neuroflow.liquid.arrays import Array, Arrays, DualModule, ops, to_numpy
from sb3_neuroflow.observations import WHOLE, ObservationLayout, Parts

CLIP = 10.0  # standard deviations
_TIME_TOLERANCE = 0.05  # standard deviations; the wrapper that normalised a time may have slightly other statistics
_ROUNDING = 2e-7  # a spread below this share of the mean is float32 rounding, not signal


def wrapper_statistics(wrapper: VecNormalize | None) -> Mapping[str, RunningMeanStd]:
    """The statistics of each part that a ``VecNormalize`` normalises."""
    if wrapper is None or not wrapper.norm_obs:
        return {}
    return wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {WHOLE: wrapper.obs_rms}


class Normalizer(DualModule):
    """Each Box part is ``clip((x - mean) * gain)``, by our own running statistics or a ``VecNormalize``'s.

    :param standardized: the keys of the Box parts that get statistics of our own
    :param scale_images: whether to divide images by 255
    """

    def __init__(self, layout: ObservationLayout, standardized: set[str], scale_images: bool) -> None:
        super().__init__()
        self.layout, self.standardized = layout, standardized
        self._pixel_scale = 1 / 255 if scale_images else 1.0
        self._ids = {key: str(i) for i, key in enumerate(layout.parts)}  # keys may not be valid buffer names
        self._boxes = [
            k for k, part in layout.parts.items() if isinstance(part.space, spaces.Box) and not part.is_image
        ]
        self.sizes = {key: part.size for key, part in layout.parts.items()}
        for key, part in layout.parts.items():
            i = self._ids[key]
            if part.categories is not None:
                branch, value = one_hot_layout(*part.categories)
                self.add_constant("branch" + i, branch)
                self.add_constant("value" + i, value)
                self.sizes[key] = len(value)
            elif key in self._boxes:
                limit = CLIP if key in standardized else np.finfo(np.float32).max
                for name, initial in dict(shift=0.0, rest=0.0, gain=1.0, low=-limit, high=limit).items():
                    self.register_buffer(name + i, th.full((1, part.size), float(initial)))
                self.register_buffer("moments" + i, th.zeros(3, part.size, dtype=th.float64))  # count, mean, variance
                self.register_buffer("wrapped" + i, th.zeros(1, 1))  # 1 if a VecNormalize owns the statistics

    def prepare(self, c: Arrays, parts: Arrays, raw: bool = True) -> Arrays:
        """Network inputs by key.

        :param c: this module's arrays
        :param raw: False if the parts have been through the training env's ``VecNormalize``
        """
        prepared = {}
        for key, i in self._ids.items():
            x, part = parts[key], self.layout.parts[key]
            xp = ops(x)
            if part.categories is not None:
                fixed = self.constants(x)
                x = xp.floats((x if part.size == 1 else x[..., fixed["branch" + i]]) == fixed["value" + i])
            elif part.is_image:
                x = xp.floats(x) * self._pixel_scale
            else:
                x = xp.floats(x)
                if key in self._boxes and (raw or not self.is_wrapped(key)):
                    x = xp.clip((x - c["shift" + i] - c["rest" + i]) * c["gain" + i], c["low" + i], c["high" + i])
            prepared[key] = x
        return prepared

    def elapsed(self, c: Arrays, parts: Arrays, raw: bool = True) -> Array | None:
        """The time since the last step in the env's units, (rows, 1), if the observation holds it."""
        if self.layout.clock is None:
            return None
        key, index = self.layout.clock
        i = self._ids[key]
        time = ops(parts[key]).floats(parts[key][..., index : index + 1])
        if raw or not self.is_wrapped(key):
            return time
        gain, limit = c["gain" + i][0, index], c["high" + i][0, index]
        if abs(time).max() >= limit:
            warnings.warn(
                "VecNormalize has clipped the elapsed time, so predict() cannot recover it. Raise its clip_obs, "
                "drop it (NeuroFlow normalises by itself), or give raw observations to a controller().",
                stacklevel=1,
            )
        time = time / gain + c["shift" + i][0, index]
        if time.min() * gain < -_TIME_TOLERANCE:
            raise ValueError(f"The observation has a negative elapsed time, {float(time.min()):.4g}. Fix the env.")
        return ops(time).relu(time)

    def is_wrapped(self, key: str) -> bool:
        name = "wrapped" + self._ids[key]
        return name in self._buffers and self._buffers[name].item() == 1  # type: ignore[union-attr]

    def _moments(self, key: str) -> RunningMeanStd:
        count, mean, variance = to_numpy(self._buffers["moments" + self._ids[key]]).copy()
        moments = RunningMeanStd(epsilon=float(count[0]), shape=mean.shape)
        moments.mean, moments.var = mean, variance
        return moments

    def _store(self, key: str, moments: RunningMeanStd, gain: np.ndarray, limit: float, wrapped: bool) -> None:
        i, mean = self._ids[key], moments.mean.ravel()
        table = np.stack([np.full(mean.shape, moments.count), mean, moments.var.ravel()])
        values = dict(moments=table, shift=mean, gain=gain.ravel(), low=-limit, high=limit, wrapped=float(wrapped))
        values["rest"] = mean - mean.astype(np.float32)  # matters where the mean is far larger than the spread
        for name, value in values.items():
            if self._buffers[name + i].is_cpu:  # type: ignore[union-attr]
                self.arrays(numpy=True)[name + i][...] = value  # quicker, and this runs at every step
            else:
                self.get_buffer(name + i).copy_(th.as_tensor(value))

    def fit(self, parts: Parts) -> None:
        """Add raw observations to our own statistics."""
        for key in self.standardized:
            if not self.is_wrapped(key):
                moments = self._moments(key)
                moments.update(parts[key].astype(np.float64))
                spread = np.sqrt(moments.var)
                # An entry that has never varied is ignored until it does.
                varies = spread > _ROUNDING * np.abs(moments.mean) + 1e-30
                self._store(key, moments, np.divide(1, spread, out=np.zeros_like(spread), where=varies), CLIP, False)

    def follow(self, wrapper: VecNormalize | None) -> None:
        """Take over a ``VecNormalize``'s present statistics, so that nothing is normalised twice."""
        for key, moments in wrapper_statistics(wrapper).items():
            if wrapper is not None and np.isfinite(moments.var).all():  # one NaN from the env spoils them
                self._store(key, moments, (moments.var + wrapper.epsilon) ** -0.5, wrapper.clip_obs, True)

    def attach(self, wrapper: VecNormalize | None) -> None:
        """Start on a new env. A ``VecNormalize`` that has seen nothing yet is given the statistics that we hold."""
        theirs = wrapper_statistics(wrapper)
        for key in self._boxes:
            self.get_buffer("wrapped" + self._ids[key]).zero_()
            ours = self._moments(key)
            if key in theirs and theirs[key].count < 1 <= ours.count:
                shape = theirs[key].mean.shape
                theirs[key].mean, theirs[key].var = ours.mean.reshape(shape), ours.var.reshape(shape)
                theirs[key].count = ours.count
        self.follow(wrapper)
