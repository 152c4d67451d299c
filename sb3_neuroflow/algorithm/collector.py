"""Acting in the training envs, with the states that each env's episode has built up."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_neuroflow.observations import WHOLE, Parts
from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.normalizer import wrapper_statistics
from sb3_neuroflow.policies.stepper import Stepper
from sb3_neuroflow.replay import SequenceReplayBuffer


class Episodes(NamedTuple):
    """Where each env stands. It is saved with the model, so it holds only NumPy arrays."""

    parts: Parts  # the raw observation
    masks: np.ndarray | None
    states: np.ndarray  # the actor's and the critic's, before this observation
    previous_action: np.ndarray
    has_past: np.ndarray
    cost: np.ndarray  # of the episode so far


class Collector:
    def __init__(self, policy: MlpLiquidPolicy, env: VecEnv, wrapper: VecNormalize | None) -> None:
        self.policy, self.env, self.wrapper = policy, env, wrapper
        self.layout, self.actions, self.normalizer = policy.layout, policy.actions, policy.normalizer
        self._actor, self._critic = Stepper(policy.actor, self.normalizer), Stepper(policy.critic, self.normalizer)
        self._wrapped = wrapper_statistics(wrapper).keys()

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
        previous_action = np.zeros((n, self.actions.size), self.actions.stored_dtype)
        return Episodes(parts, self._masks(), states, previous_action, np.zeros(n, dtype=bool), np.zeros(n))

    def choose(
        self, now: Episodes, rng: np.random.Generator, at_random: bool, noise: ActionNoise | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Stored actions, and the states to go on from once the envs have taken them."""
        n, split = len(now.states), self._actor.network.n_command
        previous = self.actions.features(now.previous_action) * now.has_past[:, None]
        outputs, actor_state = self._actor(now.parts, previous, now.states[:, :split], read_out=not at_random)
        _, critic_state = self._critic(now.parts, previous, now.states[:, split:], read_out=False)
        if at_random:
            stored = self.actions.random(rng, n, now.masks)
        elif np.count_nonzero(np.isfinite(outputs)) != outputs.size:
            raise ValueError("The actor's output is not finite: training has diverged. Lower the learning rate.")
        else:
            stored = self.actions.choose(outputs, rng.standard_normal((n, self.actions.n_features), np.float32), now.masks)
        if noise is not None:
            stored = np.clip(stored + noise().reshape(-1, stored.shape[1]), -1, 1).astype(np.float32)
            self.actions.check_stored(stored)
        return stored, np.concatenate((actor_state, critic_state), 1)

    def store(
        self,
        buffer: SequenceReplayBuffer,
        now: Episodes,
        stored: np.ndarray,
        states: np.ndarray,
        outcome: tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]],
        step: int,
    ) -> tuple[Episodes, list[float]]:
        """Check and store what ``env.step`` returned. Returns where the envs now stand, and ended episodes' costs."""
        observation, rewards, dones, infos = outcome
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
        buffer.add_checked(now.parts, last_parts, stored, signals, dones, infos, now.masks, last_masks, now.states, past)
        self.normalizer.follow(self.wrapper)
        return Episodes(parts, masks, states, stored, ~dones, cost), ended_costs
