"""Each library behind one interface, and the values that the search may give each of its settings.

An entrant is built from (course, settings, seed, stopwatch). It has SB3's ``predict``, and ``train(go_on)``, which
calls ``go_on(steps)`` after each step until that is false. A setting's first value is where the search starts.
"""

import hashlib
import importlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np

from benchmarks.race import courses

ENDLESS = 1_000_000  # steps


class _LikeSB3:
    def __init__(self, algorithm, policy, name, arguments, seed, frames=None, envs=1, normalize=False):
        from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

        self.make_env = partial(courses.make, name, frames)
        env = DummyVecEnv([self.make_env] * envs)
        env = VecNormalize(env, gamma=arguments["gamma"]) if normalize else env
        self.model = algorithm(policy, env, seed=seed, device="cpu", **arguments)

    def train(self, go_on):
        self.model.learn(ENDLESS, lambda *_: go_on(self.model.num_timesteps), log_interval=None)

    def predict(self, observations, state):
        wrapper = self.model.get_vec_normalize_env()
        seen = observations if wrapper is None else wrapper.normalize_obs(observations)
        return self.model.predict(seen, state, deterministic=True)


def _neuroflow(name, settings, seed, stopwatch):
    from sb3_neuroflow import NeuroFlow, acceleration

    record = acceleration.Runner._record

    def timed(*arguments):
        with stopwatch.starting_up():
            return record(*arguments)

    stopwatch.undo.enter_context(mock.patch.object(acceleration.Runner, "_record", timed))
    return _LikeSB3(NeuroFlow, courses.COURSES[name].policy, name, settings, seed)


def _algorithm(path, stopwatch):
    module, name = path.split(".")
    if module == "sbx":
        import jax.monitoring

        def listener(event, start, end, **_):
            if event.startswith("/jax/core/compile"):
                stopwatch.add_start_up(start, end)

        jax.monitoring.register_event_time_span_listener(listener)
        stopwatch.undo.callback(jax.monitoring.unregister_event_time_span_listener, listener)
    return getattr(importlib.import_module(module), name)


def _off_policy(path, name, settings, seed, stopwatch):
    arguments = dict(settings)
    frames, width, (steps, updates) = map(arguments.pop, ("frames", "width", "round"))
    sizes = dict(net_arch=[width] * 2)
    arguments |= dict(train_freq=steps, gradient_steps=updates, policy_kwargs=sizes, buffer_size=200_000)
    if "exploring" in arguments:
        arguments |= dict(exploration_fraction=arguments.pop("exploring") / ENDLESS, exploration_final_eps=0.04)
    return _LikeSB3(_algorithm(path, stopwatch), courses.COURSES[name].policy, name, arguments, seed, frames)


def _on_policy(path, name, settings, seed, stopwatch):
    arguments, recurrent = dict(settings), "Recurrent" in path
    frames, width, envs, normalize = map(arguments.pop, ("frames", "width", "envs", "normalize"))
    memory = dict(lstm_hidden_size=width, net_arch=[width]) if recurrent else {}
    arguments["policy_kwargs"] = dict(net_arch=[width] * 2) | memory
    policy = "MlpLstmPolicy" if recurrent else "MlpPolicy"
    return _LikeSB3(_algorithm(path, stopwatch), policy, name, arguments, seed, frames, envs, normalize)


class _RLtools:
    def __init__(self, name, settings, seed, stopwatch):
        import rltools

        self.name, self.frames, self.seed = name, settings["frames"], seed
        options = dict(
            GAMMA=settings["gamma"],
            OPTIMIZER_ALPHA=settings["learning_rate"],
            N_WARMUP_STEPS=max(settings["learning_starts"], settings["batch_size"]),
            ALPHA=settings["first_temperature"],
            CRITIC_POLYAK=1 - settings["tau"],
            **{f"{x}_BATCH_SIZE": settings["batch_size"] for x in ("ACTOR", "CRITIC")},
            **{f"{x}_HIDDEN_DIM": settings["width"] for x in ("ACTOR", "CRITIC")},
        )
        interface = hashlib.sha256(repr((name, options, self.frames)).encode()).hexdigest()[:12]  # names its build
        module = rltools.SAC(
            self.make_env, enable_evaluation=False, interface_name=interface, STEP_LIMIT=300_000, **options
        )
        self.state = module.State(seed)

    def make_env(self):
        env = courses.make(self.name, self.frames)
        if (env.action_space.high != 1).any():
            env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
        env.reset(seed=self.seed)
        # RLtools reads the time limit here, and does not look at `truncated`.
        return env if env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, 500)

    def train(self, go_on):
        steps = 1
        while not self.state.step() and go_on(steps):
            steps += 1

    def predict(self, observations, state):
        return [self.state.action(np.float32(row)) for row in observations], None


_ON_PICTURES = dict(
    learning_rate=[1e-3, 3e-4, 2e-3], batch_size=[32, 64], learning_starts=[300, 1000], gamma=[0.9, 0.99]
)


def _sac(course):
    small = dict(learning_rate=[3e-3, 1e-3, 6e-3], gamma=[0.96, 0.9, 0.98], width=[64, 32, 128])
    small |= dict(learning_starts=[600, 250, 1000], tau=[0.03, 0.01, 0.1])
    large = dict(learning_rate=[1e-3, 2e-3], gamma=[0.98, 0.99], width=[128, 64, 256])
    large |= dict(learning_starts=[3000, 1000], tau=[0.02, 0.005, 0.05])
    return (large if course.large else small) | dict(batch_size=[128, 64, 256], frames=course.frames)


def _sb3_sac(course):
    rest = dict(round=[[8, 8], [8, 4], [32, 32]], n_steps=[3, 1], ent_coef=["auto_0.1", "auto"])
    return _sac(course) | rest


def _rltools(course):
    return _sac(course) | dict(first_temperature=[0.1, 0.5])


def _dqn(course):
    if course.pictures:
        space = dict(round=[[4, 1], [4, 2], [4, 4]], n_steps=[3, 1, 5], exploring=[1000, 3000], width=[64])
        return _ON_PICTURES | space | dict(target_update_interval=[100, 30, 300], frames=course.frames)
    space = dict(learning_rate=[2.3e-3, 1e-3, 5e-3], gamma=[0.99, 0.97], width=[128, 64, 256], batch_size=[64, 128])
    space |= dict(round=[[256, 128], [64, 32], [256, 64]], n_steps=[3, 1, 5], exploring=[3000, 1000, 8000])
    return space | dict(learning_starts=[1000, 300], target_update_interval=[10], frames=course.frames)


def _ppo(course):
    space = dict(
        learning_rate=[3e-3, 1e-3, 6e-3], width=[64, 32], envs=[8, 16], batch_size=[256, 128], n_epochs=[10, 5, 20]
    )
    space |= dict(normalize=[True, False], gae_lambda=[0.9, 0.8, 0.95], frames=course.frames)
    if course.large:
        return space | dict(learning_rate=[1e-3, 3e-4], gamma=[0.98, 0.99], n_steps=[256, 128])
    return (
        space | dict(gamma=[0.98, 0.95], n_steps=[32, 64])
        if course.discrete
        else space | dict(gamma=[0.9, 0.95], n_steps=[128, 64, 256])
    )


def _recurrent_ppo(course):
    return _ppo(course) | dict(frames=[1])


def _ours(course):
    if course.pictures:
        return _ON_PICTURES | dict(train_freq=[4], gradient_steps=[1, 2, 4], tau=[0.05, 0.15])
    sizes = [dict(actor_neurons=40), dict(actor_neurons=24, net_arch=dict(pi=[32], qf=[32, 32]))]
    space = dict(learning_starts=[500, 250, 1000], learning_rate=[4e-3, 2e-3, 8e-3], batch_size=[64, 128])
    space |= dict(train_freq=[8], gradient_steps=[8, 4], policy_kwargs=sizes, tau=[0.05, 0.15])
    return space | dict(gamma=[0.99, 0.97] if course.discrete else [0.96, 0.9, 0.98])


class Entrant(NamedTuple):
    build: Callable
    space: Callable | None  # None for settings that are not searched
    enters: Callable[[courses.Course], bool] = lambda course: True


def _has_box_actions(course):
    return not course.discrete


def _is_discrete(course):
    return course.discrete


def _but_on_pictures(enters):
    """There the race is against SB3's DQN alone."""
    return lambda course: enters(course) and not course.pictures


DEFAULTS, TUNED = "NeuroFlow, defaults", "NeuroFlow, tuned"
ENTRANTS = {
    DEFAULTS: Entrant(_neuroflow, None),
    TUNED: Entrant(_neuroflow, _ours, lambda course: not course.large),
    "RLtools SAC": Entrant(_RLtools, _rltools, _has_box_actions),
    "SBX SAC": Entrant(partial(_off_policy, "sbx.SAC"), _sb3_sac, _has_box_actions),
    "SBX DQN": Entrant(partial(_off_policy, "sbx.DQN"), _dqn, _but_on_pictures(_is_discrete)),
    "SBX PPO": Entrant(partial(_on_policy, "sbx.PPO"), _ppo, _but_on_pictures(_is_discrete)),
    "SB3 SAC": Entrant(partial(_off_policy, "stable_baselines3.SAC"), _sb3_sac, _has_box_actions),
    "SB3 DQN": Entrant(partial(_off_policy, "stable_baselines3.DQN"), _dqn, _is_discrete),
    "SB3 PPO": Entrant(partial(_on_policy, "stable_baselines3.PPO"), _ppo, _but_on_pictures(lambda course: True)),
    "RecurrentPPO": Entrant(
        partial(_on_policy, "sb3_contrib.RecurrentPPO"), _recurrent_ppo, _but_on_pictures(lambda x: x.frames != (1,))
    ),
}
