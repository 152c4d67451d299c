import gc
import os
import shutil

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

gc.set_threshold(50_000)  # by default, a tenth of the tests' time goes into scanning the modules that they import
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    # Child processes must find benchmarks.tasks too.
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)


@pytest.fixture
def package(tmp_path, request):
    """A copy of the package that a test may alter."""
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(request.config.rootpath / "sb3_neuroflow", tmp_path / "sb3_neuroflow", ignore=ignore)
