"""Building the contestants, and timing calls against each other."""

import os
import time

import numpy as np
from stable_baselines3 import SAC

from sb3_neuroflow import NeuroFlow

ENV = "Pendulum-v1"
ALL_CORES = os.sched_getaffinity(0)


def ours(env=ENV, policy="MlpPolicy", **options):
    return NeuroFlow(policy, env, **dict(seed=0, device="cpu") | options)


def sac(env=ENV, policy="MlpPolicy", algorithm=SAC, **options):
    return algorithm(policy, env, **dict(seed=0, device="cpu", buffer_size=10_000) | options)


class Seconds(float):
    """The median of several timings. ``noise`` is half their interquartile range, as a share of it."""

    noise = 0.0

    @classmethod
    def of(cls, timings):
        low, middle, high = np.percentile(timings, [25, 50, 75])
        seconds = cls(middle)
        seconds.noise = float((high - low) / 2 / middle)
        return seconds


def versus(measure, our_seconds, peer, peer_seconds, unit=1e3):
    times = dict(ours=our_seconds * unit, theirs=peer_seconds * unit, unit={1: "s", 1e3: "ms", 1e6: "us"}[unit])
    row = dict(measure=measure, peer=peer, **times, ratio=peer_seconds / our_seconds)
    if isinstance(our_seconds, Seconds) and isinstance(peer_seconds, Seconds):
        row["noise"] = our_seconds.noise + peer_seconds.noise
    return row


def seconds_per_call(calls, rounds=7, seconds=0.15, steps=1):
    """The time of each named call. They take turns, so that a slow spell of the machine hits all alike.

    :param steps: that a call makes, if the time for one of them is wanted
    """
    times = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            started, count = time.perf_counter(), 0
            while count == 0 or time.perf_counter() - started < seconds:
                call()
                count += 1
            times[name].append((time.perf_counter() - started) / count / steps)
    return {name: Seconds.of(values) for name, values in times.items()}


def stepper(model, steps=50):
    """A call that makes ``model`` learn ``steps`` more steps, once it is past its warm-up."""
    model.learn(model.learning_starts + 10)
    return lambda: model.learn(steps, reset_num_timesteps=False, log_interval=None)


def predictor(agent, observation):
    """A call to ``predict`` that hands the state back, as users must."""
    state, starts = None, np.zeros(len(observation), dtype=bool)

    def call():
        nonlocal state
        state = agent.predict(observation, state, starts, deterministic=True)[1]

    return call
