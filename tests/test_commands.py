"""The command line's errors, and the set-up script."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.cli import main
from tests.helpers import ROOT, Noise, small

TRAIN, ON_LOG = "train --algo neuroflow -n 1 --env", "train-offline log.csv --observations x --actions u --reward x"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{TRAIN} Pendulm-v1", "you maybe meant Pendulum-v1"),
        (f"{TRAIN} Pendulum-v1 -f model.zip/logs", "model.zip"),
        (f"{TRAIN} Pendulum-v1 -i absent.zip", "valid path"),
        (f"{TRAIN} Pendulum-v1 -params gamma:7", "gamma must be a number"),
        (f"{TRAIN} Pendulum-v1 --env-kwargs gravity:7", "gravity"),
        (f"{TRAIN} MiniGrid-Empty-5x5-v0", "FlatObsWrapper"),
        ("enjoy --algo neuroflow --env Pendulum-v1 -f absent", "absent"),
        ("plot_train -a neuroflow -e Pendulum-v1 -f absent", "absent"),
        ("evaluate absent --env Pendulum-v1", "absent"),
        ("evaluate model.zip --env Pendulum-v1 --seed -1", "at least 0"),
        ("evaluate model.zip --env Pendulum-v1 --json .", "it is a folder"),
        ("evaluate model.zip --env Pendulum-v1 --env-kwargs g:ten", "NAME:VALUE"),
        ("inspect model.zip --env Pendulum-v1 -o model.zip", "model.zip"),
        ("export model.zip -o model.zip/policy.onnx", "model.zip"),
        (f"{ON_LOG} --low 0 --high 1", "In row 3, the action [2.0] is outside"),
        (ON_LOG, "either --low and --high, or --choices"),
    ],
)
def test_a_mistake_ends_in_one_line_that_names_it(command, cause, capsys):
    small("Pendulum-v1").save("model")
    Path("log.csv").write_text("x,u\n1,1\n2,2\n3,1\n")
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    last = capsys.readouterr().err.splitlines()[-1]
    assert stop.value.code and cause in last and last.startswith("neuroflow ")


def test_the_traceback_can_be_had():
    with pytest.raises(ValueError, match="not found in gym registry"):
        main(f"{TRAIN} Pendulm-v1 --traceback".split())


@pytest.mark.parametrize(
    "env", ["Blackjack-v1", "MiniGrid-Empty-5x5-v0 -params env_wrapper:'minigrid.wrappers.FlatObsWrapper'"]
)
def test_the_default_entry_trains(env):
    main(f"{TRAIN} {env} -n 30 --eval-freq 30 --eval-episodes 1".split())
    assert NeuroFlow.load(next(Path("logs").rglob("*-v?.zip"))).num_timesteps == 30


def test_env_kwargs_reach_the_env():
    small("Pendulum-v1").save("model")
    returns = []
    for gravity in (10, 1, 10):
        main(f"evaluate model.zip --env Pendulum-v1 -n 1 --json scores.json --env-kwargs g:{gravity}".split())
        returns.append(json.loads(Path("scores.json").read_text())["results"][0]["mean_return"])
    assert returns[0] == returns[2] != returns[1]


def test_a_call_for_recurrent_ppo_gets_one_error_that_lists_everything():
    with pytest.raises(
        ValueError, match=r"Drop n_epochs, clip_range, policy_kwargs..lstm_hidden_size.., n_steps.*'MlpPolicy'"
    ):
        NeuroFlow(
            "MlpLstmPolicy", Noise(), n_steps=32, n_epochs=4, clip_range=0.2, policy_kwargs=dict(lstm_hidden_size=8)
        )
    with pytest.raises(ValueError, match="not of a rollout"):
        NeuroFlow("MlpPolicy", Noise(), n_steps=1024)
    assert small(Noise(), policy_kwargs=dict(use_sde=False)).learn(21)._n_updates == 1


def test_a_checkpoint_that_cannot_replace_the_old_one_is_kept(monkeypatch):
    def refuse(self, target):
        raise PermissionError(13, "Access is denied")

    small(Noise()).save("model")
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(PermissionError, match="is kept as") as error:
        small(Noise(), gamma=0.5).save("model")
    (kept,) = Path().glob(".*.partial")
    assert kept.name in str(error.value) and (NeuroFlow.load(kept).gamma, NeuroFlow.load("model").gamma) == (0.5, 0.99)


# Stands in for a Python: it makes a venv of itself, has no torch, and does nothing else.
FAKE_PYTHON = """#!/bin/sh
case "$1 $2 $3" in
  "-c "*) echo {version} ;;
  "-m venv --clear") rm -rf .venv && mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
  "-m pip show") exit 1 ;;
esac
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the advice is for Linux")
def test_run_rebuilds_for_another_python_and_says_how_to_get_the_cpu_build():
    for name in ("run", "constraints.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, name)
    outputs = []
    for version in (14, 14, 15):
        python = Path(f"python{version}").absolute()
        python.write_text(FAKE_PYTHON.format(version=version))
        python.chmod(0o755)
        outputs.append(subprocess.check_output(["./run", "demo"], env=os.environ | dict(PYTHON=str(python)), text=True))
        assert Path(".venv/bin/python").read_text() == python.read_text()
    assert ["whl/cpu" in output for output in outputs] == [True, False, True]
