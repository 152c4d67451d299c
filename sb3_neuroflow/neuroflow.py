"""``NeuroFlow``: takes SB3's arguments and calls, and hands the work to a collector and a learner."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_neuroflow import acceleration, checks
from sb3_neuroflow.acting.answers import Answers, Question, Values, ask_trajectory
from sb3_neuroflow.acting.collector import Choice, Collector, Episodes
from sb3_neuroflow.acting.controller import Controller
from sb3_neuroflow.envs.wrappers import with_flat_observations
from sb3_neuroflow.interrupts import InterruptGuard
from sb3_neuroflow.learning import refresh
from sb3_neuroflow.learning.learner import Learner, Run
from sb3_neuroflow.learning.multiplier import Multiplier
from sb3_neuroflow.networks.policy import CnnLiquidPolicy, MlpLiquidPolicy, MultiInputLiquidPolicy, Traits
from sb3_neuroflow.offline import OfflineAlgorithm
from sb3_neuroflow.replay import HindsightBuffer, SequenceReplayBuffer
from sb3_neuroflow.settings import (
    NAMES,
    Settings,
    SettingsReader,
    check_names,
    policy_arguments,
    refuse_ppo_arguments,
    traits_of,
)
from sb3_neuroflow.spaces import action_type
from sb3_neuroflow.spaces.envs import attribute, check_env, has_action_masks, with_any_bounds
from sb3_neuroflow.spaces.nested import flat_space
from sb3_neuroflow.spaces.observations import ElapsedTime, Observation, ObservationLayout
from sb3_neuroflow.spaces.team import IDLE

_SDE_GAIN = 1.5  # SAC sums gSDE's noise over its last layer, which raises the log of its size by about this much


@dataclass
class _Rollout:
    """A ``TrainFreq`` that we can cut short, since SB3's loop would go on stepping an env that has been replaced."""

    frequency: int
    unit: TrainFrequencyUnit


class NeuroFlow(OfflineAlgorithm):
    """Soft Actor-Critic with small, sparse, recurrent liquid networks, for continuous and discrete actions.

    Arguments that SB3's SAC has keep their meaning; ``docs/parameters.md`` describes them all.

        >>> model = NeuroFlow("MlpLiquidPolicy", "Pendulum-v1", seed=0).learn(8_000)
        >>> action, state = model.predict(obs, state=state, episode_start=starts, deterministic=True)
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpLiquidPolicy": MlpLiquidPolicy,
        "CnnLiquidPolicy": CnnLiquidPolicy,
        "MultiInputLiquidPolicy": MultiInputLiquidPolicy,
        "MlpPolicy": MlpLiquidPolicy,
        "CnnPolicy": CnnLiquidPolicy,
        "MultiInputPolicy": MultiInputLiquidPolicy,
    }
    cost_limit: float | None
    elapsed_time: ElapsedTime

    def __init__(
        self,
        policy: str | type[MlpLiquidPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = Settings.learning_rate,
        buffer_size: int = Settings.buffer_size,
        learning_starts: int = Settings.learning_starts,
        batch_size: int = Settings.batch_size,
        tau: float = Settings.tau,
        gamma: float = Settings.gamma,
        train_freq: int | tuple[int, str] | TrainFreq = Settings.train_freq,
        gradient_steps: int = Settings.gradient_steps,
        action_noise: ActionNoise | None = Settings.action_noise,
        replay_buffer_class: type[SequenceReplayBuffer] | None = Settings.replay_buffer_class,
        replay_buffer_kwargs: dict[str, Any] | None = Settings.replay_buffer_kwargs,
        optimize_memory_usage: bool = Settings.optimize_memory_usage,
        n_steps: int | None = Settings.n_steps,
        ent_coef: str | float = Settings.ent_coef,
        target_update_interval: int = Settings.target_update_interval,
        target_entropy: str | float = Settings.target_entropy,
        use_sde: bool = Settings.use_sde,
        sde_sample_freq: int = Settings.sde_sample_freq,
        use_sde_at_warmup: bool = Settings.use_sde_at_warmup,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = Settings.policy_kwargs,
        verbose: int = 0,
        seed: int | None = Settings.seed,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        smoothness: float = Settings.smoothness,
        sequence_length: int | None = Settings.sequence_length,
        burn_in: int = Settings.burn_in,
        critic_learning_rate: float | Schedule | None = Settings.critic_learning_rate,
        ent_coef_learning_rate: float | Schedule | None = Settings.ent_coef_learning_rate,
        max_grad_norm: float | None = Settings.max_grad_norm,
        burst_probability: float | None = Settings.burst_probability,
        prioritized_replay: bool = Settings.prioritized_replay,
        priority_exponent: float | Schedule = Settings.priority_exponent,
        importance_exponent: float | Schedule = Settings.importance_exponent,
        cost_limit: float | None = Settings.cost_limit,
        cost_gains: tuple[float, float, float] = Settings.cost_gains,
        elapsed_time: ElapsedTime = Settings.elapsed_time,
        critic_only: Sequence[str] | None = Settings.critic_only,
        compile: bool | str = Settings.compile,
        **unknown: object,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in NAMES}
        refuse_ppo_arguments(policy, n_steps, unknown, policy_kwargs or ())
        check_names(unknown, NeuroFlow)
        if isinstance(policy, str):
            checks.one_of("policy", policy, self.policy_aliases)
        if env is not None:
            env = maybe_make_env(env, verbose)
            if policy in ("MlpPolicy", "CnnPolicy") and isinstance(env.observation_space, spaces.Tuple):
                policy = "MultiInputPolicy"  # SB3 asks for that name, since a Tuple becomes a Dict
            # Our errors name the remedy, so they come before SB3's assertions.
            ObservationLayout(flat_space(env.observation_space))
            action_type(env.action_space)
        elif _init_setup_model:
            raise ValueError("NeuroFlow needs an env, to read its spaces. Pass one, or use NeuroFlow.load().")
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        vars(self).update(
            given, policy_kwargs=dict(policy_kwargs or {}), replay_buffer_kwargs=dict(replay_buffer_kwargs or {})
        )
        if isinstance(strategy := self.replay_buffer_kwargs.get("goal_selection_strategy"), Enum):
            self.replay_buffer_kwargs["goal_selection_strategy"] = strategy.name.lower()  # an enum is saved as code
        if checks.number("smoothness", smoothness, 0):
            self.policy_kwargs.setdefault("integral_action", True)
        self.cost_multiplier = Multiplier()
        self.uses_action_masks = self.env is not None and has_action_masks(self.env)
        if critic_only is None:
            self.critic_only = attribute(self.env, "critic_only") or ()
        self._requested_device = device
        self._rng: np.random.Generator | None = None
        self._episodes: Episodes | None = None  # None where the envs must be reset before the next step
        self._episodes_step = 0  # the value of `num_timesteps` at which they stood there
        self._forget_helpers()
        if _init_setup_model:
            self._setup_model()
            self._attach_env()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return OfflineAlgorithm._wrap_env(with_flat_observations(env), verbose, monitor_wrapper)

    def _forget_helpers(self) -> None:
        """All that can be rebuilt. It points into this model's own memory, so it is neither saved nor copied."""
        self._learner: Learner | None = None
        self._collector: Collector | None = None
        self._choice: Choice | None = None  # from choosing an action until it is stored
        self._rollout = _Rollout(0, TrainFrequencyUnit.STEP)
        self._guard = InterruptGuard()

    def _excluded_save_params(self) -> list[str]:
        helpers = ["_learner", "_collector", "_choice", "_rollout", "_guard", "_settings"]
        return [*super()._excluded_save_params(), *helpers, "_requested_device", "lr_schedule"]

    def __getstate__(self) -> dict[str, object]:
        self._current()
        return vars(self) | {"_learner": None, "_collector": None}

    actor = property(lambda self: self.policy.actor, lambda self, actor: setattr(self.policy, "actor", actor))
    critic = property(lambda self: self.policy.critic, lambda self, critic: setattr(self.policy, "critic", critic))
    critic_target = property(lambda self: self.policy.critic_target)
    ent_coef_optimizer = property(
        lambda self: self.policy.units.optimizer, lambda self, new: setattr(self.policy.units, "optimizer", new)
    )

    # Building, and following what users change

    def _setup_model(self) -> None:
        self._settings = SettingsReader(vars(self))
        saved_rng = self._rng
        self.set_random_seed(self.seed)
        self._rng = saved_rng or self._rng or np.random.default_rng(int(th.randint(2**62, ())))
        options = policy_arguments(self.policy_class, self.policy_kwargs) | self._traits()._asdict()
        policy = cast(
            MlpLiquidPolicy, self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **options)
        )
        if self.use_sde and "log_std_init" in self.policy_kwargs:
            policy.start_noise_at(checks.number("log_std_init", self.policy_kwargs["log_std_init"]) + _SDE_GAIN)
        if (agents := attribute(self.env, "agent_spaces")) is not None:
            policy.labels["agents"] = {str(name): pair for name, pair in agents.items()}
            policy.labels["agent_choices"] = attribute(self.env, "agent_choices")
        self.policy = policy.place(self._requested_device)
        if policy.device.type != self.device.type:
            self.device = policy.device
            if self.verbose:
                print("Using cpu device instead: for networks this small it is quicker")
        self.replay_buffer = self.replay_buffer or self._empty_buffer()
        settings, learner = self._current()
        if self.env is not None:
            learner.check(settings)
            if shortage := self.replay_buffer.memory_shortage(self.replay_buffer.capacity):
                warnings.warn(shortage, stacklevel=3)

    def _traits(self) -> Traits:
        return traits_of(vars(self), issubclass(self.replay_buffer_class or object, HindsightBuffer))

    def _empty_buffer(self) -> SequenceReplayBuffer:
        traits = self._traits()
        options: dict[str, Any] = dict(
            elapsed_time=traits.elapsed_time, uses_masks=traits.uses_masks, has_cost=traits.has_cost
        )
        options |= self.replay_buffer_kwargs
        options |= dict(device=self.device, n_envs=self.n_envs, state_widths=self.policy.state_layout.memory_widths)
        buffer_class = self._settings.settings.replay_buffer_class or SequenceReplayBuffer
        if buffer_class.sample is not SequenceReplayBuffer.sample:
            warnings.warn(
                f"Training never calls {buffer_class.__name__}.sample. To change batches, override windows.",
                stacklevel=4,
            )
        return buffer_class(self.buffer_size, self.observation_space, self.action_space, **options)

    def _current(self) -> tuple[Settings, Learner]:
        reader, learner = self._settings, self._learner
        policy = vars(self.policy)["_modules"].get("_orig_mod", self.policy)  # torch.compile wraps it
        if learner is None or learner.policy is not policy:
            self._check_policy(policy)
            learner = self._learner = Learner(policy, reader.settings)
        if self.replay_buffer is not None and self.replay_buffer.state_widths != policy.state_layout.memory_widths:
            self._follow_sizes(policy.state_layout.memory_widths)
        if isinstance(buffer := self.replay_buffer, HindsightBuffer) and self.env not in (None, buffer.env):
            buffer.attach(self.env)
        if not reader.is_current(vars(self)):
            before, now = reader.settings, reader.read_again(vars(self), learner.check)
            if now.seed != before.seed:
                self.set_random_seed(now.seed)
            if now.buffer_size != before.buffer_size:
                self.replay_buffer.adapt(self.n_envs, now.buffer_size)
        return reader.settings, learner

    def _check_policy(self, policy: object) -> None:
        ours = self.observation_space, self.action_space, self._traits()
        if not isinstance(policy, MlpLiquidPolicy) or ours != (
            policy.observation_space,
            policy.action_space,
            policy.traits,
        ):
            raise ValueError(
                "A policy that replaces the model's must be a liquid one with the same spaces, masks, costs and "
                "elapsed time. Put the old one back, and build a new model for this one."
            )

    def _follow_sizes(self, widths: tuple[int, int]) -> None:
        self.replay_buffer.hold_memories(widths)
        if self._episodes is not None and self._episodes.memories.shape[1] != sum(widths):
            self._episodes = self._episodes._replace(
                memories=np.zeros((len(self._episodes.cost), sum(widths)), np.float32)
            )
            self._choice = None

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # not the stream that an env with this seed draws from

    def sync_statistics(self) -> None:
        """Embed the present statistics of the training env's ``VecNormalize``, if there is one."""
        if self._collector is not None:
            self.policy.normalizer.follow(self._collector.wrapper)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self.sync_statistics()
        env = self._wrap_env(env, self.verbose)
        env = with_any_bounds(env, self.observation_space) if self._bounds_unknown else env
        check_env(env, self.uses_action_masks)
        if self.env is None:
            self.n_envs = env.num_envs
        super().set_env(env, force_reset)
        self._rollout.frequency = 0

    def _attach_env(self) -> Collector:
        if self.env is None:
            raise ValueError("The model has no env to learn from. Pass env= to load(), or call set_env().")
        settings, learner = self._current()
        collector, fast = self._collector, bool(settings.compile)
        if collector is None or (collector.policy, collector.env, collector.fast) != (learner.policy, self.env, fast):
            collector = self._collector = Collector(learner.policy, self.env, fast)
        return collector

    # Collecting

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        total_timesteps = checks.count("total_timesteps", total_timesteps)
        collector, (settings, learner), buffer = self._attach_env(), self._current(), self.replay_buffer
        buffer.adapt(self.n_envs, buffer.capacity)
        if shortage := buffer.memory_shortage(buffer.sequences.count - buffer.logged + total_timesteps):
            raise ValueError(shortage)
        self._prepare_to_go_live()
        if reset_num_timesteps:
            self._current_progress_remaining = 1.0
        learner.prepare(settings, self._run())
        # A model that was saved from a callback stands between a step and its storing, and cannot go on from there.
        resumable = self._episodes is not None and (self._episodes_step, len(self._episodes.cost)) == (
            self.num_timesteps,
            self.n_envs,
        )
        if reset_num_timesteps or not resumable or self._last_obs is None:
            self._last_obs = self._episodes = None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._episodes = self._episodes or collector.begin(cast(Observation, self._last_obs))
        self._episodes_step = self.num_timesteps
        return result

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "NeuroFlow",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """SB3's loop, except that updates wait for experience in the buffer and not for the step counter."""
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(dict(locals()), globals())
        with self._working():
            while self.num_timesteps < total_timesteps and self._collect_and_train(callback, log_interval):
                pass
        callback.on_training_end()
        callback.locals.pop(
            "callback", None
        )  # a cycle, which would keep a dropped model's memory until a full collection
        return self

    @contextmanager
    def _working(self) -> Iterator[None]:
        has_extractor = self.critic.features_extractor is not None
        with self._guard.listening(), acceleration.limited_threads(keep_torch_threads=has_extractor):
            yield

    def _collect_and_train(self, callback: BaseCallback, log_interval: int) -> bool:
        """Returns False if a callback stopped the run."""
        env_before = self._collector and self._collector.env
        collector, settings = self._attach_env(), self._settings.settings
        if collector.env is not env_before or self._last_obs is None:  # a callback has called `set_env`
            self._last_obs = collector.env.reset()  # type: ignore[assignment]
            self._episodes = collector.begin(cast(Observation, self._last_obs))
            if settings.action_noise is not None:
                settings.action_noise.reset()
        self._rollout, buffer = _Rollout(*cast(TrainFreq, settings.train_freq)), self.replay_buffer
        collected = buffer.collected
        try:
            rollout = self.collect_rollouts(
                collector.env,
                callback,
                cast(TrainFreq, self._rollout),
                self.replay_buffer,
                self.action_noise,
                self.learning_starts,
                log_interval,
            )
            if not rollout.continue_training:  # SB3 returns before it stores the step that a callback stopped at
                step = [callback.locals[name] for name in ("buffer_actions", "new_obs", "rewards", "dones", "infos")]
                self._store_transition(self.replay_buffer, *step)
                return False
        except BaseException:
            self._episodes = self._choice = None  # the envs may be anywhere
            raise
        settings = self._current()[0]
        stored = buffer.collected - collected  # idle agents' rows do not count
        updates = settings.gradient_steps if settings.gradient_steps >= 0 else stored
        if updates > 0 and stored and self.replay_buffer.collected > settings.learning_starts:
            self.train(gradient_steps=updates, batch_size=settings.batch_size)
        return True

    def _collecting(self) -> tuple[Collector, Episodes]:
        policy = self._current()[1].policy  # a callback may just have had its turn
        if self._collector is not None and self._collector.policy is not policy:
            self._collector = Collector(policy, self._collector.env, self._collector.fast)
        if self._collector is None or self._episodes is None:
            raise ValueError("The envs have not been reset. Collect steps through learn().")
        return self._collector, self._episodes

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        (collector, episodes), collected = self._collecting(), self.replay_buffer.collected
        # A trained policy never goes back to random actions, even to refill an empty buffer.
        warming = self._n_updates == 0 and collected < learning_starts and not (self.use_sde and self.use_sde_at_warmup)
        warm_up = collected / learning_starts if warming else None
        rng = cast(np.random.Generator, self._rng)
        bursts = self._settings.settings.burst_probability
        if bursts is None and (self.use_sde or self._live_steps is not None):
            bursts = 0.0  # gSDE is the user's own way to search, and a real plant is not searched
        self._choice = collector.choose(episodes, rng, warm_up, action_noise, bursts, self.use_sde)
        return collector.policy.actions.to_env(self._choice.stored), self._choice.stored

    def _store_transition(  # type: ignore[override]
        self,
        replay_buffer: SequenceReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        collector, before = self._collecting()
        with self._guard:
            choice, self._choice = collector.with_action(before, self._choice, buffer_action), None
            choice, outcome = collector.with_overrides(choice, infos), (new_obs, reward, dones, infos)
            self._episodes, costs = collector.store(replay_buffer, before, choice, outcome, self.num_timesteps)
            self._episodes_step = self.num_timesteps
            idle = sum(IDLE in info for info in infos)
            self._episode_num -= idle  # SB3 is about to count each row that is done
            if self._live_steps is not None:
                self._live_steps += len(dones) - idle
            if self._last_obs is not None:  # or a callback has asked for a reset
                self._last_obs = new_obs
            if costs and replay_buffer.has_cost:
                settings, multiplier = self._current()[0], self.cost_multiplier
                multiplier.control(costs, settings.cost_limit or 0.0, settings.cost_gains, self._n_updates)
                self.logger.record("rollout/ep_cost_mean", float(np.mean(multiplier.recent_costs)))
                self.logger.record("train/cost_multiplier", multiplier.value)

    # Learning

    def _run(self) -> Run:
        rng = cast(np.random.Generator, self._rng)
        if self._live_steps is None and self.replay_buffer.logged:
            self._live_steps = 0
        progress = self.num_timesteps, self._current_progress_remaining, self._n_updates
        return Run(*progress, rng, self.cost_multiplier, self._live_steps)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Make ``gradient_steps`` updates from the buffer."""
        (settings, learner), buffer, run = self._current(), self.replay_buffer, self._run()
        updates = checks.count("gradient_steps", gradient_steps, 1)
        if not buffer.sequences.count:
            raise ValueError("The replay buffer is empty. Call learn(), add_episodes() or load_replay_buffer() first.")
        with self._guard:
            if learner.catch_up(settings, buffer, run) and self._episodes is not None:
                self._recompute_live_memories(self._episodes, settings)
        try:
            report = learner.train(
                settings,
                buffer,
                run,
                updates,
                checks.count("batch_size", batch_size or settings.batch_size, 1),
                self._guard,
            )
        finally:
            self._n_updates = run.updates
        if hasattr(self, "_logger"):
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
            for name, value in report.items():
                self.logger.record(f"train/{name}", value)

    def _recompute_live_memories(self, episodes: Episodes, settings: Settings) -> None:
        buffer, scan = self.replay_buffer, acceleration.best_scan(bool(settings.compile))
        if (
            len(episodes.cost) == buffer.n_envs
            and (running := buffer.continues(episodes.parts, episodes.masks) & episodes.has_past).any()
        ):
            episodes.memories[running] = refresh.replay_memories(
                self.policy, buffer, buffer.sequences.newest[running], 1, scan
            )[0][0]

    # Acting

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The action for an observation as the training env gave it, and the state to pass to the next call."""
        if self.elapsed_time is not None:
            self.sync_statistics()  # the time is recovered from a normalised observation
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def controller(self, deterministic: bool = True, track_values: bool = False) -> Controller:
        """An object that acts on raw observations and keeps the state itself.

        :param track_values: also follow the critic's memory, which ``Controller.ask`` needs
        """
        self.sync_statistics()
        return Controller(self.policy, deterministic, track_values)

    def ask(
        self,
        observations: Question,
        actions: Values,
        episode_starts: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
    ) -> Answers:
        """What the model thinks at each step of one env's trajectory, which must begin at an episode's start.

        :param observations: raw, (T, ...); tensors keep their gradients
        :param actions: the one executed after each observation; the last may be left out
        :param episode_starts: (T,), to put several episodes in one trajectory
        """
        scan = acceleration.best_scan(bool(self._current()[0].compile))
        return ask_trajectory(self.policy, observations, actions, episode_starts, action_masks, scan)
