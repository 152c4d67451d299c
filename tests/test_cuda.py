import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from benchmarks.tasks import Errand, Recall
from sb3_neuroflow import Ensemble, NeuroFlow
from sb3_neuroflow.evaluation import evaluate_policy
from tests.helpers import IMAGE, LOPSIDED, VECTOR, Noise, observations, small, stir

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")


class Cheap(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layer = th.nn.Linear(space.shape[0], 8)

    def forward(self, observations):
        return self.layer(observations)


@pytest.mark.parametrize(
    ("make_env", "options"),
    [
        (lambda: Noise(action_space=LOPSIDED), dict(burn_in=2, n_steps=3)),
        (lambda: Noise(spaces.Discrete(4), spaces.MultiDiscrete([2, 3])), dict(policy_kwargs=dict(cell="cfc"))),
        (Errand, dict(cost_limit=1, elapsed_time=-1, prioritized_replay=True)),
    ],
)
def test_updates_agree_with_the_cpu(make_env, options):
    cpu, gpu = (small(make_env(), device=device, learning_rate=1e-4, **options).learn(26) for device in ("cpu", "cuda"))
    assert gpu.actor.flat.is_cuda
    th.testing.assert_close(gpu.policy.state_dict(), cpu.policy.state_dict(), check_device=False, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize(("space", "policy"), [(VECTOR, "MlpPolicy"), (IMAGE, "CnnPolicy")])
def test_models_and_ensembles_move_between_devices(space, policy):
    model, obs = stir(small(Noise(space), policy, device="cuda").learn(25)), observations(space, 4)
    model.save("model")
    model.save_replay_buffer("buffer")
    expected = model.predict(obs, deterministic=True)[0]
    for device in ("cpu", "cuda"):
        loaded = NeuroFlow.load("model", Noise(space), device=device)
        loaded.load_replay_buffer("buffer")
        for agent in (loaded, Ensemble([model, loaded]).to(device)):
            np.testing.assert_allclose(agent.predict(obs, deterministic=True)[0], expected, atol=1e-2)
        np.testing.assert_allclose(loaded.controller(track_values=True).ask(obs).actions(), expected, atol=1e-2)
        assert loaded.learn(3)._n_updates == 8


@pytest.mark.parametrize(
    ("space", "policy", "extractor", "device"),
    [(VECTOR, "MlpPolicy", None, "cpu"), (VECTOR, "MlpPolicy", Cheap, "cpu"), (IMAGE, "CnnPolicy", None, "cuda")],
)
def test_auto_takes_the_gpu_only_for_a_costly_feature_extractor(space, policy, extractor, device):
    options = dict(policy_kwargs=dict(features_extractor_class=extractor), compile=True)
    model = small(Noise(space), policy, device="auto", **options).learn(25)
    model.save("model")
    loaded = NeuroFlow.load("model", Noise(space)).learn(25)
    assert {model.device.type, loaded.device.type, loaded.policy.extractor_device.type} == {device}
    assert loaded.actor.flat.is_cpu


@pytest.mark.parametrize("shared", [True, False])
def test_updates_with_the_extractor_alone_on_the_gpu_agree_with_the_cpu(shared):
    space = spaces.Dict(picture=IMAGE, readings=VECTOR, secret=VECTOR)
    options = dict(critic_only=["secret"], max_grad_norm=0.01, learning_rate=1e-4)
    with th.backends.cudnn.flags(enabled=True, allow_tf32=False):
        cpu, split = (
            small(Noise(space), device=x, policy_kwargs=dict(share_features_extractor=shared), **options).learn(26)
            for x in ("cpu", "auto")
        )
    assert split.policy.extractor_device.type == "cuda"
    ours, theirs = split.policy.parameters_to_vector(), cpu.policy.parameters_to_vector()
    start = small(Noise(space), policy_kwargs=dict(share_features_extractor=shared), **options).policy
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs - start.parameters_to_vector())


def test_an_ensembles_state_survives_a_move():
    ensemble, obs = Ensemble([stir(small(Noise(), seed=seed), seed) for seed in range(3)]), observations(VECTOR, 2)
    state = ensemble.consult(obs).state
    expected = ensemble.consult(obs, state).action
    np.testing.assert_allclose(ensemble.to("cuda").consult(obs, state).action, expected, atol=1e-4)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_recall_from_images_is_learned(device):
    env = Recall(delay=2, form="image")
    model = NeuroFlow("CnnPolicy", env, seed=0, device=device, learning_starts=300, sequence_length=4).learn(1300)
    assert evaluate_policy(model, env, 30, warn=False)[0] == 1
