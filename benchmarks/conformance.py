"""Run Stable-Baselines3's own tests with NeuroFlow in place of SAC and DQN.

The tests are downloaded for the installed version. This module is also the pytest plugin that makes the swap.
"""

import fnmatch
import inspect
import os
import re
import subprocess
import sys
import tarfile
from collections import Counter

import pytest
import stable_baselines3

from benchmarks.runs import MODELS, RESULTS
from sb3_neuroflow import NeuroFlow

REFUSED, INTERNALS, SPACE = "a refused feature", "SAC's or DQN's internals", "a space that we accept and they refuse"
# Test id, with round brackets for square ones -> (kind, detail). A listed test must fail, and any other must pass.
EXPECTED_FAILURES = {
    "test_her.py::test_performance_her(*": (REFUSED, "epsilon-greedy exploration"),
    "test_her.py::test_save_load_replay_buffer(True-*": (INTERNALS, "expects a warning that an episode was cut short"),
    "test_save_load.py::test_warn_buffer(True-*": (REFUSED, "optimize_memory_usage"),
    "test_n_step_replay.py::test_n_steps_*": (REFUSED, "stock buffer classes"),
    "test_n_step_replay.py::test_run(*": (INTERNALS, "expects an NStepReplayBuffer"),
    "test_cnn.py::test_features_extractor_target_net(*": (INTERNALS, "reads the target's own extractor, or q_net"),
    "test_gae.py::test_infinite_horizon(*-SAC)": (INTERNALS, "calls the actor and critic without a state"),
    "test_run.py::test_warn_dqn_multi_env": (INTERNALS, "DQN's warning about its target interval"),
    "test_save_load.py::test_save_load_pytorch_var": (INTERNALS, "reads log_ent_coef"),
    "test_save_load.py::test_save_load_policy(*-SAC)": (INTERNALS, "uses the actor as a policy"),
    "test_save_load.py::test_save_load_q_net(*": (INTERNALS, "reads q_net"),
    "test_save_load.py::test_save_load_no_target_params": (INTERNALS, "loads DQN's pre-2.4 optimiser"),
    "test_train_eval_mode.py::test_*_batch_norm": (INTERNALS, "reads q_net, or the target's own extractor"),
    "test_train_eval_mode.py::test_offpolicy_collect_rollout_batch_norm(*": (INTERNALS, "the same"),
    "test_train_eval_mode.py::test_predict_with_dropout_batch_norm(Pendulum-v1-SAC)": (INTERNALS, "the same"),
    "test_train_eval_mode.py::test_predict_with_dropout_batch_norm(CartPole-v1-DQN)": (INTERNALS, "the same"),
    "test_spaces.py::test_action_spaces(Pendulum-v1-DQN)": (SPACE, "Box"),
    "test_spaces.py::test_action_spaces(env2-DQN)": (SPACE, "a multi-dimensional Box"),
    "test_spaces.py::test_action_spaces(CartPole-v1-SAC)": (SPACE, "Discrete"),
}


class _SmallNeuroFlow(NeuroFlow):
    def __init__(self, *args, **kwargs):
        defaults = dict(batch_size=64, sequence_length=4, learning_starts=100)
        super().__init__(*args, **defaults | kwargs)

    def learn(self, *args, **kwargs):
        return super().learn(*args, **dict(tb_log_name=type(self).__name__) | kwargs)


_SmallNeuroFlow.__init__.__signature__ = inspect.signature(NeuroFlow.__init__)


class SAC(_SmallNeuroFlow):
    """The tests choose an env by class, so there must be two."""


class DQN(_SmallNeuroFlow):
    pass


def pytest_configure(config):
    stable_baselines3.SAC, stable_baselines3.DQN = SAC, DQN


def _reason(test_id):
    matches = (
        reason
        for pattern, reason in EXPECTED_FAILURES.items()
        if fnmatch.fnmatch(test_id.replace("[", "(").replace("]", ")"), pattern)
    )
    return next(matches, None)


def pytest_collection_modifyitems(items):
    def concerns_us(item):
        parameters = getattr(item, "callspec", None) and item.callspec.params
        classes = [
            value for value in (parameters or {}).values() if isinstance(value, type) and hasattr(value, "learn")
        ]
        return (
            any(c in (SAC, DQN) for c in classes)
            if classes
            else re.search(r"\b(SAC|DQN)\b", inspect.getsource(item.function))
        )

    items[:] = filter(concerns_us, items)
    for item in items:
        if reason := _reason(item.nodeid.removeprefix("tests/")):
            item.add_marker(pytest.mark.xfail(reason=": ".join(reason), strict=True))


def pytest_terminal_summary(terminalreporter):
    rows = [
        (report.nodeid.removeprefix("tests/"), getattr(report, "wasxfail", outcome))
        for outcome in ("passed", "xfailed", "failed", "error", "skipped")
        for report in terminalreporter.stats.get(outcome, [])
    ]
    (RESULTS / "conformance.tsv").write_text("".join(f"{name}\t{outcome}\n" for name, outcome in sorted(rows)))
    for outcome, count in Counter(outcome.split(":")[0] for _, outcome in rows).most_common():
        terminalreporter.write_line(f"{count:4} {outcome}")


def main():
    version = stable_baselines3.__version__
    folder = MODELS / f"stable_baselines3-{version}"
    if not folder.is_dir():
        download = f"download --no-deps --no-binary stable-baselines3 stable-baselines3=={version}".split()
        subprocess.run([sys.executable, "-m", "pip", *download, "-d", MODELS], check=True)
        with tarfile.open(f"{folder}.tar.gz") as archive:
            archive.extractall(MODELS, [member for member in archive if "/tests/" in member.name], filter="data")
    (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = ignore\n")
    RESULTS.mkdir(exist_ok=True)
    variables = dict(PYTHONPATH=str(MODELS.parent), OMP_NUM_THREADS="1", SDL_VIDEODRIVER="dummy")
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.conformance", "-q", *sys.argv[1:]]
    sys.exit(subprocess.run(command, cwd=folder, env=os.environ | variables, check=False).returncode)


if __name__ == "__main__":
    main()
