"""Runs updates for a model: samples windows, reads the schedules, and keeps the buffer current."""

import math
from functools import partial
from typing import Any

import numpy as np

from sb3_neuroflow.algorithm import engines, upkeep
from sb3_neuroflow.algorithm.update import METRICS, Knobs, Shape, Update
from sb3_neuroflow.learning.optimizer import Descent
from sb3_neuroflow.replay.buffer import SequenceReplayBuffer
from sb3_neuroflow.replay.sequences import Walk

MAX_LEARNING_RATE = 1.0
LONGEST_AVERAGE = 2000  # updates
AVERAGED_SHARE = 0.1  # of all updates so far, until that reaches the longest
LONGEST_FIT_INTERVAL = 250  # steps
BYTES_SAMPLED_TOGETHER = 1 << 20


def _at(schedule: Any, progress_remaining: float) -> float:
    return float(schedule(max(progress_remaining, 0.0))) if callable(schedule) else schedule


class Trainer:
    """Holds only what can be rebuilt, so it is not saved."""

    def __init__(self, model: Any) -> None:
        self.model, self.policy = model, model.policy
        optimizers = [self.policy.critic.optimizer, self.policy.actor.optimizer, model.ent_coef_optimizer]
        self._descents = [Descent(optimizer) for optimizer in optimizers[: 2 + self._learns_temperature]]
        self._runners: dict[Any, engines.Runner] = {}
        self._priorities: Any = None
        self._updates_ahead, self._row_bytes = 0.0, model.replay_buffer.sequences.steps.row_bytes
        self._steps_fitted = self.policy.units.count.item()
        if not self._learns_temperature:
            self.policy.units.set_temperature(model.ent_coef)

    @property
    def _learns_temperature(self) -> bool:
        return isinstance(self.model.ent_coef, str)

    def learning_rates(self) -> list[float]:
        """The critic's, the actor's and the temperature's, at this point of the run."""
        model, progress = self.model, self.model._current_progress_remaining
        base, rates = _at(model.lr_schedule, progress), []
        for name in ("critic_learning_rate", "learning_rate", "ent_coef_learning_rate"):
            schedule = None if name == "learning_rate" else getattr(model, name)
            rates.append(base if schedule is None else _at(schedule, progress))
            if not 0 <= rates[-1] <= MAX_LEARNING_RATE:
                raise ValueError(
                    f"{'learning_rate' if schedule is None else name} is {rates[-1]} at step {model.num_timesteps}, "
                    f"where training would diverge. Keep it between 0 and {MAX_LEARNING_RATE}; 1e-3 is usual."
                )
        return rates

    def catch_up(self, buffer: SequenceReplayBuffer) -> bool:
        """Fit statistics and compute missing states, if that is due. Returns whether states were computed."""
        model, units = self.model, self.policy.units
        seen = self._steps_fitted
        if buffer.owner != model._identity:  # its states come from other networks, or from before any statistics
            buffer.owner, buffer.stale = model._identity, [np.arange(buffer.sequences.count)]
            buffer.unfitted = buffer.sequences.count
        if buffer.unfitted and (buffer.stale or buffer.unfitted >= min(seen / 20, LONGEST_FIT_INTERVAL)):
            if not seen and self._learns_temperature and model.ent_coef != "auto":
                units.set_temperature(float(model.ent_coef.removeprefix("auto_")))
            factors = upkeep.fit_statistics(self.policy, buffer, temperature_has_units=model.ent_coef != "auto")
            model.cost_multiplier.rescale(factors[0] / factors[-1])
            self._steps_fitted = units.count.item()
            if not self._learns_temperature:  # rounding must not build up as the scale moves
                units.set_temperature(model.ent_coef)
        if not buffer.stale:
            return False
        self.policy.set_training_mode(False)
        upkeep.compute_stale_states(self.policy, buffer)
        return True

    def _starts(self, buffer: SequenceReplayBuffer, windows: int) -> tuple[np.ndarray, np.ndarray]:
        model, uniform = self.model, self.model._rng.random(windows)
        if not model.prioritized_replay:
            return (uniform * buffer.sequences.count).astype(np.int64), np.zeros(0, np.float32)
        if self._priorities is None or self._priorities.sequences is not buffer.sequences:
            from sb3_neuroflow.replay.priorities import Priorities  # imports Numba

            self._priorities = Priorities(buffer.sequences)
        progress = model._current_progress_remaining
        return self._priorities.sample(
            uniform, _at(model.priority_exponent, progress), _at(model.importance_exponent, progress)
        )

    def _numbers(self, rates: list[float]) -> np.ndarray:
        model, multiplier = self.model, self.model.cost_multiplier.value
        knobs = Knobs(
            gamma=model.gamma,
            tau=model.tau * (model._n_updates % model.target_update_interval == 0),
            averaging=1 / min(1 + AVERAGED_SHARE * model._n_updates, LONGEST_AVERAGE),
            target_entropy=model._target_entropy,
            reward_weight=1 / (1 + multiplier),
            cost_weight=multiplier / (1 + multiplier),
        )
        adam = [number for descent, rate in zip(self._descents, rates, strict=False) for number in descent.begin(rate)]
        return np.array([*knobs, *adam], np.float32)

    def plan(self, steps: int) -> None:
        """Check, before a run of this many steps starts, what would otherwise fail in its middle."""
        model = self.model
        self.learning_rates()
        if model.compile is True and not (self._traceable and engines.has_compiler()):
            raise ValueError(
                "compile=True needs a C++ compiler, the CPU, Adam or AdamW, and no feature extractor. "
                "Use compile='auto', which trains without them."
            )
        per_step = (
            1.0 if model.gradient_steps < 0 else model.gradient_steps / (model.train_freq.frequency * model.n_envs)
        )
        self._updates_ahead = max(steps + min(model.replay_buffer.collected - model.learning_starts, 0), 0) * per_step

    @property
    def _traceable(self) -> bool:
        return self.model.device.type == "cpu" and all(descent.traceable for descent in self._descents)

    def _builder(self) -> engines.Builder:
        if not self._traceable:
            return engines.plain
        if self.model.compile is True:
            return engines.compiled
        repays = self.model.compile == "auto" and self._updates_ahead >= engines.UPDATES_THAT_REPAY_COMPILING
        return partial(
            engines.taped, otherwise=engines.compiled if repays and engines.has_compiler() else engines.plain
        )

    def _runner(self, shape: Shape, windows: int) -> engines.Runner:
        key = shape, windows, self.model.prioritized_replay
        if key not in self._runners:
            update = Update(self.policy, self._descents, shape)
            self._runners[key] = engines.Runner(update, update.state, self._builder())
        return self._runners[key]

    def train(self, buffer: SequenceReplayBuffer, gradient_steps: int, batch_size: int) -> dict[str, float]:
        """Returns the values to log."""
        model = self.model
        n_steps = model.n_steps or self.policy.actions.default_n_steps
        shape = Shape(model.burn_in, model.sequence_length, n_steps, self._learns_temperature, model.max_grad_norm)
        count, rates = -(-batch_size // shape.steps), self.learning_rates()
        # Sampling costs much the same for one batch as for a dozen small ones.
        batch_bytes = count * (shape.burn_in + shape.steps + n_steps) * self._row_bytes
        together, totals = max(BYTES_SAMPLED_TOGETHER // batch_bytes, 1), np.zeros(len(METRICS))
        self.policy.set_training_mode(True)
        for done in range(0, gradient_steps, together):
            with model._guard:
                totals += self._update(buffer, shape, count, min(together, gradient_steps - done), rates)
        return self._report(totals / gradient_steps, rates)

    def _update(self, buffer: SequenceReplayBuffer, shape: Shape, count: int, updates: int, rates: list[float]) -> Any:
        """Make ``updates`` updates of ``count`` windows each. Returns the sum of their metrics."""
        model, length, runner = self.model, shape.steps + shape.n_steps, self._runner(shape, count)
        starts, importance = self._starts(buffer, updates * count)
        windows, walk = buffer.windows(starts, shape.burn_in + length)
        normal = model._rng.standard_normal((updates, length * count, self.policy.actions.n_update_noise), np.float32)
        states = np.empty((shape.steps, *windows.states.shape[1:]), np.float32)
        arrays, errors, totals = windows.flat(), np.empty(len(starts), np.float32), 0.0
        for i in range(updates):
            batch = slice(i * count, (i + 1) * count)
            inputs = [self._numbers(rates), normal[i], importance[batch], *[x[:, batch] for x in arrays]]
            metrics, states[:, batch], *extra = runner(*inputs)
            totals = totals + metrics
            if not math.isfinite(metrics.sum()):
                raise ValueError(
                    f"Training diverged at step {model.num_timesteps}: a loss or gradient is not finite, and was "
                    "not applied. Lower the learning rate, or go back to an earlier checkpoint."
                )
            if extra:
                errors[batch] = extra[0]
            model._n_updates += 1
        buffer.write_states(Walk(walk.rows[shape.burn_in :], walk.is_end[shape.burn_in :]), states)
        if model.prioritized_replay:
            self._priorities.update(starts, errors)
        return totals

    def _report(self, means: np.ndarray, rates: list[float]) -> dict[str, float]:
        report = dict(zip(METRICS, means.tolist(), strict=True))
        report["critic_learning_rate"], report["learning_rate"] = rates[:2]
        if not self._learns_temperature:
            del report["ent_coef_loss"]
            report["ent_coef"] = self.model.ent_coef
        return report
