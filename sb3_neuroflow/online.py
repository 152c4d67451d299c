"""The part of ``NeuroFlow`` that acts in an env: SB3's loop of collecting steps and training on them."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit

from sb3_neuroflow import acceleration, checks
from sb3_neuroflow.acting.collector import Choice, Collector, Episodes
from sb3_neuroflow.interrupts import InterruptGuard
from sb3_neuroflow.learning import refresh
from sb3_neuroflow.learning.learner import Run
from sb3_neuroflow.learning.multiplier import Multiplier
from sb3_neuroflow.offline import OfflineAlgorithm
from sb3_neuroflow.replay import SequenceReplayBuffer
from sb3_neuroflow.settings import (
    Settings,
    SettingsReader,
)
from sb3_neuroflow.spaces.envs import check_env, with_any_bounds
from sb3_neuroflow.spaces.observations import Observation
from sb3_neuroflow.spaces.team import IDLE


@dataclass
class _Rollout:
    """A ``TrainFreq`` that we can cut short, since SB3's loop would go on stepping an env that has been replaced."""

    frequency: int
    unit: TrainFrequencyUnit


class OnlineAlgorithm(OfflineAlgorithm):
    uses_action_masks: bool
    cost_multiplier: Multiplier
    _settings: SettingsReader
    _rng: np.random.Generator | None

    @abstractmethod
    def _run(self) -> Run: ...

    def _prepare_to_collect(self) -> None:
        self._episodes: Episodes | None = None  # None where the envs must be reset before the next step
        self._episodes_step = 0  # the value of `num_timesteps` at which they stood there
        self._collector: Collector | None = None
        self._choice: Choice | None = None  # from choosing an action until it is stored
        self._rollout = _Rollout(0, TrainFrequencyUnit.STEP)
        self._guard = InterruptGuard()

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
        # A cycle, which would keep a dropped model's memory until a full collection.
        callback.locals.pop("callback", None)
        return self

    @contextmanager
    def _working(self) -> Iterator[None]:
        has_extractor = self.policy.critic.features_extractor is not None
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
        # A team's rows of one step tell much the same, so an update for each would only cost time.
        env_steps = math.ceil(stored / len(collector.policy.labels.get("agents", [None])))
        updates = settings.gradient_steps if settings.gradient_steps >= 0 else env_steps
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

    def _follow_sizes(self, widths: tuple[int, int]) -> None:
        self.replay_buffer.hold_memories(widths)
        if self._episodes is not None and self._episodes.memories.shape[1] != sum(widths):
            self._episodes = self._episodes._replace(
                memories=np.zeros((len(self._episodes.cost), sum(widths)), np.float32)
            )
            self._choice = None

    def _recompute_live_memories(self, settings: Settings) -> None:
        """Go on from the buffer's states, which have just been computed again."""
        buffer, episodes = self.replay_buffer, self._episodes
        if episodes is None or len(episodes.cost) != buffer.n_envs:
            return
        if (running := buffer.continues(episodes.parts, episodes.masks) & episodes.has_past).any():
            newest, scan = buffer.sequences.newest[running], acceleration.best_scan(bool(settings.compile))
            episodes.memories[running] = refresh.replay_memories(self.policy, buffer, newest, 1, scan)[0][0]
