import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

USE = """
import sb3_neuroflow
from sb3_neuroflow.cli import main

assert "installed" in sb3_neuroflow.__file__
main("train --algo neuroflow --env Pendulum-v1 -n 624".split())
model = sb3_neuroflow.NeuroFlow.load("logs/neuroflow/Pendulum-v1_1/Pendulum-v1")
main("evaluate logs/neuroflow/Pendulum-v1_1 logs/neuroflow/Pendulum-v1_1 --env Pendulum-v1 -n 1".split())
with open("log.csv", "w") as file:
    print("x;u", *(f"{i},5;{i % 2}" for i in range(30)), sep="\\n", file=file)
main("train-offline log.csv --observations x --actions u --reward x --choices 2 -n 2".split())
main("export offline.zip -o policy.c".split())
print(model._n_updates, model.predict([1.0, 0.0, 0.0])[0].shape)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_saves_loads_and_predicts_outside_the_checkout(source, tmp_path):
    def run(*command, **options):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    pip = sys.executable, "-m", "pip", "-q"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", ROOT)
        target = next(tmp_path.glob("*.whl"))
    elif (ROOT / ".git").exists() and shutil.which("git"):
        target = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", "installed", target)
    assert (tmp_path / "installed" / "bin" / "neuroflow").is_file()
    variables = {"PYTHONPATH": str(tmp_path / "installed"), "NUMBA_DISABLE_JIT": str(int(source == "git"))}
    output = run(sys.executable, "-c", USE, env=os.environ | variables)  # compiling the kernels once is enough
    assert output.splitlines()[-1] == "24 (1,)" and "\nensemble " in output
    assert "int policy_step(" in (tmp_path / "policy.h").read_text()
