"""Each of ``NeuroFlow``'s arguments once: its default, its check and its meaning.

As in SB3, the arguments live on as attributes of the model, where users may change them at any time. ``SettingsReader``
notices that, so the same checks serve construction, ``load`` and a callback that sets ``model.gamma``.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from sb3_neuroflow import checks
from sb3_neuroflow.learning.rate import FallingRate
from sb3_neuroflow.networks.policy import MlpLiquidPolicy, Traits
from sb3_neuroflow.replay.buffer import MAX_CAPACITY, SequenceReplayBuffer
from sb3_neuroflow.replay.hindsight import KEYWORDS, HindsightBuffer
from sb3_neuroflow.spaces.observations import ElapsedTime
from sb3_neuroflow.watch import same_objects

Check = Callable[[str, Any], object]  # takes the argument's name and value, and returns the value in its proper form

MAX_WINDOW = 10_000
MAX_BATCH = 1_000_000
SLOWEST_TARGET = 10_000  # updates that the target critics may take to follow the critics
_EXPLORATION = ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps")
_LONGEST_USEFUL_RETURN = 100  # steps
_PPO_ARGUMENTS = [
    "n_epochs",
    "gae_lambda",
    "clip_range",
    "clip_range_vf",
    "normalize_advantage",
    "vf_coef",
    "target_kl",
    "rollout_buffer_class",
    "rollout_buffer_kwargs",
    "rms_prop_eps",
    "use_rms_prop",
]
_PPO_POLICY_ARGUMENTS = [
    "lstm_hidden_size",
    "n_lstm_layers",
    "shared_lstm",
    "enable_critic_lstm",
    "lstm_kwargs",
    "ortho_init",
    "full_std",
    "squash_output",
]
_SAC_NOISE = ("log_std_init", "use_sde", "use_expln", "clip_mean")  # the model reads the first; the rest have no effect
_SET_BY_THE_MODEL = {"self", "observation_space", "action_space", "lr_schedule", *Traits._fields}


def value_at(schedule: float | Schedule, progress_remaining: float) -> float:
    return float(schedule(max(progress_remaining, 0.0))) if callable(schedule) else float(schedule)


def _count(low: int, high: float = math.inf) -> Check:
    return partial(checks.count, low=low, high=high)


def _unless(exception: object, check: Check) -> Check:
    return lambda name, value: value if type(value) is type(exception) and value == exception else check(name, value)


def _refused(remedy: str) -> Check:
    def check(name: str, value: object) -> bool:
        if value:
            raise ValueError(remedy)
        return False

    return check


def _schedule(name: str, value: float | str | Schedule, high: float = math.inf) -> float | Schedule:
    """A number, a function of the progress remaining, or the zoo's ``lin_<start>``."""
    if callable(value):
        return value
    if isinstance(value, str) and value.startswith("lin_"):
        return LinearSchedule(checks.number(name, value[4:], 0, high), 0.0, 1.0)
    return checks.number(name, value, 0, high)


def _learning_rate(name: str, value: float | str | Schedule | None) -> float | Schedule:
    if value is None or isinstance(value, FallingRate):
        return FallingRate(FallingRate.FIRST)
    return _schedule(name, value)


def _train_freq(name: str, value: object) -> TrainFreq:
    if isinstance(value, TrainFreq):
        value = value.frequency, value.unit.value
    frequency, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    checks.one_of("The unit of train_freq", unit, ("step", "episode"))
    if isinstance(frequency, str):
        raise ValueError(f"train_freq must be a whole number or a pair such as (1, 'episode'), but got {value!r}.")
    return TrainFreq(checks.count(name, frequency, 1), TrainFrequencyUnit(unit))


def _ent_coef(name: str, value: float | str) -> float | str:
    if not (isinstance(value, str) and value.startswith("auto")):
        return checks.number("ent_coef (unless it is 'auto' or 'auto_0.1')", value, 0)
    if value != "auto":
        checks.number(f"The starting value in ent_coef={value!r}", value.removeprefix("auto_"), 0, above=True)
    return value


def _noise(name: str, noise: object) -> ActionNoise:
    if not isinstance(noise, ActionNoise):
        raise ValueError(f"action_noise must be an ActionNoise, such as NormalActionNoise, but got {noise!r}.")
    return noise


def _gains(name: str, gains: tuple[float, ...]) -> tuple[float, ...]:
    if np.shape(gains) != (3,):
        raise ValueError(f"cost_gains must be the three gains (P, I, D), but got {gains!r}.")
    return tuple(checks.number("Each of cost_gains", gain, 0) for gain in gains)


def key_names(name: str, given: object) -> tuple[str, ...]:
    keys = (given,) if isinstance(given, str) else given
    if not isinstance(keys, list | tuple | set) or not all(isinstance(key, str) for key in keys):
        raise ValueError(f"{name} must be a list of the observation's keys, but got {given!r}.")
    return tuple(sorted(keys))


def _buffer_class(name: str, given: object) -> type[SequenceReplayBuffer]:
    if given is HerReplayBuffer:
        return HindsightBuffer
    if not (isinstance(given, type) and issubclass(given, SequenceReplayBuffer)):
        raise ValueError(
            f"replay_buffer_class={getattr(given, '__name__', given)} cannot keep hidden states. Drop it and its "
            "replay_buffer_kwargs, or derive it from SequenceReplayBuffer. For n-step returns pass n_steps, and for "
            "hindsight SB3's own HerReplayBuffer."
        )
    return given


def _argument[T](default: T, check: Check = lambda name, value: value, fixed: bool = False) -> T:
    """:param fixed: whether the networks or the buffer are built from it, so that it cannot change afterwards"""
    return field(default=default, metadata=dict(check=check, fixed=fixed))


_share = partial(checks.number, low=0, high=1)
_flag = partial(checks.one_of, choices=(True, False))


@dataclass(frozen=True)
class Settings:
    """The arguments in their checked form. ``docs/parameters.md`` describes them at more length."""

    learning_rate: float | Schedule = _argument(FallingRate(FallingRate.FIRST), _learning_rate)
    """For the actor, and for the next two unless they are given. None means the default."""
    critic_learning_rate: float | Schedule | None = _argument(None, _unless(None, _schedule))
    ent_coef_learning_rate: float | Schedule | None = _argument(None, _unless(None, _schedule))
    max_grad_norm: float | None = _argument(
        10.0, _unless(None, _unless(math.inf, partial(checks.number, low=0, above=True)))
    )
    """For each network; None turns clipping off."""
    gamma: float = _argument(0.99, _share)
    """The discount."""
    n_steps: int | None = _argument(None, _unless(None, _count(1, MAX_WINDOW)))
    """Steps in a return; None leaves that to the learning rule."""
    tau: float = _argument(0.05, _share)
    """How far the target critics move towards the critics."""
    target_update_interval: int = _argument(1, _count(1))
    """Updates between those moves."""
    ent_coef: float | str = _argument("auto", _ent_coef)
    """The temperature in the env's reward units, or "auto" to learn it, or "auto_0.1" to learn it from 0.1."""
    target_entropy: float | str = _argument("auto", _unless("auto", checks.number))
    """What a learned temperature steers the policy's entropy towards."""

    smoothness: float = _argument(0.0, partial(checks.number, low=0, high=1000))
    """How much the policy avoids moving its action; 1 gives about the movement of a well-tuned PI loop."""

    batch_size: int = _argument(128, _count(1, MAX_BATCH))
    """Transitions in an update, rounded up to whole windows."""
    sequence_length: int | None = _argument(None, _unless(None, _count(1, MAX_WINDOW)))
    """Steps in the windows that the memory learns from; None mixes lengths."""
    burn_in: int = _argument(0, _count(0, MAX_WINDOW))
    """Steps before each window that only refresh its state."""
    prioritized_replay: bool = _argument(False, _flag)
    """Whether windows are sampled by their TD error."""
    priority_exponent: float | Schedule = _argument(0.5, partial(_schedule, high=1))
    """How strongly; 0 samples uniformly."""
    importance_exponent: float | Schedule = _argument(1.0, partial(_schedule, high=1))
    """How much of the resulting bias is undone."""

    buffer_size: int = _argument(1_000_000, _count(1, MAX_CAPACITY))
    """Steps kept."""
    learning_starts: int = _argument(0, _count(0))
    """Steps that the buffer must have collected before updates begin. None becomes the ``usual_warm_up``."""
    train_freq: int | tuple[int, str] | TrainFreq = _argument(1, _train_freq)
    """Vector steps, or episodes, between rounds of updates."""
    gradient_steps: int = _argument(-1, _count(-1))
    """Updates in a round; -1 means one for each transition collected, or for each step of a whole team."""
    action_noise: ActionNoise | None = _argument(None, _unless(None, _noise))
    """Added to Box actions while collecting."""
    burst_probability: float | None = _argument(None, _unless(None, _share))
    """The chance, at each step, that one random action starts to be held for a while; None adapts it."""
    use_sde: bool = _argument(False, _flag)
    """Whether the policy's noise is held over time and depends on the state while collecting."""
    sde_sample_freq: int = _argument(-1, _count(-1))
    """Steps for which it is held; -1 holds it until the next round of updates."""
    use_sde_at_warmup: bool = _argument(False, _flag)
    """Whether the warm-up uses it too, in place of uniformly random actions."""
    seed: int | None = _argument(None, _unless(None, _count(0, 2**32 - 1)))
    """For the wiring, the weights, the env and all sampling."""

    cost_limit: float | None = _argument(None, _unless(None, partial(checks.number, low=0)))
    """The most that ``info["cost"]`` may sum to over an average episode."""
    cost_gains: tuple[float, float, float] = _argument((0.2, 0.06, 0.2), _gains)
    """The P, I and D gains of the multiplier that keeps to it."""
    elapsed_time: ElapsedTime = _argument(None, fixed=True)
    """The observation entry that holds the time since the last step. ``ObservationLayout`` checks it."""
    critic_only: tuple[str, ...] | None = _argument(None, _unless(None, key_names), fixed=True)
    """The keys of a Dict observation that the actor never reads; None asks the env for its ``critic_only``."""
    compile: bool | str = _argument("auto", partial(checks.one_of, choices=("auto", True, False)))
    """False is plain torch, "auto" takes the fast path where it can, and True demands it."""

    policy_kwargs: dict[str, Any] | None = _argument(None, fixed=True)
    """For the policy, which checks them."""
    replay_buffer_class: type[SequenceReplayBuffer] | None = _argument(None, _unless(None, _buffer_class), fixed=True)
    replay_buffer_kwargs: dict[str, Any] | None = _argument(None, fixed=True)

    optimize_memory_usage: bool = _argument(
        False, _refused("Drop optimize_memory_usage: NeuroFlow's buffer always stores each observation once.")
    )

    @property
    def learns_temperature(self) -> bool:
        return isinstance(self.ent_coef, str)


NAMES = tuple(argument.name for argument in fields(Settings))
SCHEDULES = (
    "learning_rate",
    "critic_learning_rate",
    "ent_coef_learning_rate",
    "priority_exponent",
    "importance_exponent",
)
_FIXED = tuple(argument.name for argument in fields(Settings) if argument.metadata["fixed"])
_read_arguments = itemgetter(*NAMES, "lr_schedule")


def _fit_noise(noise: ActionNoise, space: spaces.Space, n_envs: int) -> ActionNoise:
    if not isinstance(space, spaces.Box):
        raise ValueError(f"action_noise needs Box actions, but the action space is {space}. Drop it.")
    single = noise.base_noise if isinstance(noise, VectorizedActionNoise) else noise
    shape = np.shape(getattr(single, "_mu", 0))  # SB3's own kinds keep their mean there
    if np.prod(shape) not in (1, np.prod(space.shape)):
        raise ValueError(f"action_noise has shape {shape}, but actions have {space.shape}. Give it that shape.")
    if isinstance(noise, VectorizedActionNoise) and noise.n_envs == n_envs:
        return noise
    return VectorizedActionNoise(single, n_envs) if n_envs > 1 else single


def usual_warm_up(space: spaces.Space) -> int:
    """With few random steps for each joint, a body learns first whatever its first episode happened to show."""
    return min(max(500 * math.prod(space.shape), 1000), 5000) if isinstance(space, spaces.Box) else 1000


def _checked(attributes: dict[str, Any]) -> Settings:
    if attributes["learning_starts"] is None:
        attributes = attributes | {"learning_starts": usual_warm_up(attributes["action_space"])}
    given = {f.name: f.metadata["check"](f.name, attributes[f.name]) for f in fields(Settings)}
    n_envs, interval = attributes["n_envs"], given["target_update_interval"]
    if given["train_freq"].unit is TrainFrequencyUnit.EPISODE and n_envs > 1:
        raise ValueError(f"train_freq in episodes needs a single env, not {n_envs}. Give it in steps.")
    if given["action_noise"] is not None:
        given["action_noise"] = _fit_noise(given["action_noise"], attributes["action_space"], n_envs)
    if given["replay_buffer_class"] in (None, HindsightBuffer):
        known = ["handle_timeout_termination", *(KEYWORDS if given["replay_buffer_class"] else ())]
        checks.known_names("replay_buffer_kwargs", given["replay_buffer_kwargs"] or {}, known)
    if given["use_sde"] and not isinstance(attributes["action_space"], spaces.Box):
        raise ValueError("generalized State-Dependent Exploration (gSDE) needs Box actions. Drop use_sde.")
    if interval > max(given["tau"] * SLOWEST_TARGET, 100):
        raise ValueError(
            f"target_update_interval={interval} with tau={given['tau']} would all but freeze the "
            "target critics, which move only a share tau each time. Drop target_update_interval, "
            "or pass tau=1.0 for DQN's hard copies."
        )
    return Settings(**given)


def _contents(value: object) -> list[object]:
    """In a list, since those compare by identity first, and some values have no plain equality."""
    return list(value.items()) if isinstance(value, dict) else [value]


class SettingsReader:
    """Turns a model's attributes into ``Settings``, and again whenever one of them has been set."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self._accept(attributes, _checked(attributes))

    @staticmethod
    def _look(attributes: dict[str, Any]) -> tuple[object, ...]:
        dicts = attributes["policy_kwargs"] or {}, attributes["replay_buffer_kwargs"] or {}
        return *_read_arguments(attributes), *dicts[0].values(), *dicts[1].values()

    def _accept(self, attributes: dict[str, Any], settings: Settings) -> None:
        attributes.update(vars(settings), lr_schedule=FloatSchedule(settings.learning_rate))
        self.settings, self._seen, self._lr_schedule = settings, self._look(attributes), attributes["lr_schedule"]
        self._fixed: dict[str, Any] = {
            name: dict(x) if isinstance(x := attributes[name], dict) else x for name in _FIXED
        }

    def is_current(self, attributes: dict[str, Any]) -> bool:
        return same_objects(self._look(attributes), self._seen)

    def read_again(self, attributes: dict[str, Any], also_check: Callable[[Settings], None]) -> Settings:
        """Take over what has been set. If that is refused, the attributes go back to what they were."""
        try:
            if attributes["lr_schedule"] is not self._lr_schedule:  # SB3's users change the rate there
                attributes["learning_rate"] = attributes["lr_schedule"]
            fixed = [name for name in _FIXED if _contents(attributes[name]) != _contents(self._fixed[name])]
            if (attributes["cost_limit"] is None) != (self.settings.cost_limit is None):
                fixed.append("whether there is a cost_limit")
            if fixed:
                raise ValueError(
                    f"The networks and the buffer are built, so {fixed[0]} cannot change. Build a new model."
                )
            settings = _checked(attributes)
            also_check(settings)
        except Exception:
            self._accept(attributes, Settings(**vars(self.settings) | self._fixed))
            raise
        self._accept(attributes, settings)
        return settings


def refuse_ppo_arguments(policy: object, n_steps: object, unknown: Iterable[str], policy_kwargs: Iterable[str]) -> None:
    """A call that was written for PPO or RecurrentPPO gets one error, which lists all that must go."""
    foreign = [name for name in unknown if name in _PPO_ARGUMENTS]
    foreign += [f"policy_kwargs[{name!r}]" for name in policy_kwargs if name in _PPO_POLICY_ARGUMENTS]
    is_lstm = isinstance(policy, str) and policy.endswith("LstmPolicy")
    is_rollout = n_steps is not None and checks.number("n_steps", n_steps) > _LONGEST_USEFUL_RETURN
    if not (foreign or is_lstm or is_rollout):
        return
    advice = [f"Name the policy {str(policy).replace('Lstm', '')!r}."] * is_lstm
    if n_steps is not None:
        foreign.append("n_steps")
        advice.append(
            f"Here n_steps is the length of a return, at most {_LONGEST_USEFUL_RETURN}, and not of a rollout."
        )
    raise ValueError(
        " ".join(["This call is written for PPO.", *[f"Drop {', '.join(foreign)}."] * bool(foreign), *advice])
        + " PPO's learning_rate, batch_size and ent_coef do not suit NeuroFlow either, so start from the defaults."
    )


def check_names(given: Iterable[str], algorithm: type) -> None:
    """Refuse keywords that neither this class nor one that it derives from takes."""
    given = list(given)
    if exploration := [name for name in given if name in _EXPLORATION]:
        raise ValueError(
            f"NeuroFlow explores by sampling from its policy, not epsilon-greedily. Drop {', '.join(exploration)}; "
            "target_entropy sets how much it explores."
        )
    constructors = [kind.__init__ for kind in algorithm.__mro__ if not kind.__module__.startswith("stable_baselines3")]  # type: ignore[misc]
    parameters = [p for constructor in constructors for p in inspect.signature(constructor).parameters.values()]
    checks.known_names(
        "NeuroFlow", given, {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} - {"self"}
    )


def traits_of(attributes: Mapping[str, Any], hindsight: bool) -> Traits:
    """From a model's attributes, or a checkpoint's."""
    return Traits(
        attributes["elapsed_time"],
        attributes["uses_action_masks"],
        attributes["cost_limit"] is not None,
        tuple(attributes["critic_only"] or ()),
        hindsight,
    )


def policy_arguments(policy_class: object, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """``policy_kwargs``, checked by name."""
    if not (isinstance(policy_class, type) and issubclass(policy_class, MlpLiquidPolicy)):
        raise ValueError("The policy must be named, as in 'MlpLiquidPolicy', or be a subclass of MlpLiquidPolicy.")
    given = {name: value for name, value in policy_kwargs.items() if name not in _SAC_NOISE}
    if policy_class.__init__ is MlpLiquidPolicy.__init__:
        checks.known_names(
            "policy_kwargs", given, inspect.signature(MlpLiquidPolicy.__init__).parameters.keys() - _SET_BY_THE_MODEL
        )
    return given
