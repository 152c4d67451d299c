"""``NeuroFlow``: takes SB3's arguments and calls, and hands the work to a collector and a learner."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from sb3_neuroflow import acceleration, checks
from sb3_neuroflow.acting.answers import Answers, Question, Values, ask_trajectory
from sb3_neuroflow.acting.controller import Controller
from sb3_neuroflow.envs.wrappers import with_flat_observations
from sb3_neuroflow.learning.learner import Learner, Run
from sb3_neuroflow.learning.multiplier import Multiplier
from sb3_neuroflow.networks.placement import place
from sb3_neuroflow.networks.policy import CnnLiquidPolicy, MlpLiquidPolicy, MultiInputLiquidPolicy, Traits
from sb3_neuroflow.online import OnlineAlgorithm
from sb3_neuroflow.replay import HindsightBuffer, SequenceReplayBuffer
from sb3_neuroflow.replay.hindsight import strategy_name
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
from sb3_neuroflow.spaces.envs import attribute, has_action_masks
from sb3_neuroflow.spaces.nested import flat_space
from sb3_neuroflow.spaces.observations import ElapsedTime, Observation, ObservationLayout

_SDE_GAIN = 1.5  # SAC sums gSDE's noise over its last layer, which raises the log of its size by about this much


class NeuroFlow(OnlineAlgorithm):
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
        learning_rate: float | Schedule | None = Settings.learning_rate,
        buffer_size: int = Settings.buffer_size,
        learning_starts: int | None = None,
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
            learning_rate,  # type: ignore[arg-type]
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
        if (strategy := self.replay_buffer_kwargs.get("goal_selection_strategy")) is not None:
            self.replay_buffer_kwargs["goal_selection_strategy"] = strategy_name(strategy)  # an enum is saved as code
        if checks.number("smoothness", smoothness, 0):
            self.policy_kwargs.setdefault("integral_action", True)
        self.cost_multiplier = Multiplier()
        self.uses_action_masks = self.env is not None and has_action_masks(self.env)
        if critic_only is None:
            self.critic_only = attribute(self.env, "critic_only") or ()
        self._requested_device = device
        self._rng: np.random.Generator | None = None
        self._learner: Learner | None = None
        self._prepare_to_collect()
        if _init_setup_model:
            self._setup_model()
            self._attach_env()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return OnlineAlgorithm._wrap_env(with_flat_observations(env), verbose, monitor_wrapper)

    def _excluded_save_params(self) -> list[str]:
        # These can be rebuilt, and point into this model's own memory.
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
        place(policy, self._requested_device)
        self.policy = policy
        if policy.extractor_device.type != self.device.type:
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

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # not the stream that an env with this seed draws from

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
            if learner.catch_up(settings, buffer, run):
                self._recompute_live_memories(settings)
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
