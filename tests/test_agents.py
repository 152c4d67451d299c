"""Several agents, and a critic that knows more."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo import ParallelEnv
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow import Ensemble, NeuroFlow
from sb3_neuroflow.cli import main
from sb3_neuroflow.envs import MultiAgentVecEnv
from sb3_neuroflow.evaluation import EvalCallback, evaluate_policy, score
from sb3_neuroflow.export import export_onnx
from tests.helpers import small, stir


class Shifts(ParallelEnv):
    """Agent "early" leaves after step 2, "late" joins after step 3, and time is up after step 5."""

    possible_agents = ("always", "early", "late")

    def __init__(self, boxes=False, render_mode=None):
        self.actions = (
            [spaces.Box(0, 10, (2,)), spaces.Box(-3, -1, (1,)), spaces.Box(0, 10, (2,))]
            if boxes
            else [spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 4]), spaces.Discrete(3, start=1)]
        )
        self.boxes = boxes

    def observation_space(self, agent):
        return spaces.Discrete(7) if agent == "early" else spaces.Box(100, 110, (2,))

    def action_space(self, agent):
        return self.actions[self.possible_agents.index(agent)]

    def _show(self, agents):
        seen = {x: self.t if x == "early" else np.float32([100 + self.t, 101 + self.rng.random()]) for x in agents}
        masked = [] if self.boxes else {"always"} & {*agents}
        return seen, {
            x: {"cost": 1.0} | ({"action_mask": np.arange(3) != self.t % 3} if x in masked else {}) for x in agents
        }

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None or not hasattr(self, "rng") else self.rng
        self.t, self.agents = 0, ["always", "early"]
        return self._show(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(np.asarray(x)) for agent, x in actions.items()), actions
        assert self.boxes or actions["always"] - 1 != self.t % 3
        self.t += 1
        told = self.agents + ["late"] * (self.t == 3)
        gone, late = {x: (x, self.t) == ("early", 2) for x in told}, dict.fromkeys(told, self.t == 5)
        self.agents = [x for x in told if not gone[x] and not late[x]]
        seen, infos = self._show(told)
        return seen, {x: 1.0 + self.possible_agents.index(x) for x in told}, gone, late, infos


@pytest.mark.parametrize("boxes", [False, True])
def test_idle_rows_enter_neither_the_buffer_nor_the_statistics(boxes):
    model = small(MultiAgentVecEnv([lambda: Shifts(boxes)] * 2), cost_limit=9).learn(6 * 5 * 4)
    buffer = model.replay_buffer
    assert (buffer.sequences.count, model._episode_num) == (8 * 9, 24)
    assert model._n_updates == 3 * (2 + 2 + 1 + 2 + 2)  # a third of 4, 4, 2, 4 and 4 rows, after the first episode
    assert {(x["r"], x["l"]) for x in model.ep_info_buffer} == {(5, 5), (4, 2), (6, 2)}
    assert set(model.cost_multiplier.recent_costs) == {2, 5}
    windows, _ = buffer.windows(np.arange(72), 2)
    agent, seen = windows.observations["agent"][0, :, 0], windows.observations["observation"]
    np.testing.assert_array_equal(windows.signals[0, :, 0], 1 + agent)
    np.testing.assert_array_equal(seen[1, agent != 1, 0], seen[0, agent != 1, 0] + 1)
    assert (seen[0, windows.has_past[0] == 0, 0] == np.array([100, 0, 103])[agent[windows.has_past[0] == 0]]).all()
    assert (windows.memories[0, windows.has_past[0] == 0] == 0).all()
    assert (windows.survives[0] == 0).sum() == 8 and (agent[windows.survives[0] == 0] == 1).all()


def test_evaluation_counts_each_agents_own_episodes():
    model, env = small(MultiAgentVecEnv([Shifts])), MultiAgentVecEnv([Shifts])
    returns, lengths = evaluate_policy(model, env, 6, return_episode_rewards=True)
    assert sorted(zip(returns, lengths, strict=True)) == [(4, 2)] * 2 + [(5, 5)] * 2 + [(6, 2)] * 2
    assert score(model, env, 3, 0).returns == [5, 4, 6]
    model.learn(9, callback := EvalCallback(env, n_eval_episodes=3, eval_freq=3, verbose=0))
    assert callback.last_mean_reward == 5


def test_rows_are_the_seeded_envs_own_steps():
    ours, theirs = MultiAgentVecEnv([simple_spread_v4.parallel_env] * 2), simple_spread_v4.parallel_env()
    ours.seed(7)
    ours.reset()
    theirs.reset(seed=8)
    for step in range(25):
        seen, rewards, dones, infos = ours.step(np.array([0, 0, 0, 1, 2, step % 5]))
        expected, earned, *_ = theirs.step(dict(zip(theirs.agents, (1, 2, step % 5), strict=True)))
        last = infos[5].get("terminal_observation", {key: x[5] for key, x in seen.items()})
        np.testing.assert_array_equal(last["observation"], expected["agent_2"])
        np.testing.assert_array_equal(last["state"], theirs.state())
        assert (last["agent"], rewards[5], dones[5]) == (2, np.float32(earned["agent_2"]), step == 24)
    assert infos[5]["TimeLimit.truncated"]
    PPO("MultiInputPolicy", MultiAgentVecEnv([simple_speaker_listener_v4.parallel_env], False), n_steps=32).learn(32)


def test_an_agent_makes_only_its_own_choices_with_no_masks_passed():
    env = MultiAgentVecEnv([simple_speaker_listener_v4.parallel_env] * 50)
    small(env).save("model")
    for agent in (NeuroFlow.load("model"), Ensemble([NeuroFlow.load("model")], "probabilities", seed=0)):
        actions = agent.predict(env.reset())[0]
        assert (set(actions[::2]), set(actions[1::2])) == ({0, 1, 2}, {0, 1, 2, 3, 4})


def test_what_cannot_be_a_team_is_refused():
    mixed = Shifts()
    mixed.actions[1] = spaces.Box(0, 1, (1,))
    for functions, message in [
        ([lambda: mixed], "Some agents have Box actions"),
        ([simple_spread_v4.env], "not a PettingZoo parallel env"),
        (simple_spread_v4.parallel_env, "list of functions"),
        ([lambda: mixed] * 2, "one and the same env"),
    ]:
        with pytest.raises(ValueError, match=message):
            MultiAgentVecEnv(functions)


@pytest.mark.parametrize(("boxes", "agent"), [(False, 0), (True, 1)])
def test_one_agent_is_exported_alone(boxes, agent):
    env, name = MultiAgentVecEnv([lambda: Shifts(boxes)]), Shifts.possible_agents[agent]
    stir(small(env).learn(60)).save("model")
    main(["export", "model.zip", "--agent", name])
    session, controller = onnxruntime.InferenceSession("policy.onnx"), NeuroFlow.load("model").controller()
    seen, state = env.reset(), np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for step in range(2 if agent else 5):
        feed = {"obs": seen["observation"][[agent], 2:] if agent else seen["observation"][[agent], :2], "state": state}
        feed |= {} if boxes else {"action_masks": np.arange(3)[None] != step % 3}
        action, state, _ = session.run(None, feed)
        shared = controller.act(seen, action_masks=None if boxes else env.env_method("action_masks"))
        np.testing.assert_allclose(action[0], shared[1, :1] - 2 if boxes else shared[0, 0] + 1, atol=1e-5)
        seen = env.step(shared)[0]
    with pytest.raises(SystemExit):
        main(["export", "model.zip", "--agent", "nobody"])


def test_the_zoo_trains_and_shows_and_the_command_scores_several_agents(capsys):
    env = ["--env", "mpe2-simple_speaker_listener-v4"]
    main(["train", "--algo", "neuroflow", *env, "-n", "120", "--eval-freq", "60", "-params", "learning_starts:100"])
    main(["enjoy", "--algo", "neuroflow", *env, "-f", "logs", "--exp-id", "1", "-n", "30", "--no-render"])
    assert "Episode Length 25" in capsys.readouterr().out
    main(["evaluate", f"logs/neuroflow/{env[1]}_1", *env, "-n", "4"])
    assert "25.00" in capsys.readouterr().out


class Lottery(gym.Env):
    """The reward is the action plus a large number that only the key "luck" shows."""

    observation_space = spaces.Dict(luck=spaces.Box(-9, 9, (1,)), seen=spaces.Box(0, 1, (1,)))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = dict(luck=self.np_random.uniform(-9, 9, 1).astype(np.float32), seen=np.float32([0.5]))
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action[0] + self.shown["luck"][0]), True, False, {}


@pytest.mark.parametrize("normalized", [False, True])
def test_only_the_critic_reads_its_keys(normalized):
    env = VecNormalize(make_vec_env(Lottery), norm_reward=False) if normalized else Lottery()
    small(env, "MultiInputPolicy", critic_only=["luck"], train_freq=10).learn(600).save("model")
    model, seen = NeuroFlow.load("model"), dict(seen=np.float32([0.5]))
    q = [model.ask([seen | dict(luck=[luck])], [[0.5]]).q_values()[0] for luck in (-6, 6)]
    assert q == pytest.approx([-5.5, 6.5], abs=1)
    action = model.controller().act(seen)
    assert model.controller().act(seen | dict(luck=[np.nan])) == action == Ensemble.load("model").controller().act(seen)
    assert model.predict(seen)[0].shape == (1,)
    if not normalized:
        export_onnx(model, "policy.onnx")
        assert [x.name for x in onnxruntime.InferenceSession("policy.onnx").get_inputs()] == ["obs.seen", "state"]


@pytest.mark.parametrize(("keys", "message"), [(["lucky"], "keys are"), (["luck", "seen"], "leave the actor a key")])
def test_wrong_keys_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        small(Lottery(), critic_only=keys)
