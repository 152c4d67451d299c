"""The part of ``NeuroFlow`` that learns from logs."""

import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger
from tqdm import tqdm

from sb3_neuroflow import acceleration, checks
from sb3_neuroflow.logs import steps
from sb3_neuroflow.logs.fit import measure_fit
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.persistence import PersistentAlgorithm
from sb3_neuroflow.replay import HindsightBuffer

UPDATES_BEFORE_GOING_LIVE = 10_000  # that `learn` makes by itself, if the logs have not been learned from
MOST_HELD_OUT = 20_000  # steps; more would only make each report slower
_UPDATES_TOGETHER = 50  # where no callback waits for each one


class _Spaces(gym.Env):
    """Stands in for an env while a model is built from logs."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, masked: bool) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        if masked:
            self.action_masks = None


def _split(episodes: list[steps.Episode], share: float) -> tuple[list[steps.Episode], list[steps.Episode]]:
    """Those to learn from, and the last steps, which are held out."""
    wanted = min(int(share * sum(len(episode.stored) for episode in episodes)), MOST_HELD_OUT)
    learned, held = list(episodes), list[steps.Episode]()
    while wanted > 0:
        last = learned.pop()
        if (start := len(last.stored) - wanted) > 0:
            learned.append(last.between(0, start))
            last = last.between(start, start + wanted)
        held.append(last)
        wanted -= len(last.stored)
    return learned, held


class OfflineAlgorithm(PersistentAlgorithm):
    _live_steps: int | None = None  # since the model began to learn from logs; None if it never has
    _bounds_unknown = False  # whether the observation space was read off the logs
    _held_out: Sequence[steps.Episode] = ()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_held_out"]

    @classmethod
    def from_episodes(
        cls,
        policy: str | type[MlpLiquidPolicy],
        episodes: Iterable[Any],
        action_space: spaces.Space | None = None,
        observation_space: spaces.Space | None = None,
        held_out: float = 0.1,
        **kwargs: Any,
    ) -> Self:
        """A model that has these episodes and no env. Other arguments are those of the constructor.

        :param action_space: what the plant accepts. A Minari dataset brings its own spaces.
        :param observation_space: by default a Box without bounds, which later takes any env of the same shape
        :param held_out: the share of the steps that is not learned from, so that the fit to it can be reported
        """
        if action_space is None and (action_space := getattr(episodes, "action_space", None)) is None:
            raise ValueError("Logs do not say which actions are possible. Pass action_space, such as Box(0, 100).")
        if observation_space is None:
            observation_space = getattr(episodes, "observation_space", None)
        episodes, guessed = steps.listed(episodes), observation_space is None
        if observation_space is None:
            observation_space = steps.space_of(steps.field(episodes[0], "observations"))
        if issubclass(kwargs.get("replay_buffer_class") or object, HerReplayBuffer | HindsightBuffer):
            raise ValueError(
                "Hindsight needs an env's compute_reward. Build the model on one, and call add_episodes()."
            )
        masked = steps.field(episodes[0], "action_masks", "action_mask") is not None
        model = cls(policy, _Spaces(observation_space, action_space, masked), **kwargs)
        vars(model).update(env=None, _collector=None, _bounds_unknown=guessed)
        model.add_episodes(episodes, held_out)
        return model

    def add_episodes(self, episodes: Iterable[Any], held_out: float = 0.0) -> None:
        """Put logged episodes into the buffer for good. If any is faulty, none is added.

        An episode is Minari's, or a dict with its fields, in the env's units: ``observations`` has T + 1 rows, and
        ``actions``, ``rewards``, ``terminations`` and ``truncations`` have T.

        :param held_out: the share of the steps that is not learned from, so that the fit to it can be reported
        """
        policy, episodes = self._current()[1].policy, steps.listed(episodes)
        share = checks.number("held_out", held_out, 0, 0.5)
        learned, held = _split(steps.check_episodes(policy, episodes), share)
        names, known = steps.signal_names(episodes[0]), policy.labels
        for key in names.keys() & known.keys():
            if names[key] != known[key] and sorted(names[key]) == sorted(known[key]):
                raise ValueError(f"The model reads the columns {known[key]}, but got {names[key]}. Keep to that order.")
        self.replay_buffer.add_logs(steps.join(learned))
        self._held_out, policy.labels = [*self._held_out, *held], names | known

    def fit_to(self, episodes: Iterable[Any] | None = None) -> dict[str, float]:
        """How well the model fits some episodes; by default, those that were held out.

        ``action_error`` is the mean distance from the logged actions, as a share of their range, or the share of
        choices that differ. ``prediction_error`` is the mean error about the next observation, in typical changes.
        """
        settings, learner = self._current()
        checked = self._held_out if episodes is None else steps.check_episodes(learner.policy, steps.listed(episodes))
        if not checked:
            raise ValueError("No episodes were held out. Pass some, or use add_episodes(episodes, held_out=0.1).")
        return measure_fit(learner.policy, checked, acceleration.best_scan(bool(settings.compile)))

    def learn_offline(
        self,
        updates: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str = "NeuroFlow_offline",
        progress_bar: bool = False,
    ) -> Self:
        """Learn from the buffer alone. The env is never touched.

        A callback gets a step for each update. While this runs, ``num_timesteps`` counts the model's updates, so that
        checkpoints and curves have their places; afterwards it counts the env's steps again.

        :param log_interval: updates between reports
        """
        updates = checks.count("updates", updates)
        interval = 0 if log_interval is None else checks.count("log_interval", log_interval, 1)
        if not self.replay_buffer.sequences.count:
            raise ValueError("There is nothing to learn from. Call add_episodes() first.")
        if self.replay_buffer.has_cost:
            raise ValueError(
                "A cost_limit is kept by measuring the cost of live episodes, so it cannot be learned offline. "
                "Call learn(), which uses the logs too, or take the cost off the reward."
            )
        self._learn_offline(updates, callback, interval, tb_log_name, progress_bar)
        return self

    def _learn_offline(self, updates: int, given: MaybeCallback, interval: int, name: str, progress_bar: bool) -> None:
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, name, self._n_updates == 0)
        self._live_steps = self._live_steps or 0
        env_steps, progress, first = self.num_timesteps, self._current_progress_remaining, self._n_updates
        callback, started, done = self._init_callback(given), time.perf_counter(), 0
        period = interval or updates
        bar = tqdm(total=updates, unit="update", disable=not progress_bar, file=sys.stderr)
        try:
            self.num_timesteps, total_timesteps = first, first + updates
            callback.on_training_start(dict(self=self, total_timesteps=total_timesteps), globals())
            with bar, self._working():
                while done < updates:
                    count = min(1 if given else _UPDATES_TOGETHER, updates - done, period - done % period)
                    self._current_progress_remaining = 1 - done / updates
                    self.train(count, self.batch_size)
                    self.num_timesteps, done = self._n_updates, done + count
                    bar.update(count)
                    if interval and (done % interval == 0 or done == updates):
                        self._dump_offline_logs(done / (time.perf_counter() - started))
                    if not callback.on_step():
                        break
            callback.on_training_end()
        finally:
            self.num_timesteps, self._current_progress_remaining = env_steps, progress

    def _dump_offline_logs(self, speed: float) -> None:
        if self._held_out and self.logger.output_formats:
            for name, value in self.fit_to().items():
                self.logger.record(f"held_out/{name}", value)
        self.logger.record("time/updates_per_second", int(speed))
        self.logger.dump(self.num_timesteps)

    def _prepare_to_go_live(self) -> None:
        """A model with logs never acts untrained, and one that has lost them says so."""
        if self.replay_buffer.logged and not self._n_updates:
            self._learn_offline(UPDATES_BEFORE_GOING_LIVE, None, 0, "NeuroFlow_offline", progress_bar=False)
        elif self._live_steps is not None and not self.replay_buffer.sequences.count:
            warnings.warn(
                "This model learned from logs, which a checkpoint does not hold. It goes on gently without them. To "
                "keep using them, call add_episodes() or load_replay_buffer() before learn().",
                stacklevel=4,
            )
