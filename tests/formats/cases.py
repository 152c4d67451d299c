"""Models whose files every later release must open.

``python -m tests.formats.cases`` writes them in the present format. Never rewrite the files of a released format.
The cases use public names only, so they run on any release.
"""

import tempfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.tasks import Errand
from sb3_neuroflow import Ensemble
from tests.helpers import IMAGE, LOPSIDED, VECTOR, Noise, at, observations, small, stir

STEPS, ENVS = 5, 2
OFFSET = spaces.Discrete(3, start=-1)
UNSORTED = spaces.Dict(z=VECTOR, cell=OFFSET, bits=spaces.MultiBinary(2), grid=spaces.MultiDiscrete([2, 3]))
TINY_CNN = dict(features_extractor_kwargs=dict(features_dim=4))


def normalized(action_space=LOPSIDED):
    return VecNormalize(make_vec_env(lambda: Noise(spaces.Box(990, 1010, (3,)), action_space), 2))


# name -> (a maker of the env, the model's arguments)
CASES = {
    "box": (Noise, dict(policy_kwargs=dict(net_arch=[4]), action_noise=NormalActionNoise(np.zeros(1), np.ones(1)))),
    "normalized": (
        normalized,
        dict(
            action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(6), np.ones(6)), buffer_size=30, learning_rate="lin_1e-3"
        ),
    ),
    "discrete": (
        partial(Noise, OFFSET, OFFSET),
        dict(ent_coef=0.1, burst_probability=0.1, policy_kwargs=dict(cell="cfc")),
    ),
    "dict": (
        partial(Noise, UNSORTED, spaces.MultiDiscrete([2, 4], start=[3, -1])),
        dict(burn_in=2, n_steps=2, train_freq=(1, "episode")),
    ),
    "everything": (
        Errand,
        dict(cost_limit=0.1, elapsed_time=-1, prioritized_replay=True, ent_coef="auto_0.2", compile=False),
    ),
    "modules": (
        partial(Noise, VECTOR, spaces.MultiBinary(2)),
        dict(
            policy_kwargs=dict(
                activation_fn=partial(th.nn.LeakyReLU, 0.2),
                net_arch=dict(pi=[5], qf=[]),
                n_critics=3,
                optimizer_class=th.optim.Adam,
                optimizer_kwargs=dict(betas=(0.8, 0.9)),
                normalize_observations=False,
            ),
            replay_buffer_kwargs=dict(handle_timeout_termination=False),
        ),
    ),
    "image": (
        partial(Noise, IMAGE),
        dict(policy="CnnPolicy", policy_kwargs=TINY_CNN | dict(share_features_extractor=True)),
    ),
    "lambda": (Noise, dict(critic_learning_rate=eval("lambda left: 1e-3 * left", {}))),
}


def actions_of(controller, model):
    """What a controller does over a few steps."""
    obs = observations(model.observation_space, STEPS, ENVS)
    masks = np.tile([True, False, True], (ENVS, 1)) if model.uses_action_masks else None
    return np.array([controller.act(at(obs, t), action_masks=masks) for t in range(STEPS)])


def q_values_of(model):
    obs, actions = observations(model.observation_space, STEPS), observations(model.action_space, STEPS)
    return model.ask(obs, actions, action_masks=np.ones((STEPS, 3)) if model.uses_action_masks else None).q_values()


def stored_steps(buffer):
    arrays = {}
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        value = getattr(buffer, name)
        arrays |= {f"{name} {key}": x for key, x in value.items()} if isinstance(value, dict) else {name: value}
    return arrays


def write_cases(folder):
    for name, (make_env, options) in CASES.items():
        model = stir(small(make_env(), **options).learn(42))
        model.save(folder / name / "model")
        model.save_replay_buffer(folder / name / "buffer")
        if name != "image":  # its weights alone are larger than all other files
            model.policy.save(folder / name / "policy.pth")
            Ensemble([model]).save(folder / name / "ensemble")
        expected = dict(acted=actions_of(model.controller(), model), q=q_values_of(model), updates=model._n_updates)
        np.savez(
            folder / name / "expected",
            **expected,
            states=model.replay_buffer.states,
            **stored_steps(model.replay_buffer),
        )
    sizes = dict(policy_kwargs=dict(net_arch=[4]), seed=0, device="cpu")
    members = [
        small(normalized(VECTOR)).learn(24),
        SAC("MlpPolicy", normalized(VECTOR), lambda left: 0.0, 9, **sizes).learn(8),
    ]
    sizes["policy_kwargs"] = dict(net_arch=[4], lstm_hidden_size=4)
    ensemble = Ensemble([*members, RecurrentPPO("MlpLstmPolicy", normalized(VECTOR), **sizes)], "median", [1, 2, 2])
    ensemble.save(folder / "mixed")
    np.save(folder / "mixed", actions_of(ensemble.controller(), ensemble))


def write(path):
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
        write_cases(Path(folder))
        for file in sorted(Path(folder).rglob("*.*")):
            archive.write(file, file.relative_to(folder))


if __name__ == "__main__":
    from sb3_neuroflow.storage.archive import FORMAT_VERSION

    write(Path(__file__).with_name(f"{FORMAT_VERSION}.zip"))
