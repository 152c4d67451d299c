"""How unfamiliar a plant is: the error of the memory's predictions, against its usual size."""

from collections.abc import Sequence

import numpy as np
import torch as th

from sb3_neuroflow.arrays import to_numpy, to_tensor
from sb3_neuroflow.networks.inputs import build_inputs, next_features, see
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.state import State
from sb3_neuroflow.spaces.observations import Parts

Moment = tuple[Parts, State[np.ndarray]]  # a raw observation, and the state that it met

SURPRISING = 7.0
REMEMBERED = 41  # moments, and so 40 predictions
_LARGEST_RATIO = 3.0  # so that one event which nobody could foresee, such as a new set point, raises no alarm
_SMALLEST_USUAL_ERROR = 0.05  # of a typical change
_RARELY_STILL = 0.02  # a reading that repeats exactly less often than this has frozen when it does


def copied(parts: Parts) -> Parts:
    """For a history. Parts may be views of the caller's array, which a control loop often reuses."""
    return {key: rows.copy() for key, rows in parts.items()}


@th.no_grad()
def _relative_errors(policy: MlpLiquidPolicy, history: Sequence[Moment]) -> np.ndarray:
    """Each prediction's error in each feature, over its usual error, (moments - 1, envs, features).

    It is 0 where an episode has started since the prediction was made.
    """
    stepper, normalizer, actor, envs = policy.actor_stepper(), policy.normalizer, policy.actor, len(history[0][1].actor)
    parts = {key: to_tensor(np.concatenate([x[key] for x, _ in history]), policy.device) for key in history[0][0]}
    command, previous, trail = (
        to_tensor(np.concatenate([getattr(state, name) for _, state in history]), policy.device)
        for name in ("actor", "previous_action", "trail")
    )
    inputs = build_inputs(normalizer.statistics, see(normalizer, normalizer.statistics, None, parts), previous, trail)
    w = stepper.weights()
    predicted = actor.foresee(w, actor.drive(w, inputs[:-envs])[0], command[envs:], previous[envs:])
    actual, (mean_square, stillness) = th.cat(next_features(normalizer, inputs[envs:]), 1), policy.usual_errors
    ratios = (predicted[:, : policy.n_features] - actual) / mean_square.sqrt().clamp(min=_SMALLEST_USUAL_ERROR)
    ratios = ratios.clamp(-_LARGEST_RATIO, _LARGEST_RATIO)
    ratios = ratios.masked_fill((actual == 0) & (stillness < _RARELY_STILL), _LARGEST_RATIO)
    ratios = ratios.view(-1, envs, policy.n_features)
    same_episode = trail[envs:, -1].view(-1, envs, 1).flip(0).cumprod(0).flip(0)
    return to_numpy(ratios * same_episode)


def measure_surprise(policy: MlpLiquidPolicy, history: Sequence[Moment]) -> np.ndarray:
    """For each env, the z-score of the summed errors, in the feature where that is largest.

    Noise cancels in the sum. A plant that has changed makes the model err to the same side, step after step.
    """
    if policy.actor.features_extractor is not None or not policy.usual_errors.any():
        raise ValueError(
            "surprise needs a model that has learned to predict its observations. Train it first, and without a "
            "feature extractor."
        )
    if len(history) < 2:
        return np.zeros(len(history[0][1].actor) if history else 1, np.float32)
    return np.abs(_relative_errors(policy, history).sum(0)).max(-1) / (REMEMBERED - 1) ** 0.5
