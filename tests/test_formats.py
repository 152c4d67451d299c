"""Files of every format keep opening, and loading one runs nothing from it."""

import base64
import io
import json
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow import Ensemble, MlpLiquidPolicy, NeuroFlow
from sb3_neuroflow.acting.controller import Controller
from sb3_neuroflow.cli import main
from sb3_neuroflow.replay import SequenceReplayBuffer
from tests.formats import cases
from tests.helpers import ROOT, VECTOR, Noise, observations, small, stir

REFUSED = r"(?s)trusted=True.*--trusted"


@pytest.fixture(scope="module", params=["1", "present"])
def saved(request, tmp_path_factory):
    """A folder of every case's files. Format 1's were written by the release that had it."""
    folder = tmp_path_factory.mktemp("saved") / request.param
    if request.param == "present":
        cases.write_cases(folder)
    else:
        with zipfile.ZipFile(ROOT / "tests" / "formats" / f"{request.param}.zip") as archive:
            archive.extractall(folder)
    return folder


@pytest.mark.parametrize("name", cases.CASES)
def test_files_act_the_same_keep_every_step_and_go_on_training(saved, name):
    folder, (make_env, options) = saved / name, cases.CASES[name]
    expected, holds_code = np.load(folder / "expected.npz"), (saved.name, name) == ("1", "lambda")
    if holds_code:
        with pytest.raises(ValueError, match=f"code in its critic_learning_rate.*{REFUSED[4:]}"):
            NeuroFlow.load(folder / "model")
    model = NeuroFlow.load(folder / "model", make_env(), device="cpu", trusted=holds_code)
    model.load_replay_buffer(folder / "buffer")
    controllers = [model.controller(), Ensemble.load(folder / "model").controller()]
    if name != "image":
        controllers += [Controller(MlpLiquidPolicy.load(folder / "policy.pth", "cpu"))]
        controllers += [Ensemble.load(folder / "ensemble").controller()]
    for controller in controllers:
        np.testing.assert_allclose(cases.actions_of(controller, model), expected["acted"], atol=1e-4)
    np.testing.assert_allclose(cases.q_values_of(model), expected["q"], rtol=1e-3, atol=1e-4)
    for key, steps in cases.stored_steps(model.replay_buffer).items():
        np.testing.assert_array_equal(steps, expected[key], err_msg=key)
    np.testing.assert_array_equal(model.replay_buffer.states, expected["states"])
    plain = {key: value for key, value in options.items() if type(value) in (int, float, bool)}
    assert {key: getattr(model, key) for key in plain} == plain
    assert model.critic.optimizer.state[model.critic.flat]["step"] == model._n_updates == expected["updates"]
    assert model.learn(14, reset_num_timesteps=False)._n_updates == expected["updates"] + 14


def test_a_checkpoint_of_format_1_keeps_the_settings_that_were_left_open():
    first = NeuroFlow.load(ROOT / "tests" / "formats" / "1" / "model")
    first.save("again")
    for model in (first, NeuroFlow.load("again")):
        assert (model.tau, model.learning_rate, model.burst_probability) == (0.01, 1e-3, 0)
        assert model.n_steps == (1 if isinstance(model.action_space, spaces.Box) else 6)
        assert model.target_entropy != "auto" and not model.policy.sizes.normalized


def test_weights_and_a_buffer_of_format_1_go_into_a_model_that_was_built_today(tmp_path):
    with zipfile.ZipFile(ROOT / "tests" / "formats" / "1.zip") as archive:
        archive.extractall(tmp_path)
    folder, model = tmp_path / "box", small(Noise(), policy_kwargs=dict(net_arch=[4], critic_neurons=10)).learn(25)
    controller, expected = model.controller(), np.load(folder / "expected.npz")
    model.set_parameters(folder / "model")
    np.testing.assert_allclose(cases.actions_of(controller, model), expected["acted"], atol=1e-4)
    assert model.learn(3, reset_num_timesteps=False)._n_updates == 8

    model = NeuroFlow("MlpPolicy", Noise())  # its memory has another size than the one in the buffer
    model.load_replay_buffer(folder / "buffer")
    model.train(1)
    np.testing.assert_array_equal(model.replay_buffer.observations, expected["observations"])
    assert model.replay_buffer.states.shape[-1] == 32 and model.replay_buffer.states[1].all()


def test_an_ensemble_with_other_algorithms_in_it_opens(saved):
    ensemble = Ensemble.load(saved / "mixed.zip")
    np.testing.assert_allclose(
        cases.actions_of(ensemble.controller(), ensemble), np.load(saved / "mixed.npy"), atol=1e-4
    )


def test_the_first_files_of_format_1_open():
    folder = ROOT / "tests" / "formats" / "1"
    expected, model = np.load(folder / "expected.npz"), NeuroFlow.load(folder / "model", Noise(), device="cpu")
    model.load_replay_buffer(folder / "buffer")
    for agent in (model, MlpLiquidPolicy.load(folder / "policy.pth", "cpu"), Ensemble.load(folder / "ensemble.zip")):
        actions = agent.predict(expected["obs"], deterministic=True)[0]
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    np.testing.assert_array_equal(model.replay_buffer.states, expected["states"])
    assert model.learn(5)._n_updates == 25


@pytest.mark.parametrize("saved", ["present"], indirect=True)
def test_files_hold_json_and_arrays_and_name_no_module_of_ours(saved):
    paths = [path for path in saved.rglob("*") if path.suffix in (".zip", ".pkl", ".pth")]
    assert len(paths) > 4 * len(cases.CASES) - 3
    for path in paths:
        with zipfile.ZipFile(path) as archive:
            text = archive.read("data").decode()
            assert "sb3_neuroflow" not in text and '"code"' not in text
            assert json.loads(text)["neuroflow_format_version"] == 2
            for member in set(archive.namelist()) - {"data", "system_info.txt"}:
                np.load(io.BytesIO(archive.read(member)), allow_pickle=False)


class Payload:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


def replace_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    name = next(member for member in members if member.endswith(name))
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in (members | {name: change(members[name])}).items():
            archive.writestr(member, content)


def with_attribute(name, value):
    pickled = {":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}
    return lambda document: json.dumps(json.loads(document) | {name: pickled})


def old_file(name):
    path = Path(f"old_{name}")
    path.write_bytes((ROOT / "tests" / "formats" / "1" / name).read_bytes())
    return path


def tampered_old_checkpoint():
    replace_member(path := old_file("model.zip"), "data", with_attribute("policy_kwargs", {"x": Payload()}))
    return [partial(NeuroFlow.load, path), partial(Ensemble.load, path)]


def tampered_old_policy():
    th.save({"data": {"observation_space": Payload()}}, "policy.pth")
    return [partial(MlpLiquidPolicy.load, "policy.pth")]


def tampered_old_ensemble():
    tampered_old_policy()
    replace_member(path := old_file("ensemble.zip"), "member_0/0", lambda _: Path("policy.pth").read_bytes())
    return [partial(Ensemble.load, path)]


def tampered_pickle():
    Path("file.pkl").write_bytes(pickle.dumps(Payload()))
    SAC("MlpPolicy", Noise(), buffer_size=1).save("sac")
    return [partial(small(Noise()).load_replay_buffer, "file"), partial(Ensemble.load, "sac", ["file.pkl"])]


def tampered_sac():
    SAC("MlpPolicy", Noise(), buffer_size=1).save("sac")
    replace_member("sac.zip", "data", with_attribute("action_space", Payload()))
    return [partial(Ensemble.load, "sac")]


def tampered_zoo_run():
    Path("run/env").mkdir(parents=True)
    SAC("MlpPolicy", Noise(), buffer_size=1).save("run/env.zip")
    Path("run/env/args.yml").write_text("{}")
    Path("run/env/config.yml").write_text("normalize: !!python/object/apply:os.mkdir [ran]")
    return [partial(Ensemble.load, "run")]


def present_files_with_code():
    model = small(Noise())
    model.extra = model.replay_buffer.extra = Payload()
    model.save("model")
    model.save_replay_buffer("buffer")
    return [partial(NeuroFlow.load, "model"), partial(model.load_replay_buffer, "buffer")]


@pytest.mark.parametrize(
    "make",
    [
        tampered_old_checkpoint,
        tampered_old_policy,
        tampered_old_ensemble,
        tampered_pickle,
        tampered_sac,
        tampered_zoo_run,
        present_files_with_code,
    ],
)
def test_a_file_that_calls_a_function_is_refused_and_nothing_runs(make):
    for load in make():
        with pytest.raises(ValueError, match=f"(?s)it holds.*(mkdir|Payload).*{REFUSED[4:]}"):
            load()
        assert not Path("ran").exists()
        try:
            load(trusted=True)
        except ValueError, TypeError:  # most of these files make no sense
            pass
        Path("ran").rmdir()


@pytest.mark.parametrize(
    "named", ["os:system", "subprocess:Popen", "planted:run", "planted:Plain", "torch.fx:GraphModule"]
)
def test_a_file_cannot_name_just_any_class_or_import_just_any_module(named, tmp_path, monkeypatch):
    Path("planted.py").write_text("import os\nos.mkdir('ran')\ndef run(): pass\nclass Plain: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    small(Noise()).save("model")
    replace_member("model.zip", "data", lambda document: document.replace(b"MlpLiquidPolicy", named.encode()))
    with pytest.raises(ValueError, match=REFUSED):
        NeuroFlow.load("model")
    assert not Path("ran").exists()


def test_code_that_is_replaced_is_never_read():
    replace_member(path := old_file("model.zip"), "data", with_attribute("learning_rate", Payload()))
    assert NeuroFlow.load(path, custom_objects=dict(learning_rate=0.5)).lr_schedule(1) == 0.5
    assert NeuroFlow.load(path, learning_rate=0.25).lr_schedule(1) == 0.25
    assert not Path("ran").exists()


def test_the_command_line_needs_trusted(capsys):
    model = small("Pendulum-v1", policy_kwargs=dict(activation_fn=type("Local", (th.nn.Tanh,), {})))
    model.save("logs/neuroflow/Pendulum-v1_1/Pendulum-v1")
    path = "logs/neuroflow/Pendulum-v1_1/Pendulum-v1.zip"
    for command in (f"inspect {path}", f"evaluate {path} --env Pendulum-v1 -n 1"):
        with pytest.raises(SystemExit):
            main(command.split())
        assert "--trusted" in capsys.readouterr().err
        main([*command.split(), "--trusted"])
        assert capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_the_zoos_scripts_take_trusted():
    model = small("Pendulum-v1")
    model.extra = Payload()
    model.save("logs/neuroflow/Pendulum-v1_1/Pendulum-v1")
    enjoy = ["enjoy", "--algo", "neuroflow", "--env", "Pendulum-v1", "-f", "logs", "--no-render", "-n", "3"]
    main([*enjoy, "--trusted"])
    Path("ran").rmdir()
    with pytest.raises(ValueError, match=REFUSED):
        main([*enjoy, "--traceback"])


@pytest.mark.filterwarnings("ignore")
def test_evaluate_does_not_call_what_a_zoo_run_names_as_a_wrapper(capsys):
    small("Pendulum-v1").save("run/env")
    Path("run/env").mkdir()
    Path("run/env/args.yml").write_text("{}")
    Path("run/env/config.yml").write_text("env_wrapper: [builtins.print]")
    with pytest.raises(SystemExit):
        main(["evaluate", "run", "--env", "Pendulum-v1"])
    assert "builtins.print" in capsys.readouterr().err


SCHEDULES = {
    "linear": lambda left: 1e-3 * left,
    "steps": lambda left: 1e-3 if left > 0.3337 else 1e-5,
    "cosine": lambda left: 1e-4 + 1e-3 * (1 - np.cos(np.pi * left)),
    "exponential": lambda left: 1e-2 * 1e-4 ** (1 - left),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_lambda_schedule_loads_with_no_flag_and_keeps_its_values(name):
    small(Noise(), learning_rate=SCHEDULES[name]).save("model")
    NeuroFlow.load("model").save("model")
    schedule = NeuroFlow.load("model").lr_schedule
    points = [0, 1, 0.3336999, 0.3337001, *np.random.default_rng(0).random(300)]
    np.testing.assert_allclose([schedule(x) for x in points], [SCHEDULES[name](x) for x in points], rtol=1e-5)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, activation):
        super().__init__(space, 4)
        self.layer, self.activation = th.nn.Linear(3, 4), activation

    def forward(self, observation):
        return self.activation(self.layer(observation))


class Optimizer(th.optim.SGD):
    pass


class Drift(ActionNoise):
    def __init__(self):
        self.rng, self.level = np.random.default_rng(3), np.float32(0)

    def __call__(self):
        self.level += self.rng.normal(0, 0.01)
        return np.full(1, self.level)


class CountingBuffer(SequenceReplayBuffer):
    added = 0

    def add(self, *step):
        self.added += 1
        super().add(*step)


LOAD_ELSEWHERE = """
import sys
from sb3_neuroflow import NeuroFlow
assert "tests.test_formats" not in sys.modules
model = NeuroFlow.load("model")
model.load_replay_buffer("buffer")
print(model.predict([1, 2, 3], deterministic=True)[0].item(), model.action_noise().item(), model.replay_buffer.added)
"""


def test_a_users_importable_classes_load_in_a_new_process_with_no_flag():
    options = dict(features_extractor_class=Extractor, features_extractor_kwargs=dict(activation=th.tanh))
    options |= dict(optimizer_class=Optimizer, activation_fn=lambda: th.nn.ELU(0.3), net_arch=[4])
    model = stir(
        small(Noise(), action_noise=Drift(), replay_buffer_class=CountingBuffer, policy_kwargs=options).learn(23)
    )
    model.save("model")
    model.save_replay_buffer("buffer")
    printed = subprocess.check_output([sys.executable, "-c", LOAD_ELSEWHERE], text=True)
    expected = model.predict([1, 2, 3], deterministic=True)[0].item(), model.action_noise().item(), 23
    assert tuple(map(float, printed.split())) == pytest.approx(expected)


def test_a_class_from_a_script_loads_where_it_is_defined_and_elsewhere_needs_trust(monkeypatch):
    activation = type("Mine", (th.nn.Tanh,), {"__module__": "__main__"})
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "Mine", activation, raising=False)
        small(Noise(), policy_kwargs=dict(activation_fn=activation)).save("model")
        assert type(NeuroFlow.load("model").actor.activation) is activation
    with pytest.raises(ValueError, match=f"(?s)__main__.Mine.*{REFUSED[4:]}"):
        NeuroFlow.load("model")
    assert type(NeuroFlow.load("model", trusted=True).actor.activation).__name__ == "Mine"


@pytest.mark.parametrize(
    ("space", "kinds"),
    [(VECTOR, (A2C, PPO, SAC, TD3, DDPG, TQC, TRPO, CrossQ, ARS)), (spaces.Discrete(3), (DQN, QRDQN, MaskablePPO))],
)
@pytest.mark.filterwarnings("ignore")
def test_stock_members_and_their_statistics_need_no_flag(space, kinds):
    env = VecNormalize(make_vec_env(lambda: Noise(action_space=space, masked=not space.shape)))
    env.reset(), env.save("statistics.pkl")
    models = [kind("MlpPolicy", env, learning_rate=lambda left: left, device="cpu") for kind in kinds]
    models += [RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=dict(activation_fn=th.nn.ELU), device="cpu")]
    for i, model in enumerate(models):
        model.save(f"member_{i}")
    Ensemble.load("member_*.zip", ["statistics.pkl"] * len(models)).save("ensemble")
    obs, masks = observations(VECTOR, 4), None if space.shape else np.ones((4, 3))
    expected = [model.predict(env.normalize_obs(obs), deterministic=True)[0] for model in models]
    np.testing.assert_allclose(
        Ensemble.load("ensemble").consult(obs, action_masks=masks).member_actions, expected, atol=1e-5
    )


def test_a_name_of_240_characters():
    model = small(Noise()).learn(3)
    model.save(name := "x" * 240)
    model.save_replay_buffer(name)
    assert NeuroFlow.load(name).num_timesteps == 3


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_carries_a_checkpoint_and_stays_a_pipe():
    os.mkfifo("pipe")
    writer = threading.Thread(target=small(Noise()).learn(3).save, args=["pipe"], daemon=True)
    writer.start()
    assert NeuroFlow.load("pipe").num_timesteps == 3
    writer.join()
    assert Path("pipe").is_fifo() and os.listdir() == ["pipe"]
