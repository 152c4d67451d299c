"""Whatever a user does to a model between steps takes effect, or is refused with the remedy."""

import copy
import gc
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from torch.nn.utils import prune

from sb3_neuroflow import Ensemble, MlpLiquidPolicy, NeuroFlow
from sb3_neuroflow.export import export_onnx
from tests.helpers import IMAGE, VECTOR, Noise, assert_same_parameters, observations, small, stir
from tests.test_spaces import Extractor

OBS = observations(VECTOR, 4)
WITH_EXTRACTOR = dict(features_extractor_class=Extractor, features_extractor_kwargs=dict(width=5))


def act(agent, obs=OBS):
    return agent.predict(obs, episode_start=True, deterministic=True)[0]


def go_on(model, steps=6):
    return model.learn(steps, reset_num_timesteps=False, log_interval=None)


def test_a_policy_that_was_sent_to_another_process_acts_and_trains_as_before():
    model, twin = (small(VecNormalize(make_vec_env(Noise))).learn(30) for _ in range(2))
    controller, before, address = model.controller(), act(model), model.actor.flat.data_ptr()
    elsewhere = make_vec_env(Noise, vec_env_cls=SubprocVecEnv)
    elsewhere.set_attr("opponent", model.policy)
    assert model.actor.flat.data_ptr() != address
    litter = [th.full((n,), th.nan) for n in range(1, 600)]  # takes over whatever memory was freed
    np.testing.assert_array_equal(act(model), before)
    np.testing.assert_array_equal(controller.act(OBS), twin.controller().act(OBS))
    np.testing.assert_array_equal(act(elsewhere.get_attr("opponent")[0]), before)
    assert_same_parameters(go_on(model), go_on(twin))
    elsewhere.close()
    assert all(x.isnan().all() for x in litter)  # and nothing wrote to it


def test_a_copy_in_shared_memory_does_not_disturb_the_originals_average():
    model, twin = (small(Noise()).learn(40) for _ in range(2))
    copied = ForkingPickler.loads(ForkingPickler.dumps(model.policy))
    go_on(model), act(copied)
    np.testing.assert_array_equal(act(model), act(go_on(twin)))


def set_data(actor, other):
    for ours, theirs in zip(actor.state_dict().values(), other.state_dict().values(), strict=True):
        ours.data.copy_(theirs)


def edit_state_dict(model, other):
    theirs = {f"actor.{name}": value for name, value in other.state_dict().items()}
    model.policy.load_state_dict(model.policy.state_dict() | theirs)


NEW_ACTOR = {
    "load_state_dict": lambda model, other: model.actor.load_state_dict(other.state_dict()),
    "assign": lambda model, other: model.actor.load_state_dict(other.state_dict(), assign=True),
    "through data": lambda model, other: set_data(model.actor, other),
    "in the policy's state dict": edit_state_dict,
    "another module": lambda model, other: setattr(model.policy, "actor", other),
}


@pytest.mark.parametrize("options", [{}, WITH_EXTRACTOR], ids=["plain", "extractor"])
@pytest.mark.parametrize("edit", NEW_ACTOR)
def test_new_actor_weights_are_used_at_once(edit, options):
    model, other = small(Noise(), policy_kwargs=options).learn(30), stir(small(Noise(), seed=1, policy_kwargs=options))
    other.policy.normalizer.load_state_dict(model.policy.normalizer.state_dict())
    controller, before, expected = model.controller(), act(model), act(other)
    NEW_ACTOR[edit](model, other.actor)
    model.save("model")
    for actions in (controller.act(OBS), act(model), act(Ensemble([model])), act(NeuroFlow.load("model"))):
        np.testing.assert_allclose(actions, expected, atol=1e-6)
    assert np.abs(before - expected).max() > 0.01
    weights = model.actor.flat.detach().clone()
    assert not th.equal(go_on(model).actor.flat, weights)


def test_one_edited_entry_or_a_pretrained_extractor_reaches_predict_ask_and_the_export():
    model = stir(small(Noise(), policy_kwargs=WITH_EXTRACTOR).learn(25))
    edits = [
        lambda: model.actor.flat.detach().numpy().__setitem__(-2, 1.0),
        lambda: model.actor.mask.__setitem__(slice(20), 0),
        lambda: model.actor.features_extractor.load_state_dict(Extractor(VECTOR, 5).state_dict()),
        lambda: setattr(model.actor, "features_extractor", Extractor(VECTOR, 5)),
        lambda: model.actor.features_extractor.register_forward_hook(lambda module, inputs, output: output * 2),
    ]
    for edit in edits:
        before = act(model)
        edit()
        asked = model.ask(OBS, np.zeros((4, 1)), episode_starts=np.ones(4)).actions()
        assert np.abs(asked - before).max() > 1e-3
        np.testing.assert_allclose(act(model), asked, atol=1e-5)
    model.actor.flat.data[-2] = -1
    export_onnx(model, "policy.onnx")
    state = np.zeros((4, sum(model.policy.acting_layout)), np.float32)
    exported = onnxruntime.InferenceSession("policy.onnx").run(["action"], dict(obs=OBS, state=state))[0]
    np.testing.assert_allclose(exported, act(model), atol=1e-5)
    assert np.abs(exported - asked).max() > 0.1


def test_what_changes_no_weight_leaves_the_average_alone():
    model = small(Noise(), learning_rate=0.02).learn(80)
    before, policy = act(model), model.policy
    assert (policy.averaged_actor.flat - model.actor.flat).abs().max() > 0.01
    for harmless in (
        lambda: policy.load_from_vector(policy.parameters_to_vector()),
        lambda: policy.load_state_dict(copy.deepcopy(policy.state_dict()), assign=True),
        lambda: model.actor.requires_grad_(False),
        policy.train,
        policy.share_memory,
    ):
        harmless()
        np.testing.assert_array_equal(act(model), before)
    np.testing.assert_array_equal(act(copy.deepcopy(model)), before)


def set_group(name, value):
    return lambda model: model.critic.optimizer.param_groups[0].__setitem__(name, value)


def set_attribute(name, value):
    return lambda model: setattr(model, name, value)


def load_other_moments(model):
    state = copy.deepcopy(model.actor.optimizer.state_dict())
    state["state"][0]["exp_avg"] *= -5
    model.actor.optimizer.load_state_dict(state)


def assign_halved(model):
    model.critic.load_state_dict(
        {name: x * 0.5 if name == "flat" else x for name, x in model.critic.state_dict().items()}, assign=True
    )


def negate_gradient(parameter):
    parameter.grad.neg_()


def shrink_weights(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.mul_(0.9)


CHANGES = {
    **{
        name: set_attribute(name, value)
        for name, value in dict(
            target_entropy=0.6,
            ent_coef=3.0,
            gamma=0.1,
            tau=0.9,
            learning_rate=0.01,
            lr_schedule=lambda _: 0.01,
            critic_learning_rate=0.01,
            max_grad_norm=1e-9,
            batch_size=8,
            sequence_length=3,
            n_steps=2,
            burn_in=2,
            prioritized_replay=True,
            burst_probability=0.9,
            seed=5,
            train_freq=(3, "step"),
            learning_starts=33,
        ).items()
    },
    "a starting temperature": set_attribute("ent_coef", "auto_9"),
    **{name: set_group(name, value) for name, value in dict(weight_decay=5, betas=(0.1, 0.5), eps=1.0, lr=0.0).items()},
    "a new optimiser": lambda model: setattr(
        model.actor, "optimizer", th.optim.Adam(model.actor.parameters(), lr=0.02)
    ),
    "a new optimiser for the temperature": lambda model: setattr(
        model, "ent_coef_optimizer", th.optim.Adam([model.policy.units.log_temperature], lr=0.1)
    ),
    "optimizer.load_state_dict": load_other_moments,
    "assign": assign_halved,
    "a frozen actor": lambda model: model.actor.requires_grad_(False),
    "a new policy": lambda model: setattr(model, "policy", small(Noise(), seed=1).policy),
    "another activation": lambda model: setattr(model.critic, "activation", th.nn.Tanh()),
    "other bounds": lambda model: setattr(model.policy.distribution, "log_std_bounds", (-9, -8)),
    "edited rewards": lambda model: model.replay_buffer.rewards.__iadd__(5),
    "assigned rewards": lambda model: setattr(model.replay_buffer, "rewards", model.replay_buffer.rewards * 9),
    "edited dones": lambda model: model.replay_buffer.dones.__setitem__(slice(None), 1),
    "edited timeouts": lambda model: model.replay_buffer.timeouts.fill(0),
}
ONLY_ON_TORCH = {
    "a gradient hook": lambda model: model.critic.flat.register_hook(th.neg),
    "a gradient hook, late": lambda model: model.critic.flat.register_post_accumulate_grad_hook(negate_gradient),
    "a hook on an optimiser's step": lambda model: model.actor.optimizer.register_step_post_hook(shrink_weights),
    "amsgrad, maximize": set_group("maximize", True),
    "the optimiser SGD": lambda model: setattr(
        model.critic, "optimizer", th.optim.SGD(model.critic.parameters(), lr=0.1)
    ),
}


def weights_after(change, **options):
    model = small(Noise(), **options).learn(30)
    change(model)
    return th.nn.utils.parameters_to_vector(go_on(model).policy.parameters()).detach()


@pytest.fixture(scope="module")
def unchanged():
    return weights_after(lambda model: None)


def assert_takes_effect(change, weights, unchanged):
    """Plain torch holds no addresses and no copies, so it shows what should happen."""
    assert (weights - unchanged).abs().max() > 2e-4
    th.testing.assert_close(weights, weights_after(change, compile=False), atol=5e-5, rtol=1e-3)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_some_training_takes_effect(name, unchanged):
    assert_takes_effect(CHANGES[name], weights_after(CHANGES[name]), unchanged)


@pytest.mark.parametrize("name", ONLY_ON_TORCH)
def test_a_change_that_the_tape_would_miss_takes_effect_on_torch(name, unchanged):
    with pytest.warns(UserWarning, match=name.removesuffix(", late")):
        weights = weights_after(ONLY_ON_TORCH[name])
    assert_takes_effect(ONLY_ON_TORCH[name], weights, unchanged)


def test_changes_from_a_callback_have_the_values_that_were_set():
    def meddle(locals_, globals_):
        model = locals_["self"]
        if model.num_timesteps == 31:
            model.target_entropy, model.ent_coef, model.buffer_size = -3, 0.25, 40
            model.critic.optimizer.param_groups[0]["lr"] = 0.0
            seen.append(model.critic.flat.detach().clone())
        return True

    seen = []
    model = small(Noise(), train_freq=4, policy_kwargs=dict(normalize_observations=False)).learn(60, meddle, None)
    logged = model.logger.name_to_value
    assert [logged[f"train/{name}"] for name in ("target_entropy", "critic_learning_rate")] == pytest.approx([-3, 0])
    assert model.policy.units.temperature == pytest.approx(0.25) and model.replay_buffer.size() == 40
    assert th.equal(model.critic.unpack(model.critic.flat)["dense1"], model.critic.unpack(seen[0])["dense1"])


def test_a_policy_of_another_size_can_replace_the_models_from_a_callback():
    def replace(locals_, globals_):
        if locals_["self"].num_timesteps == 25:
            locals_["self"].policy = small(Noise(), policy_kwargs=dict(actor_neurons=40, critic_neurons=10)).policy
        return True

    model = small(Noise()).learn(30, replace)
    assert model._n_updates == 10 and model.replay_buffer.states.shape == (30, 1, 16 + 4)
    assert model.replay_buffer.states[1].all()


def test_a_loaded_policy_can_replace_the_models():
    model, other = small(Noise()).learn(30), stir(small(Noise(), seed=1).learn(25))
    other.policy.save("policy.pth")
    model.policy = MlpLiquidPolicy.load("policy.pth", "cpu")
    np.testing.assert_array_equal(act(model), act(other))
    assert go_on(model).actor.optimizer.state[model.actor.flat]["step"] == 6


REFUSED = {
    "gamma must be": set_attribute("gamma", 2),
    "cannot be reached": set_attribute("target_entropy", 50),
    "cost_limit cannot change": set_attribute("cost_limit", 1),
    "elapsed_time cannot change": set_attribute("elapsed_time", 0),
    "policy_kwargs cannot change": lambda model: model.policy_kwargs.update(actor_neurons=40),
    "would need about": lambda model: vars(model).update(batch_size=1e6, burn_in=9999),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_setting_that_cannot_take_effect_is_refused_and_undone(message, unchanged):
    def change(model):
        REFUSED[message](model)
        with pytest.raises(ValueError, match=message):
            go_on(model)

    assert th.equal(weights_after(change), unchanged)


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        (lambda model: model.policy.double(), r"policy.float\(\)"),
        (lambda model: prune.l1_unstructured(model.critic, "flat", 0.5), "critic.mask"),
        (lambda model: model.actor.register_full_backward_hook(print), "register_hook"),
        (
            lambda model: setattr(model, "policy", small(Noise(cost=True), cost_limit=1).policy),
            "new model",
        ),
        (lambda model: setattr(model.actor, "optimizer", th.optim.Adam([th.nn.Parameter(th.ones(2))])), "a new one"),
        (lambda model: model.replay_buffer.next_observations.__setitem__(0, 1), "Edit observations"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(change, remedy):
    model = small(Noise()).learn(25)
    with pytest.raises(ValueError, match=remedy):
        change(model)
        go_on(model)


def rate_after(model, updates):
    model._n_updates = updates
    model.train(1)
    return [model.logger.name_to_value[f"train/{name}"] for name in ("learning_rate", "critic_learning_rate")]


def test_only_the_default_rate_falls_and_it_goes_on_falling_after_a_load():
    model = small(Noise()).learn(25)
    assert model.learning_rate == 2e-3
    assert rate_after(model, 30_000) == pytest.approx([1e-3] * 2)
    model.ent_coef_optimizer = th.optim.Adam([model.policy.units.log_temperature], lr=model.learning_rate)
    model.save("model")
    loaded = NeuroFlow.load("model", Noise()).learn(25)
    assert rate_after(loaded, 150_000) == pytest.approx([5e-4] * 2)
    assert rate_after(loaded, 10**8) == pytest.approx([2e-4] * 2)
    loaded.learning_rate *= 0.5
    assert rate_after(loaded, 30_000) == pytest.approx([1e-3] * 2)
    assert rate_after(small(Noise(), learning_rate=2e-3).learn(25), 30_000) == pytest.approx([2e-3] * 2)


def test_with_logs_the_default_rate_waits_for_live_steps():
    model = small(Noise())
    model.add_episodes(
        [dict(observations=np.zeros((4, 3)), actions=np.zeros((3, 1)), rewards=np.ones(3), terminations=[0] * 3)]
    )
    assert rate_after(model.learn_offline(1), 30_000) == pytest.approx([2e-3] * 2)
    model._live_steps = 30_000
    assert rate_after(model, 60_000) == pytest.approx([1e-3] * 2)


def test_the_default_rate_gives_way_to_one_that_is_set_by_hand():
    model = small(Noise()).learn(25)
    model.actor.optimizer.param_groups[0]["lr"] = 0.005
    assert rate_after(model, 30_000) == pytest.approx([0.005, 1e-3])


def test_a_rate_that_is_set_by_hand_against_a_schedule_is_refused():
    model = small(Noise(), learning_rate=lambda left: 1e-3 * left).learn(25)
    model.actor.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match=r"model\.learning_rate"):
        go_on(model)


@pytest.mark.parametrize("with_image", [False, True])
def test_dict_spaces_in_another_order_are_matched_by_key(with_image):
    members = [("b", VECTOR), ("a", spaces.Box(5, 9, (3,))), ("c", IMAGE if with_image else spaces.Discrete(3))]
    first, second = (small(Noise(spaces.Dict(pairs)), seed=ord(pairs[0][0])) for pairs in (members, members[::-1]))
    assert list(first.observation_space) != list(second.observation_space)
    obs, controller = observations(first.observation_space, 4), second.learn(23).controller()
    expected = act(stir(first.learn(23)), obs)
    np.testing.assert_allclose(
        Ensemble([first, second]).consult(obs).member_actions, [expected, act(second, obs)], atol=1e-5
    )
    first.save_replay_buffer("buffer")
    second.set_parameters(first.get_parameters())
    second.save("model")
    for actions in (controller.act(obs), act(second, obs), act(NeuroFlow.load("model"), obs)):
        np.testing.assert_allclose(actions, expected, atol=1e-6)
    assert go_on(second, 2)._n_updates == 5

    trained = []
    for space in (first.observation_space, second.observation_space):  # a buffer in our order, and one in the other
        model = small(Noise(space), seed=1, learning_starts=0)
        model.set_parameters(first.get_parameters())
        model.load_replay_buffer("buffer")
        model.train(2)
        trained.append(model.critic.flat)
    th.testing.assert_close(*trained)


@pytest.mark.parametrize(("space", "policy"), [(VECTOR, "MlpPolicy"), (IMAGE, "CnnPolicy")])
@pytest.mark.parametrize("acted", [VECTOR, spaces.MultiDiscrete([2, 3])])
def test_a_default_type_of_float64_changes_nothing(space, policy, acted):
    def train():
        small(Noise(space, acted), policy).learn(23).save("model")
        model = NeuroFlow.load("model")
        obs, actions = observations(space, 2), observations(acted, 2)
        assert model.predict(obs)[0].dtype == acted.dtype
        return model, model.ask(obs, actions).value()

    expected = train()
    th.set_default_dtype(th.float64)
    try:
        model, values = train()
        assert th.get_default_dtype() == th.float64
    finally:
        th.set_default_dtype(th.float32)
    th.testing.assert_close(model.policy.state_dict(), expected[0].policy.state_dict(), rtol=0, atol=0)
    np.testing.assert_allclose(values, expected[1], rtol=1e-4)


def test_a_dropped_model_frees_its_tapes_without_waiting_for_the_garbage_collector():
    def build_and_drop():
        model = NeuroFlow("MlpPolicy", Noise(), learning_starts=5, batch_size=2048, device="cpu").learn(6)
        return weakref.ref(next(iter(model._learner.engine._runners.values()))._engine._built[0])

    def bytes_in_tensors():
        """The process's size would not do, since it depends on what the allocator hands back."""
        storages = [x.untyped_storage() for x in gc.get_objects() if type(x) is th.Tensor]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    build_and_drop()  # an import on first use may keep its callers' frames
    gc.disable()
    try:
        before = bytes_in_tensors()
        tapes = [build_and_drop() for _ in range(3)]
        assert bytes_in_tensors() - before < 5e6  # one recording takes about 80 MB
        assert [tape() for tape in tapes] == [None] * 3
    finally:
        gc.enable()
