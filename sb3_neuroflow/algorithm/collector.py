"""Acting in the training envs, with the states that each env's episode has built up."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import Tensor

from sb3_neuroflow.algorithm import engines
from sb3_neuroflow.observations import WHOLE, Parts
from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.normalizer import wrapper_statistics
from sb3_neuroflow.policies.stepper import Stepper
from sb3_neuroflow.replay import SequenceReplayBuffer

# Independent random actions cancel out and go nowhere, so the warm-up's second half holds each for a while.
WARM_UP_HOLD = 0.95  # the chance that an action is held for one more step
BURST_HOLD = 0.9


class Episodes(NamedTuple):
    """Where each env stands. It is saved with the model, so it holds only NumPy arrays."""

    parts: Parts  # the raw observation
    masks: np.ndarray | None
    states: np.ndarray  # the actor's and the critic's, before this observation
    previous_action: np.ndarray
    has_past: np.ndarray
    cost: np.ndarray  # of the episode so far
    in_burst: np.ndarray


class Choice(NamedTuple):
    """Stored actions, and what to go on from once the envs have taken them."""

    stored: np.ndarray
    states: np.ndarray
    in_burst: np.ndarray


class Collector:
    def __init__(self, policy: MlpLiquidPolicy, env: VecEnv, wrapper: VecNormalize | None) -> None:
        self.policy, self.env, self.wrapper = policy, env, wrapper
        self.layout, self.actions, self.normalizer = policy.layout, policy.actions, policy.normalizer
        self._actor, self._critic = Stepper(policy.actor, self.normalizer), Stepper(policy.critic, self.normalizer)
        self._wrapped = wrapper_statistics(wrapper).keys()
        small = policy.device.type == "cpu" and policy.actor.features_extractor is None
        self._step = engines.Runner(self._advance, policy.tensors, engines.taped if small else engines.plain)

    @th.no_grad()
    def _advance(self, states: Tensor, previous_action: Tensor, has_past: Tensor, *observed: Tensor) -> list[Tensor]:
        """The actor's outputs, and both networks' next states."""
        parts, statistics = dict(zip(self.layout.parts, observed, strict=True)), self.normalizer.arrays(numpy=False)
        previous = self.actions.features(previous_action) * has_past[:, None]
        actor, critic = self.policy.actor, self.policy.critic
        actor_state, critic_state = states.tensor_split([actor.n_command], 1)
        w = actor.weights()
        inter, actor_state = self._actor.advance(w, statistics, parts, previous, actor_state)
        _, critic_state = self._critic.advance(critic.weights(), statistics, parts, previous, critic_state)
        return [actor.read_out(w, inter, actor_state), th.cat((actor_state, critic_state), 1)]

    def _raw_parts(self, observation: Any) -> Parts:
        parts = {key: rows.copy() for key, rows in self.layout.split(observation)[0].items()}
        for key in self._wrapped:
            original: Any = self.wrapper and self.wrapper.old_obs
            raw = original[key] if self.layout.is_dict else original
            parts[key] = raw.astype(np.float32).reshape(parts[key].shape)
        return parts

    def _raw_last_parts(self, observation: Any) -> Parts:
        parts = self.layout.split(observation)[0]
        if self.wrapper is not None and self._wrapped:
            raw: Any = self.wrapper.unnormalize_obs(observation)
            for key in self._wrapped:
                parts[key] = (raw if key == WHOLE and not self.layout.is_dict else raw[key]).reshape(1, -1)
            if self.layout.clock is not None and self.layout.clock[0] in self._wrapped:
                time = parts[self.layout.clock[0]][:, self.layout.clock[1]]
                time[(time < 0) & (time > -1e-4)] = 0  # rounding in the round trip
        return parts

    def _masks(self) -> np.ndarray | None:
        if not self.policy.uses_masks:
            return None
        return self.actions.read_masks(np.stack(self.env.env_method("action_masks")), self.env.num_envs)

    def begin(self, observation: Any) -> Episodes:
        """The state of envs that have just been reset."""
        n, parts = self.env.num_envs, self._raw_parts(observation)
        self.layout.check(parts, " after a reset")
        self.normalizer.follow(self.wrapper)
        states = np.zeros((n, self.policy.actor.n_command + self.policy.critic.n_command), np.float32)
        previous_action: np.ndarray = np.zeros((n, self.actions.size), self.actions.stored_dtype)
        never = np.zeros(n, dtype=bool)
        return Episodes(parts, self._masks(), states, previous_action, never, np.zeros(n), never)

    def choose(
        self, now: Episodes, rng: np.random.Generator, warm_up: float | None, noise: ActionNoise | None, bursts: float
    ) -> Choice:
        """Sample the policy, and explore on top of it.

        :param warm_up: how much of the random warm-up is over, from 0 to 1; None after it
        :param bursts: the chance that a burst begins, in which one random action is held
        """
        n, in_burst = len(now.states), now.in_burst
        outputs, states = self._step(now.states, now.previous_action, now.has_past, *now.parts.values())
        if warm_up is not None:
            stored, _ = self._random_actions(now, rng, WARM_UP_HOLD * (warm_up >= 0.5))
        elif np.count_nonzero(np.isfinite(outputs)) != outputs.size:
            raise ValueError("The actor's output is not finite: training has diverged. Lower the learning rate.")
        else:
            normal = rng.standard_normal((n, self.actions.n_features), np.float32)
            stored = self.actions.choose(outputs, normal, now.masks)
            if bursts:
                random, held = self._random_actions(now, rng, BURST_HOLD * in_burst)
                in_burst = held | (rng.random(n) < bursts)
                stored = np.where(in_burst[:, None], random, stored)
        if noise is not None:
            stored = np.clip(stored + np.reshape(noise(), (n, -1)), -1, 1).astype(np.float32)
            self.actions.check_stored(stored)
        return Choice(stored, states.copy(), in_burst)

    def _random_actions(
        self, now: Episodes, rng: np.random.Generator, hold_probability: float | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Legal random actions, and which of them are the previous action, held."""
        hold = now.has_past & (rng.random(len(now.states)) < hold_probability)
        if now.masks is not None:
            hold &= (self.actions.features(now.previous_action) <= now.masks).all(1)
        return np.where(hold[:, None], now.previous_action, self.actions.random(rng, len(hold), now.masks)), hold

    def store(
        self,
        buffer: SequenceReplayBuffer,
        now: Episodes,
        choice: Choice,
        outcome: tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]],
        step: int,
    ) -> tuple[Episodes, list[float]]:
        """Check and store what ``env.step`` returned. Returns where the envs now stand, and ended episodes' costs."""
        (observation, rewards, dones, infos), (stored, states, in_burst) = outcome, choice
        dones, when = np.asarray(dones, dtype=bool), f" at step {step}"
        parts = last_parts = self._raw_parts(observation)
        self.layout.check(parts, when)
        signals = buffer.read_signals(rewards if self.wrapper is None else self.wrapper.old_reward, infos, when)
        masks = last_masks = self._masks()
        cost = now.cost - signals[:, 1] if buffer.has_cost else now.cost
        ended_costs = []
        if np.count_nonzero(dones):
            last_parts = {key: rows.copy() for key, rows in parts.items()}
            for env in np.flatnonzero(dones):
                if infos[env].get("terminal_observation") is not None:
                    for key, row in self._raw_last_parts(infos[env]["terminal_observation"]).items():
                        last_parts[key][env] = row[0]
            self.layout.check(last_parts, when)
            # The VecEnv has reset already, so the last observation's mask is lost. All False says so.
            last_masks = None if masks is None else masks & ~dones[:, None]
            ended_costs, cost = cost[dones].tolist(), np.where(dones, 0.0, cost)
            states = np.where(dones[:, None], np.float32(0), states)
        past = {"has_past": now.has_past, "previous_action": now.previous_action}
        buffer.add_checked(
            now.parts, last_parts, stored, signals, dones, infos, now.masks, last_masks, now.states, past
        )
        self.normalizer.follow(self.wrapper)
        return Episodes(parts, masks, states, stored, ~dones, cost, in_burst), ended_costs
