"""What goes on inside the actor over one episode."""

from typing import TYPE_CHECKING, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize
from torch import Tensor

from sb3_neuroflow import checks, extras
from sb3_neuroflow.arrays import to_numpy, to_tensor
from sb3_neuroflow.inspection.structure import feature_names
from sb3_neuroflow.networks.cells import CELLS
from sb3_neuroflow.networks.inputs import Seen, build_inputs, see
from sb3_neuroflow.networks.names import names_of
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.spaces.observations import Parts

if TYPE_CHECKING:
    from xarray import Dataset

MAX_STEPS = 2000  # influence takes time and memory that grow with the square of the steps


class _Step(NamedTuple):
    parts: Parts
    masks: np.ndarray | None
    action: np.ndarray
    reward: float


def _play(model: NeuroFlow, env: VecEnv, seed: int, max_steps: int) -> list[_Step]:
    env.seed(seed)
    controller, observation, steps = model.controller(), env.reset(), []
    for _ in range(max_steps):
        masks = get_action_masks(env) if model.uses_action_masks else None
        action, parts = controller.act(observation, action_masks=masks), model.policy.layout.read(observation)[0]
        observation, reward, done, _ = env.step(action)
        steps.append(_Step(parts, masks, action.ravel(), reward[0]))
        if done[0]:
            break
    return steps


@th.no_grad()
def _replay(policy: MlpLiquidPolicy, real: Seen[Tensor], played: list[_Step]) -> list[np.ndarray]:
    """Activity, time constants and influence. Row 0 sees the real episode; row s + 1 misses step s."""
    actor, actions, distribution, steps = policy.actor, policy.actions, policy.distribution, len(played)
    w, start = policy.actor_stepper().weights(), policy.state_layout.zeros(steps + 1)
    memory, previous, trail = (to_tensor(x, policy.device) for x in (start.actor, start.previous_action, start.trail))

    def with_one_replaced(values: Tensor, t: int) -> Tensor:
        rows = values[t].repeat(steps + 1, 1)
        rows[t + 1] = values.mean(0)
        return rows

    activity, time_constants, influence = [], [], []
    for t, step in enumerate(played):
        readings = None if real.readings is None else with_one_replaced(real.readings, t)
        seen = Seen(with_one_replaced(real.features, t), readings, None if real.elapsed is None else real.elapsed[t])
        inputs, trail = build_inputs(policy.normalizer.statistics, seen, previous, trail), seen.trail()
        rates = (actor.drive(w, inputs[:1])[1] + memory[:1, : actor.n_cells] @ w["recurrent"])[0, : actor.n_cells]
        outputs, memory = actor.act(w, inputs, memory, seen.elapsed)
        legal = None if step.masks is None else to_tensor(step.masks, policy.device).bool()
        previous = actions.features(distribution.choose(outputs, None, legal))
        leaning = distribution.terms(outputs, th.zeros_like(previous), legal).features
        sway = (leaning[1:] - leaning[0]).abs().sum(1) / (2 * actions.size)
        activity.append(memory[0, : actor.n_cells].clone())
        time_constants.append(CELLS[actor.cell].time_constant(rates))
        influence.append(sway.masked_fill(th.arange(steps, device=sway.device) > t, th.nan))
    return [to_numpy(th.stack(rows)) for rows in (activity, time_constants, influence)]


def episode(model: NeuroFlow, env: gym.Env | VecEnv, seed: int = 0, max_steps: int = 200) -> Dataset:
    """Play one deterministic episode in a single env with raw observations. Returns an xarray Dataset.

    ``influence[step, past_step]`` is how far the action at ``step`` moves when the observation at ``past_step``
    is replaced by the episode's average: a share of the action's range, or of its probability.
    """
    xarray = extras.require("xarray", "plots")
    env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda single=env: single])  # type: ignore[misc]
    if env.num_envs != 1 or getattr(unwrap_vec_normalize(env), "norm_obs", False):
        raise ValueError("Inspection needs a single env that gives raw observations. Leave out VecNormalize.")
    policy, played = model.policy, _play(model, env, seed, checks.count("max_steps", max_steps, 1, MAX_STEPS))
    parts = {
        key: to_tensor(np.concatenate([s.parts[key] for s in played]), policy.device) for key in policy.layout.parts
    }
    with th.no_grad():
        real = see(policy.normalizer, policy.normalizer.statistics, policy.actor_stepper().extractor, parts)
    features, (activity, time_constants, influence) = real.features, _replay(policy, real, played)
    shown = {key: to_numpy(x) for key, x in parts.items() if not policy.layout.parts[key].is_image}
    arrays = {
        "observation": (("step", "entry"), np.concatenate([np.zeros((len(features), 0)), *shown.values()], 1)),
        "features": (("step", "feature"), to_numpy(features)),
        "action": (("step", "action_entry"), np.stack([step.action for step in played])),
        "reward": ("step", [step.reward for step in played]),
        "activity": (("step", "command"), activity),
        "time_constant": (("step", "command"), time_constants),
        "influence": (("step", "past_step"), influence),
    }
    steps, names = np.arange(len(features)), names_of(policy)
    labels = dict(entry=names.observations, action_entry=names.actions, feature=feature_names(policy))
    return xarray.Dataset(arrays, coords=dict(step=steps, past_step=steps) | labels)
