"""Timing calls against each other."""

import statistics
import time

import numpy as np


def seconds_per_call(calls, rounds=7, seconds=0.15):
    """The median time of each named call. They take turns, so that a slow spell of the machine hits all alike."""
    times = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            started, count = time.perf_counter(), 0
            while count == 0 or time.perf_counter() - started < seconds:
                call()
                count += 1
            times[name].append((time.perf_counter() - started) / count)
    return {name: statistics.median(values) for name, values in times.items()}


def stepper(model, steps=50):
    """A call that makes ``model`` learn ``steps`` more steps, once it is past its warm-up."""
    model.learn(min(model.learning_starts, 1000) + 10)
    return lambda: model.learn(steps, reset_num_timesteps=False, log_interval=None)


def predictor(agent, observation):
    """A call to ``predict`` that hands the state back, as users must."""
    state, starts = None, np.zeros(len(observation), dtype=bool)

    def call():
        nonlocal state
        state = agent.predict(observation, state, starts, deterministic=True)[1]

    return call
