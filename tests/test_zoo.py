"""The real zoo, driven as users drive it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import optuna
import pytest
import rl_zoo3
import yaml
from stable_baselines3.common.env_util import make_vec_env

from sb3_neuroflow import Ensemble, NeuroFlow, zoo
from sb3_neuroflow.cli import main
from sb3_neuroflow.evaluation import score
from sb3_neuroflow.zoo import search_space
from tests.helpers import ROOT, Noise, assert_same_parameters, small

pytestmark = pytest.mark.filterwarnings("ignore")  # the zoo's own
ENTRIES = yaml.safe_load(zoo.HYPERPARAMS.read_text())
TINY = """
default:
  policy: MlpLiquidPolicy
  n_timesteps: 6e1
  learning_rate: 3e-4
  critic_learning_rate: lin_1e-3
  learning_starts: 2e1
  batch_size: 32
  policy_kwargs: {actor_neurons: 12, critic_neurons: 12}
"""


def neuroflow(command):
    main(command.split())


def train(env, more="", config=TINY, algo="neuroflow"):
    Path("config.yml").write_text(config)
    neuroflow(
        f"train --algo {algo} --env {env} --seed 1 --device cpu" + " -conf config.yml" * bool(config) + f" {more}"
    )


def test_train_resume_enjoy_record_and_plot(tmp_path):
    env, run = "CartPoleNoVel-v1", Path("logs/neuroflow/CartPoleNoVel-v1_1")
    config = TINY + "  normalize: true\n  n_envs: 2\n"
    train(env, "-n 300 -P --vec-env subproc --save-replay-buffer --eval-freq 100 --save-freq 200 -tb board", config)
    assert {"best_model.zip", "rl_model_200_steps.zip", "replay_buffer.pkl"} <= {path.name for path in run.iterdir()}
    train(env, f"-i {run}/{env}.zip", config)
    resumed = NeuroFlow.load(f"logs/neuroflow/{env}_2/{env}.zip")
    assert (resumed._n_updates, resumed.lr_schedule(1)) == (280 + 60, 3e-4)
    neuroflow(f"enjoy --algo neuroflow --env {env} -f logs --no-render -n 501 --reward-log enjoyed")
    assert len((tmp_path / "enjoyed/0.monitor.csv").read_text().splitlines()) > 2
    neuroflow(f"record_video --algo neuroflow --env {env} -f logs -n 5 -o videos --no-render")
    assert any((tmp_path / "videos").glob("*.mp4"))
    neuroflow(f"plot_train -a neuroflow -e {env} -f logs -w 2")
    neuroflow(f"all_plots -a neuroflow -e {env} -f logs --no-display -o gathered")
    assert (tmp_path / "gathered.pkl").is_file()


def test_two_processes_share_one_study_through_train_py():
    Path("config.yml").write_text(TINY)
    arguments = (
        "--algo neuroflow --env Pendulum-v1 -conf config.yml -optimize --n-trials 2 --no-optim-plots --eval-episodes 1"
    )
    command = [sys.executable, ROOT / "train.py", *arguments.split(), "--storage=study.log", "--study-name=shared"]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    trials = optuna.load_study(study_name="shared", storage=storage).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 4
    train("Pendulum-v1", "--storage study.log --study-name shared --trial-id 1 -f best")
    model = NeuroFlow.load("best/neuroflow/Pendulum-v1_1/Pendulum-v1.zip")
    assert model.policy_kwargs == search_space.convert_params(trials[1].params)["policy_kwargs"]


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_entry_builds_and_takes_a_few_steps(entry):
    for env in {"default": ["FrozenLake-v1", "Reacher-v5"], "atari": ["PongNoFrameskip-v4"]}.get(entry, [entry]):
        train(env, "-n 12 --eval-freq -1 -params learning_starts:4 train_freq:1 gradient_steps:1", config="")
        assert NeuroFlow.load(f"logs/neuroflow/{env}_1/{env}.zip")._n_updates > 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("# nothing yet", "needs an env id"),
        ("default:", "needs an env id"),
        (TINY.replace("MlpLiquidPolicy", ""), "lacks policy"),
    ],
)
def test_an_unfinished_file_is_explained(config, message, capsys):
    with pytest.raises((ValueError, SystemExit)) as raised:
        train("CartPole-v1", config=config)
    assert message in str(raised.value) + capsys.readouterr().err


def test_an_entry_from_sac_yml_works_unchanged():
    entry = yaml.safe_load((Path(rl_zoo3.__file__).parent / "hyperparams/sac.yml").read_text())["BipedalWalker-v3"]
    train("Pendulum-v1", "-n 64 -params learning_starts:8 gradient_steps:2", yaml.dump({"Pendulum-v1": entry}))
    model = NeuroFlow.load("logs/neuroflow/Pendulum-v1_1/Pendulum-v1.zip")
    assert model._n_updates == 2 and model.use_sde


def test_masks_costs_time_and_priorities_through_the_zoo(capsys):
    config = TINY + "  cost_limit: 1\n  elapsed_time: -1\n  prioritized_replay: true\n  priority_exponent: lin_0.7\n"
    package = "--gym-packages benchmarks.tasks"  # its env raises an error on an illegal action
    train("Errand-v0", f"{package} --eval-freq 30 --save-replay-buffer", config)
    train("Errand-v0", f"{package} -i logs/neuroflow/Errand-v0_1/Errand-v0.zip", config)
    train("Errand-v0", f"{package} -optimize --n-trials 1 --no-optim-plots -f tuning", config)
    assert "Sampled hyperparams" not in capsys.readouterr().out  # which the zoo prints for a failed trial
    neuroflow(f"enjoy --algo neuroflow --env Errand-v0 -f logs --no-render -n 100 {package}")
    assert rl_zoo3.ALGOS["neuroflow"] is NeuroFlow
    neuroflow(f"evaluate logs/neuroflow --env Errand-v0 {package} --json scores.json")
    assert [row["mean_cost"] >= 0 for row in json.loads(Path("scores.json").read_text())["results"]] == [True] * 3


def test_evaluate_rebuilds_wrappers_and_statistics_for_any_algorithm(capsys):
    wrapped = "  normalize: true\n  env_wrapper: {gymnasium.wrappers.TimeLimit: {max_episode_steps: 11}}\n"
    train("PendulumNoVel-v1", config=TINY + wrapped)
    train(
        "PendulumNoVel-v1",
        "-n 8",
        "default:\n  policy: MlpLstmPolicy\n  n_timesteps: 8\n  n_steps: 8\n" + wrapped,
        "ppo_lstm",
    )
    runs = "logs/neuroflow/PendulumNoVel-v1_1 logs/ppo_lstm/PendulumNoVel-v1_1"
    neuroflow(f"evaluate {runs} --env PendulumNoVel-v1 -n 23 --seed 5 --json out/scores.json --plot out/scores.png")
    rows = json.loads(Path("out/scores.json").read_text())["results"]
    assert [row["mean_length"] for row in rows] == [11] * 3 and Path("out/scores.png").is_file()
    assert f"{rows[2]['mean_return']:.2f}" in capsys.readouterr().out.splitlines()[-1]
    assert rows[0]["ci95"] == pytest.approx(2.0739 * np.std(rows[0]["returns"], ddof=1) / 23**0.5, rel=1e-4)
    ensemble = Ensemble.load(runs.split())
    assert ensemble.members[1].wrapper.obs_rms.count > 1
    one_by_one = score(ensemble, make_vec_env("PendulumNoVel-v1", env_kwargs=dict(max_episode_steps=11)), 23, seed=5)
    np.testing.assert_allclose(rows[2]["returns"], one_by_one.returns, rtol=1e-4)
    neuroflow(f"evaluate {runs.split()[0]}/PendulumNoVel-v1.zip --env PendulumNoVel-v1 -n 1")
    assert len(capsys.readouterr().out.splitlines()) == 2
    for arguments, message in [
        ("--env Pendulum-v11", "Did you mean Pendulum-v1"),
        ("--env CartPole-v1", "spaces do not match"),
    ]:
        with pytest.raises(SystemExit):
            neuroflow(f"evaluate {runs} {arguments}")
        assert message in capsys.readouterr().err


def test_importing_the_package_imports_neither_the_zoo_nor_numba():
    code = "import sys, sb3_neuroflow.zoo; from sb3_neuroflow import *\n"
    code += "assert not {'rl_zoo3', 'numba'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


FAILS_ONCE = """
import os, sys
if sys.argv[sys.argv.index("--seed") + 1] == "1" and os.path.exists("broken"):
    os.abort()
"""


@pytest.fixture
def ray_on_loopback(tmp_path, monkeypatch):
    """Left alone, Ray listens on the machine's public address and asks cloud metadata servers where it is."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    import ray

    yield ray
    ray.shutdown()


def test_train_ensemble_survives_a_crash_resumes_and_matches_ray(ray_on_loopback, capsys, monkeypatch):
    Path("config.yml").write_text(TINY)
    Path("fails_once.py").write_text(FAILS_ONCE)
    Path("broken").touch()
    command = "train-ensemble --env CartPole-v1 --members 2 -j 2 -conf config.yml --device cpu"
    with pytest.raises(SystemExit):
        neuroflow(f"{command} -o local --gym-packages fails_once")
    assert "seeds [1] failed" in capsys.readouterr().err
    written = os.stat("local/seed_0/CartPole-v1.zip").st_mtime_ns
    Path("broken").unlink()
    neuroflow(f"{command} -o local --gym-packages fails_once")
    assert os.stat("local/seed_0/CartPole-v1.zip").st_mtime_ns == written
    assert len(Ensemble.load("local")) == 2
    with pytest.raises(SystemExit):
        neuroflow(f"{command} -o local -n 99")
    assert "other settings" in capsys.readouterr().err

    cluster = ray_on_loopback.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    assert cluster.address_info["address"].startswith("127.0.0.1:")
    wait, in_flight = ray_on_loopback.wait, []

    def watching(tasks):
        time.sleep(1)
        in_flight.append((len(tasks), ray_on_loopback.available_resources().get("CPU", 0)))
        return wait(tasks)

    monkeypatch.setattr(ray_on_loopback, "wait", watching)
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    neuroflow(f"{command.replace('-j 2', '')} -o cluster --ray {cluster.address_info['address']}")
    assert in_flight[0] == (2, 0)  # sized by the cluster, and each takes one of its CPUs
    for seed in range(2):
        assert_same_parameters(
            *(NeuroFlow.load(f"{folder}/seed_{seed}/CartPole-v1") for folder in ("local", "cluster"))
        )


def test_a_trial_over_its_cost_limit_never_beats_one_within_it():
    zoo.register()

    def value(limit):
        """Each episode costs 7."""
        trial, env = optuna.create_study(direction="maximize").ask(), make_vec_env(lambda: Noise(cost=True))
        callback = rl_zoo3.exp_manager.TrialEvalCallback(env, trial, eval_freq=5)
        small(Noise(cost=True), cost_limit=limit).learn(6, callback)
        assert trial.study.trials[0].intermediate_values == {1: callback.last_mean_reward}
        return callback.last_mean_reward

    assert value(1) < value(6) < -1e9 < value(7)
