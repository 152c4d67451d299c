"""The docs' examples run, with their training cut short, and the reference is complete."""

import inspect
import re
import shlex

import pytest
from stable_baselines3.common.callbacks import EvalCallback

from benchmarks import demo
from benchmarks.tasks import Errand
from sb3_neuroflow import MlpLiquidPolicy, NeuroFlow
from sb3_neuroflow.cli import main
from tests.helpers import ROOT, small

pytestmark = pytest.mark.filterwarnings("ignore")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", page.read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, monkeypatch):
    learn, init, lengths = NeuroFlow.learn, EvalCallback.__init__, []

    def briefly(self, steps, *args, **options):
        lengths.append(steps)
        return learn(self, min(steps, 1010), *args, **options)

    monkeypatch.setattr(NeuroFlow, "learn", briefly)
    monkeypatch.setattr(
        EvalCallback, "__init__", lambda *args, **options: init(*args, **options | dict(eval_freq=1000))
    )
    names = {}
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names)
    assert lengths or "rl_zoo3" in names


@pytest.mark.parametrize("page", ["zoo.md", "ensembles.md", "export.md"])
def test_shell_examples(page, tmp_path):
    for line in "".join(blocks(ROOT / "docs" / page, "sh")).splitlines():
        arguments = shlex.split(line.replace("python train.py", "neuroflow train"))[1:]
        main(arguments + ["-n", "620"] * arguments[0].startswith("train"))
    assert any(tmp_path.rglob("*.zip"))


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
    }
    names = {name for owner in (NeuroFlow, MlpLiquidPolicy) for name in inspect.signature(owner).parameters} - internal
    names |= small(Errand(), cost_limit=1).learn(30, log_interval=None).logger.name_to_value.keys()
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
