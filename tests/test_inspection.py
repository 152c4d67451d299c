import sys

import numpy as np
import pytest
from gymnasium import spaces

from benchmarks.tasks import Errand, Recall
from sb3_neuroflow import NeuroFlow, inspection
from sb3_neuroflow.cli import main
from sb3_neuroflow.inspection import pictures
from tests.helpers import IMAGE, Noise, small, stir


def test_influence_points_at_the_cue():
    model = NeuroFlow("MlpPolicy", Recall(delay=6, cue_step=3), seed=0, device="cpu", learning_starts=500).learn(2500)
    episodes = [inspection.episode(model, Recall(delay=6, cue_step=3), seed) for seed in range(8)]
    assert all(episode["reward"].sum() == 1 for episode in episodes)
    assert sum(episode["influence"].sel(step=9) for episode in episodes).idxmax("past_step") == 3
    assert episodes[0]["influence"].sel(step=4, past_step=5).isnull()


def test_activity_and_time_constants_are_the_networks_own():
    model = small(Noise())
    w = model.actor.unpack(model.actor.flat.data)
    w["command"][:, :5] = w["recurrent"][:, :5] = 0  # so the rate gate is its bias alone
    data = inspection.episode(model, Noise())
    np.testing.assert_allclose(
        data["activity"], model.ask(data["observation"].values, data["action"].values).command, atol=1e-5
    )
    assert data["time_constant"][3, -1].item() == pytest.approx(-1 / np.log(100 / 101), rel=1e-3)


def test_the_wiring_is_what_the_network_uses():
    model = stir(small(Noise(spaces.Discrete(2, start=5)), policy_kwargs=dict(net_arch=[4])))
    data, mask = inspection.wiring(model), model.actor.unpack(model.actor.mask)
    assert data["input"].values.tolist() == ["obs[0]=5", "obs[0]=6", "previous action[0]", "first step"]
    np.testing.assert_array_equal(data["command_to_command"].sel(gate="rate") != 0, mask["recurrent"][:, :5])
    biases = sum(block.numel() for name, block in mask.items() if "bias" in name or name == "onset")
    biases += mask["predictor"].numel() + mask["prediction"].numel()  # these take no part in acting
    assert inspection.weight_counts(model)["actor"][0] == biases + sum(np.count_nonzero(x) for x in data.values())


@pytest.mark.parametrize(
    ("make_env", "options"),
    [
        (Errand, dict(elapsed_time=-1, policy_kwargs=dict(cell="cfc"))),
        (lambda: Noise(IMAGE, length=1), dict(policy="CnnPolicy")),
        (lambda: Noise(spaces.Dict({"$x^$": spaces.Box(0, 1, (2,))}), spaces.MultiBinary(2)), {}),
    ],
)
def test_any_model_can_be_drawn(make_env, options, tmp_path):
    model = small(make_env(), **options)
    episode = inspection.episode(model, make_env())
    for figure in (pictures.wiring(inspection.wiring(model)), pictures.activity(episode), pictures.influence(episode)):
        figure.savefig("picture.png", dpi=30)
        assert (tmp_path / "picture.png").stat().st_size > 2000


def test_the_command(capsys, tmp_path, monkeypatch):
    small("Pendulum-v1").learn(30).save("model")
    main(["inspect", "model.zip", "--env", "PendulumNoVel-v1", "--steps", "20"])
    printed = " ".join(capsys.readouterr().out.split())
    assert all(text in printed for text in ("steps trained 30", "actor_neurons 12", "active of", "Box(-2.0, 2.0"))
    assert {path.stem for path in (tmp_path / "inspection").iterdir()} == {"wiring", "activity", "influence"}
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(SystemExit):
        main(["inspect", "model.zip", "--env", "Pendulum-v1"])
    assert "sb3_neuroflow[plots]" in capsys.readouterr().err
