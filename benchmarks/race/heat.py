"""One entrant's timed run on one course."""

import time
from contextlib import ExitStack, contextmanager

import numpy as np

from benchmarks import runs
from benchmarks.race.courses import COURSES
from benchmarks.race.entrants import ENTRANTS

HOLD = 3  # evaluations in a row
FEWEST_STEPS, GROWTH = 250, 0.1  # between evaluations; the second is a share of the steps so far


class Stopwatch:
    """Counts training seconds, apart from evaluating and from start-up: importing, building and compiling."""

    def __init__(self):
        self.undo = ExitStack()  # whatever an entrant hooks into its library
        self.start_up = self._evaluating = 0.0
        self._started, self._spans, self._paused = time.time(), [], False

    @property
    def training(self):
        return time.time() - self._started - self.start_up - self._evaluating

    def add_start_up(self, start, end):
        """A span may hold earlier ones, which then count once."""
        if not self._paused:
            self._spans = [*(span for span in self._spans if span[0] < start), (start, end)]
            self.start_up = sum(end - start for start, end in self._spans)

    @contextmanager
    def starting_up(self):
        start = time.time()
        yield
        self.add_start_up(start, time.time())

    @contextmanager
    def evaluating(self):
        start, self._paused = time.time(), True
        yield
        self._evaluating, self._paused = self._evaluating + time.time() - start, False


def _mean_return(agent, envs):
    observations = np.array([env.reset(seed=runs.EVALUATION_SEED + i)[0] for i, env in enumerate(envs)])
    state, running, total = None, set(range(len(envs))), 0.0
    while running:
        actions, state = agent.predict(observations, state)
        for i in list(running):
            observations[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            total += float(reward)
            running -= {i} if terminated or truncated else set()
    return total / len(envs)


def run(label, name, settings, seed, cut_off):
    """``seconds`` is the time of the first of ``HOLD`` evaluations in a row that reach the goal, or None."""
    course, stopwatch, curve, streak = COURSES[name], Stopwatch(), [], []

    def go_on(steps):
        last = curve[-1][0] if curve else 0
        if steps - last < max(FEWEST_STEPS * (8 if course.large else 1), GROWTH * last):
            return True
        seconds = round(stopwatch.training, 2)
        with stopwatch.evaluating():
            curve.append([steps, seconds, round(_mean_return(agent, envs), 2)])
        streak[:] = [*streak, seconds] if curve[-1][2] >= course.goal else []
        return len(streak) < HOLD and (streak[0] if streak else seconds) < cut_off

    with stopwatch.undo:
        with stopwatch.starting_up():
            agent = ENTRANTS[label].build(name, settings, seed, stopwatch)
        with stopwatch.evaluating():
            envs = [agent.make_env() for _ in range(course.episodes)]
        agent.train(go_on)
    result = dict(label=label, env=name, seed=seed, seconds=streak[0] if len(streak) == HOLD else None)
    return result | dict(cut_off=cut_off, start_up=round(stopwatch.start_up, 1), settings=settings, curve=curve)


def complete(label, name, settings):
    """Time each seed that has no result yet."""
    done = [result["seed"] for result in runs.select("race", label, name)]
    for seed in (seed for seed in COURSES[name].seeds if seed not in done):
        runs.append("race", run(label, name, settings, seed, COURSES[name].cut_off))
