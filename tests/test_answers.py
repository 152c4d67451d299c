import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from tests.helpers import IMAGE, LOPSIDED, VECTOR, Noise, at, observations, small, stir


def trajectory(model, steps=6):
    return observations(model.observation_space, steps), observations(model.action_space, steps)


@pytest.mark.parametrize("observed", [VECTOR, spaces.Dict(a=IMAGE, b=spaces.Discrete(3))])
@pytest.mark.parametrize("acted", [LOPSIDED, spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])])
def test_a_trajectory_and_a_controller_give_the_same_answers(observed, acted):
    model = stir(small(Noise(observed, acted)).learn(23))
    obs, actions = observations(observed, 6), observations(acted, 6)
    whole, controller = model.ask(obs, actions, episode_starts=np.arange(6) == 4), model.controller(track_values=True)
    for t in range(6):
        controller.reset(t == 4)
        for _ in range(2):  # asking moves nothing
            now = controller.ask(at(obs, t), previous_action=actions[t - 1] if t % 4 else None)
            ours = now.q_values(actions[t]), now.log_prob(actions[t]), now.value()
            np.testing.assert_allclose(
                np.ravel(ours), [whole.q_values()[t], whole.log_prob()[t], whole.value()[t]], rtol=2e-3, atol=1e-4
            )
        np.testing.assert_allclose(
            controller.act(at(obs, t), previous_action=actions[t - 1] if t % 4 else None), whole.actions()[t], atol=1e-3
        )


def test_the_value_is_the_mean_q_plus_the_entropy_bonus():
    model = stir(small(Noise(action_space=spaces.Discrete(4), masked=True), ent_coef=0.3).learn(25))
    masks = np.tile([True, False, True, True], (6, 1))
    answers = model.ask(observations(VECTOR, 6), [0, 2, 3, 0, 2, 3], action_masks=masks)
    p, q = answers.probabilities()[:, masks[0]], answers.all_q_values()
    assert (q[:, 1] == -np.inf).all() and (answers.log_prob([1] * 6) == -np.inf).all()
    np.testing.assert_allclose(p.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(answers.value(), (p * (q[:, masks[0]] - 0.3 * np.log(p))).sum(1), rtol=1e-4)
    np.testing.assert_allclose(answers.q_values(), q[range(6), [0, 2, 3, 0, 2, 3]], rtol=1e-5)


def test_probabilities_are_the_frequencies_of_sampled_actions():
    model = stir(small(Noise(action_space=spaces.MultiDiscrete([2, 3]))))
    sampled = model.predict(np.ones((20_000, 3)))[0]
    frequencies = np.concatenate([np.bincount(branch) / 20_000 for branch in sampled.T])
    np.testing.assert_allclose(model.ask(np.ones((1, 3)), []).probabilities()[0], frequencies, atol=0.012)


def test_tensors_keep_gradients_to_past_observations_and_leave_the_weights_alone():
    model = stir(small(Noise()).learn(25))
    obs, actions = trajectory(model)
    tensor = th.tensor(obs, requires_grad=True)
    model.ask(tensor, actions).q_values()[3].backward()
    nudge = np.zeros_like(obs)
    nudge[2, 1] = 1e-2
    higher, lower = (model.ask(obs + sign * nudge, actions).q_values()[3] for sign in (1, -1))
    assert tensor.grad[2, 1].item() == pytest.approx((higher - lower) / 2e-2, rel=0.1)
    assert tensor.grad[2].any() and not tensor.grad[4:].any()
    assert all(parameter.grad is None for parameter in model.policy.parameters())


def test_questions_that_have_no_true_answer_are_refused():
    model = small(Noise())
    obs, actions = trajectory(model)
    for ask, message in [
        (lambda: model.controller().ask(obs[0]), "track_values=True"),
        (lambda: model.ask(obs, actions[:2]), "2 actions for 6 observations"),
        (lambda: model.ask(obs, actions[:5]).q_values(), "which actions"),
        (lambda: model.ask(obs, actions).probabilities(), "log_prob"),
        (lambda: model.ask(obs, actions + 9), "outside the action space"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()
