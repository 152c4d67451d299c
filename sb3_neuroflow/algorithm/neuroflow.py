"""``NeuroFlow``: what SB3's off-policy loop needs in order to carry memory."""

import secrets
import warnings
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch as th
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from sb3_neuroflow import checks
from sb3_neuroflow.actions import action_type
from sb3_neuroflow.algorithm import arguments, upkeep
from sb3_neuroflow.algorithm.collector import Collector, Episodes
from sb3_neuroflow.algorithm.persistence import PersistentAlgorithm
from sb3_neuroflow.algorithm.process import InterruptGuard, limited_threads
from sb3_neuroflow.algorithm.trainer import Trainer
from sb3_neuroflow.answers import Answers, ask_trajectory
from sb3_neuroflow.controller import Controller
from sb3_neuroflow.learning.constraint import Multiplier
from sb3_neuroflow.observations import ElapsedTime, ObservationLayout
from sb3_neuroflow.policies import CnnLiquidPolicy, MlpLiquidPolicy, MultiInputLiquidPolicy
from sb3_neuroflow.replay import SequenceReplayBuffer

_UPDATES_PER_CONTROL_STEP = 200


class NeuroFlow(PersistentAlgorithm):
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
    policy: MlpLiquidPolicy
    replay_buffer: SequenceReplayBuffer

    def __init__(
        self,
        policy: str | type[MlpLiquidPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int = 256,
        tau: float = 0.01,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = -1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[SequenceReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        sequence_length: int = 32,
        burn_in: int = 0,
        critic_learning_rate: float | Schedule | None = None,
        ent_coef_learning_rate: float | Schedule | None = None,
        max_grad_norm: float | None = 10.0,
        burst_probability: float = 0.0,
        prioritized_replay: bool = False,
        priority_exponent: float | Schedule = 0.6,
        importance_exponent: float | Schedule = 0.6,
        cost_limit: float | None = None,
        cost_gains: tuple[float, float, float] = (0.2, 0.06, 0.2),
        elapsed_time: ElapsedTime = None,
        compile: bool | str = "auto",
        **unknown: Any,
    ) -> None:
        arguments.check_names(unknown, NeuroFlow.__init__)
        if isinstance(policy, str):
            checks.one_of("policy", policy, self.policy_aliases)
        if env is not None:
            env = maybe_make_env(env, verbose)
            # Our errors name the remedy, so they come before SB3's assertions.
            ObservationLayout(env.observation_space)
            action_type(env.action_space)
        elif _init_setup_model:
            raise ValueError("NeuroFlow needs an env, to read its spaces. Pass one, or use NeuroFlow.load().")
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            gradient_steps,
            action_noise,
            replay_buffer_class,
            replay_buffer_kwargs,
            optimize_memory_usage,
            n_steps,  # type: ignore[arg-type]
            dict(policy_kwargs or {}),
            stats_window_size,
            tensorboard_log,
            verbose,
            device,
            support_multi_env=True,
            seed=seed,
            sde_support=False,
        )
        self._requested_device = device
        self.use_sde, self.sde_sample_freq, self.use_sde_at_warmup = use_sde, sde_sample_freq, use_sde_at_warmup
        self.ent_coef, self.target_entropy = ent_coef, target_entropy
        self.target_update_interval, self.max_grad_norm = target_update_interval, max_grad_norm
        self.sequence_length, self.burn_in = sequence_length, burn_in
        self.critic_learning_rate, self.ent_coef_learning_rate = critic_learning_rate, ent_coef_learning_rate
        self.burst_probability, self.prioritized_replay = burst_probability, prioritized_replay
        self.priority_exponent, self.importance_exponent = priority_exponent, importance_exponent
        self.cost_limit, self.cost_gains, self.cost_multiplier = cost_limit, cost_gains, Multiplier()
        self.elapsed_time, self.compile = elapsed_time, compile
        self.uses_action_masks = self.env is not None and self.env.has_attr("action_masks")
        self._identity = secrets.token_hex(8)  # tells our own stored states from another model's
        self._rng: Any = None
        self._episodes: Episodes | None = None  # None while the envs are mid-step, or in an unknown state
        self._updates_at_last_control = 0
        self._trainer: Trainer | None = None
        self._collector: Collector | None = None
        self._guard = InterruptGuard()
        if _init_setup_model:
            self._setup_model()
            self._attach_env()

    actor = property(lambda self: self.policy.actor)
    critic = property(lambda self: self.policy.critic)
    critic_target = property(lambda self: self.policy.critic_target)

    def _setup_model(self) -> None:
        arguments.check_arguments(self)
        self._convert_train_freq()
        self._setup_lr_schedule()
        saved_rng = self._rng
        self.set_random_seed(self.seed)
        self._rng = saved_rng or self._rng or np.random.default_rng(int(th.randint(2**62, ())))
        options = arguments.policy_arguments(self) | self._traits()
        policy: Any = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **options)
        self.policy = policy.place(self._requested_device)
        if policy.device.type != self.device.type:
            self.device = policy.device
            if self.verbose:
                print("Using cpu device instead: for networks this small it is quicker")
        self._target_entropy = policy.actions.entropy_target(self.target_entropy)
        self._make_optimizers()
        self.replay_buffer = self.replay_buffer or self._empty_buffer()
        if self.env is not None and (shortage := self.replay_buffer.memory_shortage(self.replay_buffer.capacity)):
            warnings.warn(shortage, stacklevel=3)

    def _traits(self) -> dict[str, Any]:
        """What the policy and the buffer must both know."""
        has_cost = self.cost_limit is not None
        return dict(elapsed_time=self.elapsed_time, uses_masks=self.uses_action_masks, has_cost=has_cost)

    def _empty_buffer(self) -> SequenceReplayBuffer:
        options = self._traits() | self.replay_buffer_kwargs | dict(device=self.device, n_envs=self.n_envs)
        options["state_widths"] = self.actor.n_command, self.critic.n_command
        buffer_class: Any = self.replay_buffer_class or SequenceReplayBuffer
        return buffer_class(self.buffer_size, self.observation_space, self.action_space, **options)

    def _make_optimizers(self) -> None:
        policy, rate = self.policy, self.lr_schedule(1)
        actor_parameters = [self.actor.flat] if policy.share_features_extractor else self.actor.parameters()
        for network, parameters in ((self.actor, actor_parameters), (self.critic, self.critic.parameters())):
            network.optimizer = policy.optimizer_class(parameters, lr=rate, **policy.optimizer_kwargs)  # type: ignore[call-arg]
        self.ent_coef_optimizer = th.optim.Adam([policy.units.log_temperature], lr=rate)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # not the stream that an env with this seed draws from

    def _attach_env(self) -> None:
        if self.env is None:
            raise ValueError("The model has no env to learn from. Pass env= to load(), or call set_env().")
        arguments.check_env(self.env, self.uses_action_masks)
        self.policy.normalizer.attach(self._vec_normalize_env)
        if self._collector is None or self._collector.env is not self.env:
            self._collector = Collector(self.policy, self.env, self._vec_normalize_env)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self.sync_statistics()
        env = self._wrap_env(env, self.verbose)
        arguments.check_env(env, self.uses_action_masks)
        super().set_env(env, force_reset)
        self._collector = None

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            self._trainer = Trainer(self)
        return self._trainer

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        total_timesteps = checks.count("total_timesteps", total_timesteps)
        self._attach_env()
        self.replay_buffer.adapt(self.n_envs, self.replay_buffer.capacity)
        if shortage := self.replay_buffer.memory_shortage(self.replay_buffer.sequences.count + total_timesteps):
            raise ValueError(shortage)
        if reset_num_timesteps:
            self._current_progress_remaining = 1.0
        self.trainer.plan(total_timesteps)
        if reset_num_timesteps or self._episodes is None or len(self._episodes.states) != self.n_envs:
            self._last_obs = None
        if self._last_obs is None:
            self._episodes = None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._episodes = self._episodes or self._collector.begin(self._last_obs)  # type: ignore[union-attr]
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
        callback.on_training_start(locals(), globals())
        has_extractor = self.critic.features_extractor is not None
        with self._guard.listening(), limited_threads(keep_torch_threads=has_extractor):
            while self.num_timesteps < total_timesteps and self._collect_and_train(callback, log_interval):
                pass
        callback.on_training_end()
        return self

    def _collect_and_train(self, callback: BaseCallback, log_interval: int) -> bool:
        """Returns False if a callback stopped the run."""
        env, buffer, frequency = cast(VecEnv, self.env), self.replay_buffer, cast(TrainFreq, self.train_freq)
        rollout = self.collect_rollouts(
            env, callback, frequency, buffer, self.action_noise, self.learning_starts, log_interval
        )
        if not rollout.continue_training:  # SB3 returns before it stores the step that a callback stopped at
            step = [callback.locals[name] for name in ("buffer_actions", "new_obs", "rewards", "dones", "infos")]
            self._store_transition(buffer, *step)
            return False
        gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
        if gradient_steps and self.replay_buffer.collected > self.learning_starts:
            self.train(gradient_steps, self.batch_size)
        return True

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        collector: Any = self._collector
        # A trained policy never goes back to random actions, even to refill an empty buffer.
        collected = self.replay_buffer.collected
        warm_up = collected / learning_starts if self._n_updates == 0 and collected < learning_starts else None
        choice = collector.choose(self._episodes, self._rng, warm_up, action_noise, self.burst_probability)
        # Callbacks may save or stop before the step is stored. Whoever goes on from there must reset the envs.
        self._step_in_flight, self._episodes = (self._episodes, choice), None
        return collector.actions.to_env(choice.stored), choice.stored

    def _store_transition(  # type: ignore[override]
        self,
        replay_buffer: SequenceReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        collector: Any = self._collector
        with self._guard:
            before, choice = self.__dict__.pop("_step_in_flight")
            choice, outcome = choice._replace(stored=buffer_action), (new_obs, reward, dones, infos)
            self._episodes, costs = collector.store(replay_buffer, before, choice, outcome, self.num_timesteps)
            self._last_obs = new_obs
            if costs and self.cost_limit is not None:
                self._control_cost(costs, self.cost_limit)

    def _control_cost(self, episode_costs: list[float], limit: float) -> None:
        # The policy can only answer the multiplier through updates, so they are the controller's clock.
        weight = (self._n_updates - self._updates_at_last_control) / _UPDATES_PER_CONTROL_STEP / len(episode_costs)
        self._updates_at_last_control = self._n_updates
        for cost in episode_costs:
            self.cost_multiplier.observe(cost, limit, self.cost_gains, weight)
        self.logger.record("rollout/ep_cost_mean", float(np.mean(self.cost_multiplier.recent_costs)))
        self.logger.record("train/cost_multiplier", self.cost_multiplier.value)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Make ``gradient_steps`` updates from the buffer."""
        buffer, trainer = self.replay_buffer, self.trainer
        if not buffer.sequences.count:
            raise ValueError(
                "The replay buffer is empty. Call learn(), load_replay_buffer() or replay_buffer.add() first."
            )
        with self._guard:
            if trainer.catch_up(buffer) and self._episodes is not None:
                self._recompute_live_states(self._episodes)
        report = trainer.train(buffer, checks.count("gradient_steps", gradient_steps, 1), batch_size or self.batch_size)
        if hasattr(self, "_logger"):
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
            for name, value in report.items():
                self.logger.record(f"train/{name}", value)

    def _recompute_live_states(self, episodes: Episodes) -> None:
        buffer = self.replay_buffer
        running = buffer.continues(episodes.parts, episodes.masks) & episodes.has_past
        if running.any():
            states, _ = upkeep.replay_states(self.policy, buffer, buffer.sequences.newest[running], 1)
            episodes.states[running] = states[0]

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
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

    def ask(self, observations: Any, actions: Any, episode_starts: Any = None, action_masks: Any = None) -> Answers:
        """What the model thinks at each step of one env's trajectory, which must begin at an episode's start.

        :param observations: raw, (T, ...); tensors keep their gradients
        :param actions: the one executed after each observation; the last may be left out
        :param episode_starts: (T,), to put several episodes in one trajectory
        """
        return ask_trajectory(self.policy, observations, actions, episode_starts, action_masks)
