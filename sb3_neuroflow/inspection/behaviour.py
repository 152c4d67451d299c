"""What goes on inside the actor over one episode."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize
from torch import Tensor

from sb3_neuroflow import checks, extras
from sb3_neuroflow.algorithm.neuroflow import NeuroFlow
from sb3_neuroflow.inspection.structure import feature_names
from sb3_neuroflow.liquid.arrays import to_numpy
from sb3_neuroflow.liquid.cells import CELLS
from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.stepper import features_of

MAX_STEPS = 2000  # influence takes time and memory that grow with the square of the steps


def _play(model: NeuroFlow, env: VecEnv, seed: int, max_steps: int) -> dict[str, list[Any]]:
    env.seed(seed)
    controller, observation = model.controller(), env.reset()
    steps: dict[str, list[Any]] = {"parts": [], "masks": [], "action": [], "reward": []}
    for _ in range(max_steps):
        masks = np.stack(env.env_method("action_masks")) if model.uses_action_masks else None
        action = controller.act(observation, action_masks=masks)
        parts = model.policy.layout.read(observation)[0]
        observation, reward, done, _ = env.step(action)
        for name, value in zip(steps, (parts, masks, action.ravel(), reward[0]), strict=True):
            steps[name].append(value)
        if done[0]:
            break
    return steps


@th.no_grad()
def _replay(policy: MlpLiquidPolicy, features: Tensor, elapsed: Tensor | None, masks: list[Any]) -> list[np.ndarray]:
    """Activity, time constants and influence. Row 0 sees the real episode; row s + 1 misses step s."""
    actor, actions, steps = policy.averaged_actor, policy.actions, len(features)
    w, average = actor.weights(), features.mean(0)
    memory, previous = features.new_zeros(steps + 1, actor.n_command), features.new_zeros(steps + 1, actions.n_features)
    activity, time_constants, influence = [], [], []
    for t in range(steps):
        seen = features[t].repeat(steps + 1, 1)
        seen[t + 1] = average
        inputs = th.cat((seen, previous), 1)
        gates = actor.drive(w, inputs[:1])[1] + memory[:1] @ w["recurrent"]
        inter, memory = actor.step(w, inputs, memory, None if elapsed is None else elapsed[t])
        outputs = actor.read_out(w, inter, memory)
        legal = None if masks[t] is None else th.tensor(masks[t], dtype=th.bool, device=features.device)
        previous = actions.features(actions.choose(outputs, None, legal))
        leaning = actions.policy_terms(outputs, th.zeros_like(previous), legal).features
        sway = (leaning[1:] - leaning[0]).abs().sum(1) / (2 * actions.size)
        activity.append(memory[0].clone())
        time_constants.append(CELLS[actor.cell].time_constant(gates[0, : actor.n_command]))
        influence.append(sway.masked_fill(th.arange(steps, device=sway.device) > t, th.nan))
    return [to_numpy(th.stack(rows)) for rows in (activity, time_constants, influence)]


def episode(model: NeuroFlow, env: Any, seed: int = 0, max_steps: int = 200) -> Any:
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
        key: th.tensor(np.concatenate([p[key] for p in played["parts"]]), device=policy.device)
        for key in policy.layout.parts
    }
    normalizer, statistics = policy.normalizer, policy.normalizer.arrays(numpy=False)
    with th.no_grad():
        features = features_of(policy.averaged_actor, normalizer, normalizer.prepare(statistics, parts))
    activity, time_constants, influence = _replay(
        policy, features, normalizer.elapsed(statistics, parts), played["masks"]
    )
    shown = {key: to_numpy(x) for key, x in parts.items() if not policy.layout.parts[key].is_image}
    arrays = {
        "observation": (("step", "entry"), np.concatenate([np.zeros((len(features), 0)), *shown.values()], 1)),
        "features": (("step", "feature"), to_numpy(features)),
        "action": (("step", "action_entry"), np.stack(played["action"])),
        "reward": ("step", played["reward"]),
        "activity": (("step", "command"), activity),
        "time_constant": (("step", "command"), time_constants),
        "influence": (("step", "past_step"), influence),
    }
    steps, entries = np.arange(len(features)), [f"{key}[{i}]" for key, x in shown.items() for i in range(x.shape[1])]
    return xarray.Dataset(
        arrays, coords=dict(step=steps, past_step=steps, entry=entries, feature=feature_names(policy))
    )
