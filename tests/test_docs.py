"""The docs' examples run, with their training cut short, and the reference is complete."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from stable_baselines3.common.callbacks import EvalCallback

from benchmarks import demo
from benchmarks.tasks import Errand
from sb3_neuroflow import MlpLiquidPolicy, NeuroFlow
from sb3_neuroflow.cli import main
from tests.helpers import ROOT, small

pytestmark = pytest.mark.filterwarnings("ignore")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLANT = ROOT / "docs" / "plant.md"


def blocks(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", page.read_text())


def run_python(page, monkeypatch):
    init, lengths = EvalCallback.__init__, []

    def briefly(learn, most):
        def shortened(self, steps, *args, **options):
            lengths.append(steps)
            return learn(self, min(steps, most), *args, **options)

        return shortened

    monkeypatch.setattr(NeuroFlow, "learn", briefly(NeuroFlow.learn, 1010))
    monkeypatch.setattr(NeuroFlow, "learn_offline", briefly(NeuroFlow.learn_offline, 400))
    monkeypatch.setattr(
        EvalCallback, "__init__", lambda *args, **options: init(*args, **options | dict(eval_freq=1000))
    )
    names = {}
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names)
    assert lengths or "rl_zoo3" in names


def run_shell(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line.replace("python train.py", "neuroflow train"))
        if program == "neuroflow":
            main(arguments + ["-n", "620"] * arguments[0].startswith("train"))
        else:
            subprocess.run([program, *arguments], check=True)


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python") and x != PLANT], ids=lambda page: page.name)
def test_python_examples(page, monkeypatch):
    run_python(page, monkeypatch)


@pytest.mark.parametrize("page", ["zoo.md", "ensembles.md", "export.md", "agents.md"])
def test_shell_examples(page, tmp_path):
    run_shell(ROOT / "docs" / page)
    assert any(tmp_path.rglob("*.zip"))


@pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")
def test_a_csv_file_becomes_compiled_c(tmp_path, monkeypatch):
    run_python(PLANT, monkeypatch)
    (tmp_path / "main.c").write_text(*blocks(PLANT, "c"))
    run_shell(PLANT)
    controller = NeuroFlow.load("tank.zip").controller()
    controller.act([55.2, 55], previous_action=[43])
    assert float(subprocess.check_output(["./tank"])) == pytest.approx(controller.act([55.2, 55])[0], abs=0.06)


def test_the_site_builds_with_no_broken_link(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path / "site"], cwd=ROOT, check=True)
    assert "Put logged episodes into the buffer" in (tmp_path / "site" / "api.html").read_text()


def test_the_demo(tmp_path, capsys):
    demo.main(1200, tmp_path)
    assert "Return over 50 episodes: -" in capsys.readouterr().out
    assert (tmp_path / "demo.png").is_file()


def test_every_parameter_and_logged_value_is_documented():
    page = (ROOT / "docs" / "parameters.md").read_text()
    internal = {
        "env",
        "unknown",
        "_init_setup_model",
        "observation_space",
        "action_space",
        "lr_schedule",
        "uses_masks",
        "has_cost",
        "hindsight",
    }
    names = {name for owner in (NeuroFlow, MlpLiquidPolicy) for name in inspect.signature(owner).parameters} - internal
    names |= small(Errand(), cost_limit=1).learn(30, log_interval=None).logger.name_to_value.keys()
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
