import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from sb3_neuroflow import MlpLiquidPolicy, NeuroFlow
from sb3_neuroflow.evaluation import score
from sb3_neuroflow.storage import archive
from tests.helpers import (
    Counter,
    Noise,
    assert_same_parameters,
    assert_windows_are_true,
    counters,
    observations,
    small,
)

RESUME = """
import pickle
from sb3_neuroflow import NeuroFlow
from stable_baselines3.common.vec_env import DummyVecEnv
model = NeuroFlow.load("model", DummyVecEnv([lambda: pickle.load(open("env", "rb"))]), device="cpu", force_reset=False)
model.load_replay_buffer("buffer")
model.learn(40, reset_num_timesteps=False).save("resumed")
"""


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_run_resumed_in_a_new_process_equals_one_that_never_stopped(prioritized):
    env = Counter(length=30)
    model = small(env, prioritized_replay=prioritized).learn(70)
    model.save("model")
    model.save_replay_buffer("buffer")
    Path("env").write_bytes(pickle.dumps(env))
    subprocess.run([sys.executable, "-c", RESUME], check=True)
    assert_same_parameters(
        NeuroFlow.load("resumed", device="cpu"), small(Counter(length=30), prioritized_replay=prioritized).learn(110)
    )


def test_with_its_buffer_a_model_goes_on_updating_even_if_the_step_count_restarts():
    model = small(Noise()).learn(30)
    model.save("model")
    model.save_replay_buffer("buffer")
    model = NeuroFlow.load("model", Noise())
    model.load_replay_buffer("buffer")
    assert model.learn(5)._n_updates == 15


def test_without_its_buffer_the_trained_policy_refills_it_and_does_not_collapse():
    NeuroFlow("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", train_freq=8).learn(5000).save("model")
    model, env = NeuroFlow.load("model", make_vec_env("Pendulum-v1"), device="cpu"), make_vec_env("Pendulum-v1", 10)
    before = score(model, env, 10, seed=0).mean
    assert before > -300
    assert model.learn(1000)._n_updates == 4000
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > -400  # random actions earn about -1200
    assert score(model.learn(1000, reset_num_timesteps=False), env, 10, seed=0).mean > before - 100


@pytest.mark.parametrize("size", [5000, 48])
def test_the_number_of_envs_may_change_and_no_experience_is_lost(size):
    model = small(counters(5, 9, 13, 200), buffer_size=size).learn(100)
    for rows in (1, 7):
        assert model.predict(np.zeros((rows, 3)))[0].shape == (rows,)
    model.save("model")
    model.save_replay_buffer("buffer")
    model = NeuroFlow.load("model", counters(6, 50, 7), buffer_size=5000)
    model.load_replay_buffer("buffer")
    assert model.learn(30).replay_buffer.sequences.count == min(size, 100) + 30
    assert_windows_are_true(model.replay_buffer)


def test_action_noise_follows_the_number_of_envs():
    small(make_vec_env(Noise, 4), action_noise=NormalActionNoise(np.zeros(1), np.ones(1))).learn(8).save("model")
    assert NeuroFlow.load("model", make_vec_env(Noise, 2)).learn(8).action_noise.n_envs == 2


def test_another_models_buffer_gets_our_own_states():
    small(Noise(), seed=1).learn(40).save_replay_buffer("buffer")
    model = small(Noise(), learning_rate=0.0)
    model.load_replay_buffer("buffer")
    model.train(1)
    buffer = model.replay_buffer
    expected = model.ask(buffer.observations[:6, 0], 2 * buffer.actions[:6, 0]).command
    np.testing.assert_allclose(buffer.states[1:7, 0, : model.actor.n_command], expected, atol=1e-5)


def test_parameters_and_the_policy_travel_whole():
    model, other = small(Noise()).learn(40), small(Noise(), seed=1).learn(25)
    other.set_parameters(model.get_parameters())
    assert_same_parameters(model, other)
    moments = model.actor.optimizer.state[model.actor.flat]["exp_avg"].clone()
    model.policy.save("policy.pth")
    batch = observations(model.observation_space, 5)
    for agent in (other, MlpLiquidPolicy.load("policy.pth", "cpu")):
        np.testing.assert_array_equal(
            agent.predict(batch, None, True, True)[0], model.predict(batch, None, True, True)[0]
        )
    other.learn(5)
    assert th.equal(model.actor.optimizer.state[model.actor.flat]["exp_avg"], moments)  # nothing is shared


def test_paths_and_file_objects_work_as_in_sb3(tmp_path):
    model, file = small(Noise()), io.BytesIO()
    for path in ("new/folder/model", tmp_path / "run_0.5", file):
        model.save(path)
        assert NeuroFlow.load(path).replay_buffer.sequences.steps.allocated == 0
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == ["model.zip", "run_0.5"]
    assert not file.closed


def test_a_failed_save_leaves_the_old_files(tmp_path):
    model = small(Noise()).learn(10)
    model.save("model")
    model.save_replay_buffer("buffer")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model.lock = model.replay_buffer.lock = threading.Lock()
    for save, name in ((model.save, "model"), (model.save_replay_buffer, "buffer")):
        with pytest.raises(TypeError, match="pickle"):
            save(name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fifty_kills_during_saving_leave_a_loadable_checkpoint(tmp_path):
    model, rng = small(Noise()).learn(30), np.random.default_rng(0)
    model.save("model")
    model.save_replay_buffer("buffer")
    for _ in range(50):
        if (child := os.fork()) == 0:
            try:
                while True:
                    model.save("model")
                    model.save_replay_buffer("buffer")
            finally:
                os._exit(1)
        time.sleep(rng.uniform(0.01, 0.12))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        loaded = NeuroFlow.load("model", device="cpu")
        loaded.load_replay_buffer("buffer")
        assert_same_parameters(loaded, model)
    assert len(list(tmp_path.glob(".*.partial"))) >= 10  # so the kills did land in the middle of writing


def test_wrong_files_are_named_and_leave_the_live_model_untouched(monkeypatch):
    model, twin = small(Noise()).learn(30), small(Noise()).learn(30)
    model.save("model")
    model.save_replay_buffer("buffer")
    for name in ("model.zip", "buffer.pkl"):
        Path(f"half_{name}").write_bytes(Path(name).read_bytes()[:1500])
    sac = SAC("MlpPolicy", Noise(), buffer_size=10)
    sac.save("sac")
    sac.save_replay_buffer("sac")
    small(Noise(spaces.Box(0, 1, (5,)))).learn(5).save_replay_buffer("other")
    small(Noise(), policy_kwargs=dict(critic_neurons=30)).save("wider")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 99)
        model.save("future")
        model.save_replay_buffer("future")
    for load, name, cause in [
        (NeuroFlow.load, "half_model.zip", "damaged"),
        (NeuroFlow.load, "sac.zip", "another algorithm"),
        (NeuroFlow.load, "future.zip", "format version 99"),
        (model.set_parameters, "sac.zip", "another algorithm"),
        (model.set_parameters, "wider.zip", "size mismatch"),
        (model.load_replay_buffer, "half_buffer.pkl", "damaged"),
        (model.load_replay_buffer, "sac.pkl", "no hidden states"),
        (model.load_replay_buffer, "other.pkl", "observation space"),
        (model.load_replay_buffer, "future.pkl", "format version 99"),
    ]:
        with pytest.raises(ValueError, match=f"(?s){name}.*{cause}"):
            load(name)
    assert_same_parameters(model.learn(5), twin.learn(5))
    assert zipfile.is_zipfile("model.zip")
