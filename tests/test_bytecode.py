"""Files that hold code, after Python has been upgraded."""

import io
import pickle
import sys

import cloudpickle
import numpy as np
import pytest
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.storage.bytecode import Unpickler
from tests.formats.functions import INTRICATE, SIMPLE
from tests.helpers import ROOT, Noise

FORMATS, SHARES = ROOT / "tests" / "formats", np.linspace(0, 1, 41).tolist()
REFUSED = "another version of Python.*define that class.*custom_objects"


def saved_by(version, name):
    return Unpickler(io.BytesIO(pickle.loads((FORMATS / f"functions_{version}.pkl").read_bytes())[name])).load()


@pytest.mark.parametrize("name", SIMPLE)
def test_a_simple_function_from_the_first_releases_python_gives_the_same_values(name):
    assert list(map(saved_by("3.11", name), SHARES)) == list(map(SIMPLE[name], SHARES))


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.15"])
@pytest.mark.parametrize("name", SIMPLE | INTRICATE)
def test_any_other_is_right_or_names_the_remedy(version, name):
    try:
        values = list(map(saved_by(version, name), SHARES))
    except ValueError as error:
        assert "custom_objects" in str(error)
    else:
        assert values == list(map((SIMPLE | INTRICATE)[name], SHARES))


def test_this_pythons_own_code_runs_however_intricate():
    function = INTRICATE["a generator"]
    assert Unpickler(io.BytesIO(cloudpickle.dumps(function))).load()(0.5) == 1.75


class Doubling(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, space.shape[0])

    def forward(self, observations):
        return 2 * observations


def test_an_old_checkpoint_takes_its_class_from_the_running_script(monkeypatch):
    """Version 0.1.0 wrote it on Python 3.11, from a script with ``Doubling`` and a lambda for the activation."""
    with pytest.raises(ValueError, match=f"Doubling.__init__.*{REFUSED}"):
        NeuroFlow.load(FORMATS / "1_with_code", trusted=True)
    monkeypatch.setattr(sys.modules["__main__"], "Doubling", Doubling, raising=False)
    monkeypatch.setattr(Doubling, "__module__", "__main__")
    model = NeuroFlow.load(FORMATS / "1_with_code", Noise(), trusted=True)
    assert model.actor.activation.negative_slope == 0.2
    assert model.predict([1, 0, 0], deterministic=True)[0] == pytest.approx(-0.00021275, abs=1e-6)
    model.learn(25).save("again")
    assert NeuroFlow.load("again").actor.activation.negative_slope == 0.2
