"""Trains a policy from a buffer: reads the schedules, keeps the statistics, samples windows and runs updates."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_neuroflow import acceleration
from sb3_neuroflow.learning import refresh, rule
from sb3_neuroflow.learning.engine import Engine, check_batch_fits
from sb3_neuroflow.learning.multiplier import Multiplier
from sb3_neuroflow.learning.plan import Draw, Plan, make_plan
from sb3_neuroflow.learning.rate import FallingRate
from sb3_neuroflow.learning.update import METRICS, Rehearsal, Update, predicting_weights
from sb3_neuroflow.networks.inputs import Sight
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.replay.buffer import SequenceReplayBuffer
from sb3_neuroflow.replay.priorities import Priorities
from sb3_neuroflow.replay.sequences import Walk
from sb3_neuroflow.settings import Settings, value_at

MAX_LEARNING_RATE = 1.0
LONGEST_FIT_INTERVAL = 250  # steps
# Updates reach few of this many logged steps, so their stored states are computed again whenever the updates double.
LARGE_LOG = 100_000
BYTES_SAMPLED_TOGETHER = 1 << 20
_RATES = ("critic_learning_rate", "learning_rate", "ent_coef_learning_rate")  # in the order of the engine's steps


@functools.lru_cache(maxsize=8)
def _zeros(size: int) -> np.ndarray:
    return np.broadcast_to(np.float32(0), size)


@dataclass
class Run:
    """Where a run stands. The learner counts its updates here."""

    step: int
    remaining: float  # the share of the run
    updates: int
    rng: np.random.Generator
    multiplier: Multiplier
    live_steps: int | None  # since the model began to learn from logs; None if it never has


class Learner:
    """Holds only what can be rebuilt, so it is not saved. Settings come with each call, since they may change."""

    def __init__(self, policy: MlpLiquidPolicy, settings: Settings) -> None:
        self.policy, self.engine = policy, Engine(policy)
        self._priorities: Priorities | None = None
        self._logs_refreshed_at = 128  # updates
        self._ent_coef, self._prediction_loss = settings.ent_coef, 0.0
        first_rate = value_at(settings.learning_rate, 1.0)
        policy.make_optimizers(first_rate)
        # Our own rates as we last set them, and the groups that we set them in.
        self._rates: list[tuple[float, dict[str, float]]] = [(first_rate, {})] * len(_RATES)

    def forget_rates(self) -> None:
        """Give the optimisers the model's rates again, whatever they hold."""
        self._rates = [(math.nan, {})] * len(_RATES)

    def _plan(self, settings: Settings, batch_size: int, imitates: bool = False) -> Plan:
        return make_plan(
            self.policy.actions,
            self.policy.sight,
            settings.sequence_length,
            settings.burn_in,
            settings.n_steps,
            batch_size,
            rule.Terms(imitates, settings.smoothness > 0),
        )

    def _entropy_target(self, settings: Settings, live_steps: int | None = None) -> float:
        return rule.entropy_target(self.policy.actions, self.policy.distribution, settings.target_entropy, live_steps)

    def check(self, settings: Settings) -> None:
        """Refuse settings that do not suit this policy."""
        self._entropy_target(settings)
        plan = self._plan(settings, settings.batch_size)
        for draw in {plan.values, *filter(None, plan.memory)}:
            check_batch_fits(self.policy, draw)

    def prepare(self, settings: Settings, run: Run) -> None:
        """Bring the optimisers and the engine up to date. At a run's start, this finds faults before any step does."""
        self.policy.actor_stepper()  # passes a user's edits of the actor on to the average
        self.policy.set_training_mode(True)
        if not hasattr(self.policy.actor, "optimizer") or not hasattr(self.policy.critic, "optimizer"):
            self.policy.make_optimizers(value_at(settings.learning_rate, run.remaining))
        self.engine.refresh(settings.compile, settings.learns_temperature)
        age = run.updates if run.live_steps is None else run.live_steps  # on logs alone, a falling rate does worse
        for i, (name, step) in enumerate(zip(_RATES, self.engine.steps, strict=False)):
            name = "learning_rate" if getattr(settings, name) is None else name
            given = getattr(settings, name)
            rate = given.after(age) if isinstance(given, FallingRate) else value_at(given, run.remaining)
            if not 0 <= rate <= MAX_LEARNING_RATE:
                raise ValueError(
                    f"{name} is {rate} at step {run.step}, where training would diverge. "
                    f"Keep it between 0 and {MAX_LEARNING_RATE}; 1e-3 is usual."
                )
            self._set_rate(i, name, rate, step.optimizer, gives_way=isinstance(given, FallingRate))

    def _set_rate(self, index: int, name: str, rate: float, optimizer: th.optim.Optimizer, gives_way: bool) -> None:
        """A rate that a user gave the optimiser holds until our own changes, or for good if ours ``gives_way``."""
        (before, group), groups = self._rates[index], optimizer.param_groups
        if rate == before:
            return
        if gives_way and not math.isnan(before) and groups[0]["lr"] != before:
            return
        overruled = group is groups[0] and group["lr"] not in (before, rate)
        self._rates[index] = rate, groups[0]
        for each in groups:
            each["lr"] = rate
        if overruled:
            raise ValueError(
                f"An optimiser's rate was set by hand while {name} moves it too. Set model.{name} instead."
            )

    def catch_up(self, settings: Settings, buffer: SequenceReplayBuffer, run: Run) -> bool:
        """Fit statistics and compute missing memories, if that is due. Returns whether memories were computed."""
        policy, units, ent_coef = self.policy, self.policy.units, settings.ent_coef
        if buffer.owner != policy.identity:  # its memories come from other networks, or from before any statistics
            buffer.owner, buffer.stale = policy.identity, [np.arange(buffer.sequences.count)]
            buffer.unfitted, buffer.unfitted_logs = buffer.sequences.count - buffer.logged, buffer.logged
        if buffer.logged > LARGE_LOG and run.updates >= 2 * self._logs_refreshed_at:
            buffer.stale, self._logs_refreshed_at = [*buffer.stale, np.arange(buffer.logged)], run.updates
        seen = units.count.item()
        given = None if ent_coef == "auto" else float(str(ent_coef).removeprefix("auto_"))
        if given is not None and (not seen or ent_coef != self._ent_coef or not settings.learns_temperature):
            units.set_temperature(given)
        self._ent_coef = ent_coef
        unfitted = buffer.unfitted + buffer.unfitted_logs
        if unfitted and (buffer.stale or unfitted >= min(seen / 20, LONGEST_FIT_INTERVAL)):
            factors = refresh.fit_statistics(policy, buffer, temperature_has_units=given is not None)
            run.multiplier.rescale(factors[0] / factors[-1])
            if given is not None and not settings.learns_temperature:  # rounding must not build up as the scale moves
                units.set_temperature(given)
        if not settings.learns_temperature:
            units.pessimism.fill_(1)  # as in SAC, whose settings these usually are
        if not buffer.stale:
            return False
        policy.set_training_mode(False)
        refresh.compute_stale_memories(policy, buffer, acceleration.best_scan(bool(settings.compile)))
        return True

    def train(
        self,
        settings: Settings,
        buffer: SequenceReplayBuffer,
        run: Run,
        updates: int,
        batch_size: int,
        guard: AbstractContextManager[None],
    ) -> dict[str, float]:
        """Returns the values to log.

        :param guard: is entered around each stretch of work that must not be left half done
        """
        self.prepare(settings, run)
        plan = self._plan(settings, batch_size, imitates=run.live_steps is not None)
        span, count, buffer.sequences.fast = *plan.values[:2], bool(settings.compile)
        # Sampling costs much the same for one batch as for a dozen small ones.
        together = max(BYTES_SAMPLED_TOGETHER // (count * sum(span) * buffer.sequences.steps.row_bytes), 1)
        totals = np.zeros(len(METRICS))
        for done in range(0, updates, together):
            with guard:
                try:
                    totals += self._update(settings, buffer, run, plan, min(together, updates - done))
                finally:
                    self.policy.accept_actor()
        return self._report(settings, totals / updates)

    def _starts(
        self, settings: Settings, buffer: SequenceReplayBuffer, run: Run, windows: int, recency: float
    ) -> tuple[np.ndarray, np.ndarray]:
        uniform = run.rng.random(windows)
        if not settings.prioritized_replay:
            self._priorities = None
            return buffer.sequences.draw(uniform, recency), np.zeros(0, np.float32)
        if self._priorities is None or self._priorities.steps is not buffer.sequences.steps:
            self._priorities = Priorities(buffer.sequences, bool(settings.compile))
        exponents = (value_at(x, run.remaining) for x in (settings.priority_exponent, settings.importance_exponent))
        return self._priorities.sample(uniform, *exponents)

    def _numbers(self, settings: Settings, run: Run) -> np.ndarray:
        tau = settings.tau * (run.updates % settings.target_update_interval == 0)
        knobs = rule.knobs(
            settings.gamma,
            tau,
            self._entropy_target(settings, run.live_steps),
            settings.learns_temperature,
            settings.smoothness,
            run.updates,
            run.live_steps or 0,
            run.multiplier.value,
        )
        adam = [number for step in self.engine.steps for number in step.begin()]
        return np.array([*knobs, min(settings.max_grad_norm or math.inf, 1e30), *adam], np.float32)

    def _windows(
        self, buffer: SequenceReplayBuffer, starts: np.ndarray, span: rule.Span, rng: np.random.Generator | None = None
    ) -> tuple[list[np.ndarray], Walk]:
        """Windows as a job takes them, and where the rows that follow the burn-in are stored.

        :param rng: for a buffer that imagines other outcomes; None takes the real ones
        """
        changing = self.policy.normalizer.changing
        windows, walk = buffer.windows(starts, sum(span), changing)
        if rng is not None:
            buffer.imagine(windows, walk, rng)
        return windows.flat(self.policy.full_layout.parts, changing), Walk(*(x[span.burn_in :] for x in walk))

    def _rehearse(self, buffer: SequenceReplayBuffer, run: Run, draw: Draw | None) -> Sequence[np.ndarray]:
        """The gradients of the memory's loss; zeros at an update that draws no windows for it."""
        if draw is None:
            return [_zeros(len(x)) for x in predicting_weights(self.policy)]
        starts = buffer.sequences.draw(run.rng.random(draw.windows))
        if draw.from_episode_starts:
            starts = buffer.sequences.onto_episode_starts(starts, draw.span.steps)
        arrays, walk = self._windows(buffer, starts, draw.span)
        loss, memories, *gradients = self.engine.runner(Rehearsal, draw).engine(arrays)(*arrays)
        self._prediction_loss = float(loss)
        if math.isfinite(self._prediction_loss):  # or the update is about to fail, and the buffer must stay whole
            buffer.write_memories(walk, memories)
        return gradients

    def _update(
        self, settings: Settings, buffer: SequenceReplayBuffer, run: Run, plan: Plan, updates: int
    ) -> np.ndarray:
        """Returns the sum of the updates' metrics."""
        policy, (span, count) = self.policy, plan.values[:2]
        runner = self.engine.runner(Update, plan.values, settings.prioritized_replay)
        starts, importance = self._starts(settings, buffer, run, updates * count, plan.recency)
        arrays, walk = self._windows(buffer, starts, span, run.rng)
        rows = (span.steps + (1 if rule.bootstraps_once(policy.actions, span) else span.n_steps)) * count
        normal = run.rng.standard_normal((updates, rows, policy.distribution.n_noise), np.float32)
        memories = np.empty((span.steps, len(starts), sum(buffer.state_widths)), np.float32)
        errors, totals = np.empty(len(starts), np.float32), np.zeros(len(METRICS))
        for i in range(updates):
            batch = slice(i * count, (i + 1) * count)
            gradients = self._rehearse(buffer, run, plan.memory[run.updates % len(plan.memory)])
            inputs = [self._numbers(settings, run), normal[i], importance[batch], *gradients]
            inputs += [x[:, batch] for x in arrays]
            if i == 0:
                update = runner.engine(inputs)
            metrics, memories[:, batch], *extra = update(*inputs)
            totals += metrics
            if not math.isfinite(metrics.sum()):
                raise ValueError(
                    f"Training diverged at step {run.step}: a loss or gradient is not finite, and was "
                    "not applied. Lower the learning rate, or go back to an earlier checkpoint."
                )
            if extra:
                errors[batch] = extra[0]
            run.updates += 1
        buffer.write_memories(walk, memories)
        if self._priorities is not None:
            self._priorities.update(starts, errors)
        return totals

    def _report(self, settings: Settings, means: np.ndarray) -> dict[str, float]:
        report = dict(zip(METRICS, means.tolist(), strict=True))
        for name, step in zip(_RATES[:2], self.engine.steps, strict=False):
            report[name] = float(step.optimizer.param_groups[0]["lr"])
        if self.policy.sight is not Sight.EXTRACTED:
            report["prediction_loss"] = self._prediction_loss
        if not settings.learns_temperature:
            del report["ent_coef_loss"]
            report["ent_coef"] = float(settings.ent_coef)
        return report
