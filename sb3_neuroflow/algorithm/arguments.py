"""Checks of ``NeuroFlow``'s arguments. They run on construction and on ``load``, which bypasses ``__init__``."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_neuroflow import checks
from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.normalizer import wrapper_statistics
from sb3_neuroflow.replay import SequenceReplayBuffer
from sb3_neuroflow.replay.buffer import MAX_CAPACITY

MAX_WINDOW = 10_000
MAX_BATCH = 1_000_000
SLOWEST_TARGET = 10_000  # updates that the target critics may take to follow the critics
_EXPLORATION = ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps")
_GSDE = "NeuroFlow has no gSDE. Drop {}; for smooth exploration, pass an OrnsteinUhlenbeckActionNoise as action_noise."
_SET_BY_THE_MODEL = {"observation_space", "action_space", "lr_schedule", "elapsed_time", "uses_masks", "has_cost"}


def check_names(given: Iterable[str], constructor: Any) -> None:
    given = list(given)
    if exploration := [name for name in given if name in _EXPLORATION]:
        raise ValueError(
            f"NeuroFlow explores by sampling from its policy, not epsilon-greedily. Drop {', '.join(exploration)}; "
            "target_entropy sets how much it explores."
        )
    parameters = inspect.signature(constructor).parameters.values()
    checks.known_names("NeuroFlow", given, [p.name for p in parameters if p.kind is not p.VAR_KEYWORD][1:])


def _schedule(name: str, value: Any, high: float = np.inf) -> Any:
    """A number, a function of the progress remaining, or the zoo's ``lin_<start>``."""
    if value is None or callable(value):
        return value
    if isinstance(value, str) and value.startswith("lin_"):
        return LinearSchedule(checks.number(name, value[4:], 0, high), 0.0, 1.0)
    return checks.number(name, value, 0, high)


def _train_freq(value: Any, n_envs: int) -> tuple[int, str]:
    if isinstance(value, TrainFreq):
        value = value.frequency, value.unit.value
    frequency, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    if checks.one_of("The unit of train_freq", unit, ("step", "episode")) == "episode" and n_envs > 1:
        raise ValueError(f"train_freq in episodes needs a single env, not {n_envs}. Give it in steps.")
    if isinstance(frequency, str):
        raise ValueError(f"train_freq must be a whole number or a pair such as (1, 'episode'), but got {value!r}.")
    return checks.count("train_freq", frequency, 1), unit


def _ent_coef(value: Any) -> float | str:
    if not (isinstance(value, str) and value.startswith("auto")):
        return checks.number("ent_coef (unless it is 'auto' or 'auto_0.1')", value, 0)
    if value != "auto":
        checks.number(f"The starting value in ent_coef={value!r}", value.removeprefix("auto_"), 0, above=True)
    return value


def _action_noise(noise: Any, space: spaces.Space, n_envs: int) -> ActionNoise | None:
    if noise is None:
        return None
    if not isinstance(space, spaces.Box):
        raise ValueError(f"action_noise needs Box actions, but the action space is {space}. Drop it.")
    if not isinstance(noise, ActionNoise):
        raise ValueError(f"action_noise must be an ActionNoise, such as NormalActionNoise, but got {noise!r}.")
    single = noise.base_noise if isinstance(noise, VectorizedActionNoise) else noise
    shape = np.shape(getattr(single, "_mu", 0))  # SB3's own kinds keep their mean there
    if np.prod(shape) not in (1, np.prod(space.shape)):
        raise ValueError(f"action_noise has shape {shape}, but actions have {space.shape}. Give it that shape.")
    return single if isinstance(noise, VectorizedActionNoise) and noise.n_envs != n_envs else noise


def _refuse_unsupported(model: Any) -> None:
    if model.use_sde or model.use_sde_at_warmup:
        raise ValueError(_GSDE.format("use_sde, sde_sample_freq and use_sde_at_warmup"))
    if model.optimize_memory_usage:
        raise ValueError("Drop optimize_memory_usage: NeuroFlow's buffer always stores each observation once.")
    if not (isinstance(model.policy_class, type) and issubclass(model.policy_class, MlpLiquidPolicy)):
        raise ValueError(f"The policy must be one of {list(model.policy_aliases)}, or a subclass of MlpLiquidPolicy.")
    buffer_class = model.replay_buffer_class
    if buffer_class is not None and not (
        isinstance(buffer_class, type) and issubclass(buffer_class, SequenceReplayBuffer)
    ):
        raise ValueError(
            f"replay_buffer_class={getattr(buffer_class, '__name__', buffer_class)} cannot keep hidden states. Drop it "
            "and its replay_buffer_kwargs. For n-step returns pass n_steps. HER's relabelled goals would not match "
            "the stored states: use SB3's SAC for HER, or give NeuroFlow a dense reward."
        )
    if buffer_class is None:
        checks.known_names("replay_buffer_kwargs", model.replay_buffer_kwargs, ["handle_timeout_termination"])
    if model.target_update_interval > max(model.tau * SLOWEST_TARGET, 100):
        raise ValueError(
            f"target_update_interval={model.target_update_interval} with tau={model.tau} would all but freeze the "
            "target critics, which move only a share tau each time. Drop target_update_interval, "
            "or pass tau=1.0 for DQN's hard copies."
        )


def policy_arguments(model: Any) -> dict[str, Any]:
    """``policy_kwargs``, checked by name."""
    # As in SAC without gSDE, log_std_init has no effect.
    given = {name: value for name, value in model.policy_kwargs.items() if name != "log_std_init"}
    if gsde := [name for name in given if name in ("use_sde", "use_expln", "clip_mean")]:
        raise ValueError(_GSDE.format(f"{', '.join(gsde)} from policy_kwargs"))
    if model.policy_class.__init__ is MlpLiquidPolicy.__init__:
        known = inspect.signature(MlpLiquidPolicy.__init__).parameters.keys() - _SET_BY_THE_MODEL - {"self"}
        checks.known_names("policy_kwargs", given, known)
    return given


def check_arguments(model: Any) -> None:
    """Replace each of the model's arguments by its checked form."""
    counts = dict(
        buffer_size=(1, MAX_CAPACITY),
        learning_starts=(0, np.inf),
        batch_size=(1, MAX_BATCH),
        sequence_length=(1, MAX_WINDOW),
        burn_in=(0, MAX_WINDOW),
        gradient_steps=(-1, np.inf),
        target_update_interval=(1, np.inf),
    )
    for name, limits in counts.items():
        setattr(model, name, checks.count(name, getattr(model, name), *limits))
    if model.learning_rate is None:
        raise ValueError("learning_rate must be a number or a schedule, but got None.")
    for name in ("learning_rate", "critic_learning_rate", "ent_coef_learning_rate"):
        setattr(model, name, _schedule(name, getattr(model, name)))
    for name in ("priority_exponent", "importance_exponent"):
        setattr(model, name, _schedule(name, getattr(model, name), 1))
    model.gamma = checks.number("gamma", model.gamma, 0, 1)
    model.tau = checks.number("tau", model.tau, 0, 1)
    model.burst_probability = checks.number("burst_probability", model.burst_probability, 0, 1)
    model.train_freq = _train_freq(model.train_freq, model.n_envs)
    model.ent_coef = _ent_coef(model.ent_coef)
    model.action_noise = _action_noise(model.action_noise, model.action_space, model.n_envs)
    checks.one_of("compile", model.compile, ("auto", True, False))
    checks.one_of("prioritized_replay", model.prioritized_replay, (True, False))
    if model.n_steps is not None:
        model.n_steps = checks.count("n_steps", model.n_steps, 1, MAX_WINDOW)
    if model.seed is not None:
        model.seed = checks.count("seed", model.seed, 0, 2**32 - 1)
    if model.target_entropy != "auto":
        model.target_entropy = checks.number("target_entropy (unless it is 'auto')", model.target_entropy)
    if model.max_grad_norm not in (None, np.inf):
        model.max_grad_norm = checks.number("max_grad_norm", model.max_grad_norm, 0, above=True)
    if model.cost_limit is not None:
        model.cost_limit = checks.number("cost_limit", model.cost_limit, 0)
    if np.shape(model.cost_gains) != (3,):
        raise ValueError(f"cost_gains must be the three gains (P, I, D), but got {model.cost_gains!r}.")
    model.cost_gains = tuple(checks.number("Each of cost_gains", gain, 0) for gain in model.cost_gains)
    _refuse_unsupported(model)


def check_env(env: VecEnv, uses_masks: bool) -> None:
    """Refuse an env whose raw observations or masks the model cannot get at."""
    wrapper = unwrap_vec_normalize(env)
    outer = env.observation_space
    for key, statistics in wrapper_statistics(wrapper).items():
        if (outer[key] if isinstance(outer, spaces.Dict) else outer).shape != statistics.mean.shape:
            raise ValueError(
                "A wrapper outside VecNormalize, such as VecFrameStack, reshapes the observations, so their raw values "
                "cannot be stored. Make VecNormalize the outer one, or drop it: NeuroFlow normalises by itself."
            )
    if uses_masks != env.has_attr("action_masks"):
        has, lacks = ("model", "env") if uses_masks else ("env", "model")
        raise ValueError(
            f"The {has} has action masks and the {lacks} does not. Use an env like the one it was built on."
        )
