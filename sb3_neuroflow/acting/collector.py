"""Acting in the training envs, with the states that each env's episode has built up."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch as th
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor

from sb3_neuroflow import acceleration
from sb3_neuroflow.networks.inputs import Sight, build_inputs, see
from sb3_neuroflow.networks.network import why_not_recordable
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.replay.buffer import Infos, Past, SequenceReplayBuffer, Step
from sb3_neuroflow.spaces.continuous import ContinuousActions, SquashedGaussian
from sb3_neuroflow.spaces.envs import check_env, wrapper_statistics
from sb3_neuroflow.spaces.observations import Observation, Parts
from sb3_neuroflow.spaces.team import IDLE
from sb3_neuroflow.watch import Derived, Watch, everything_in

# Independent random actions cancel out and go nowhere, so the warm-up's second half holds each for a while.
WARM_UP_HOLD = 0.95  # the chance that an action is held for one more step
MOST_JOINTS_HELD = 3  # a body with more is thrown over by held extremes, and may then learn to move on its back
BURST_HOLD = 0.9
# While every step has paid the same there is nothing to learn, so bursts search until some steps have differed.
SEARCH_BURSTS, SEARCH_EVENTS = 0.5, 20


class Episodes(NamedTuple):
    """Where each env stands. It is saved with the model, so it holds only NumPy arrays."""

    parts: Parts  # the raw observation
    earlier: Parts  # the one before it
    masks: np.ndarray | None
    memories: np.ndarray  # the actor's and the critic's, before this observation
    previous_action: np.ndarray
    has_past: np.ndarray
    cost: np.ndarray  # of the episode so far
    in_burst: np.ndarray


class Choice(NamedTuple):
    """Stored actions, and what to go on from once the envs have taken them."""

    stored: np.ndarray
    memories: np.ndarray
    in_burst: np.ndarray


class _Advance:
    """The actor's outputs and both networks' next memories, as a job that a tape can record."""

    def __init__(self, policy: MlpLiquidPolicy) -> None:
        self.policy = policy

    def places(self) -> list[Collection[object]]:
        return everything_in(self.policy)

    def obstacle(self) -> str | None:
        if self.policy.sight is Sight.EXTRACTED:
            return "a feature extractor"
        return why_not_recordable(self.policy.actor, self.policy.critic)

    @th.no_grad()
    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor]:
        (memories, previous_action, has_past, *parts), policy = inputs, self.policy
        normalizer, keys, keep = policy.normalizer, list(policy.layout.parts), has_past[:, None]
        observed, earlier = (
            dict(zip(keys, parts, strict=False)),
            dict(zip(normalizer.changing, parts[len(keys) :], strict=True)),
        )
        previous, trail = policy.actions.features(previous_action) * keep, normalizer.trail_of(earlier, has_past)
        results, seen = [], None
        for network, command in policy.rememberers(policy.state_layout.from_memories(memories, previous, trail)):
            if seen is None or network.features_extractor is not policy.actor.features_extractor:
                seen = see(normalizer, normalizer.statistics, network.features_extractor, observed)
            sensed = build_inputs(normalizer.statistics, seen, previous, trail)
            results.append(network.act(network.weights(), sensed, command, seen.elapsed))
        return [results[0][0], th.cat([command for _, command in results], 1)]


class Collector:
    """:param fast: whether the accelerator may be used"""

    def __init__(self, policy: MlpLiquidPolicy, env: VecEnv, fast: bool) -> None:
        check_env(env, policy.traits.uses_masks)
        self.policy, self.env, self.fast, self.wrapper = policy, env, fast, unwrap_vec_normalize(env)
        self._layout, self._actions = policy.full_layout, policy.actions
        self._wrapped = wrapper_statistics(self.wrapper).keys()
        self._runner = Derived(Collector._make_runner)
        policy.normalizer.attach(self.wrapper)

    def _make_runner(self) -> tuple[acceleration.Runner, Watch]:
        job = _Advance(self.policy)
        return acceleration.Runner(job, self.fast, on_obstacle=lambda _: None), Watch(job.places())  # the learner tells

    def _raw_parts(self, observation: Observation) -> Parts:
        parts = {key: rows.copy() for key, rows in self._layout.split(observation)[0].items()}
        if self.wrapper is not None and self._wrapped:
            original = self.wrapper.old_obs
            for key in self._wrapped:
                raw = original[key] if isinstance(original, dict) else original
                parts[key] = raw.astype(np.float32).reshape(parts[key].shape)
        return parts

    def _raw_last_parts(self, observation: np.ndarray | Parts) -> Parts:
        parts, clock = self._layout.split_last(observation), self._layout.clock
        if self.wrapper is not None and self._wrapped:
            raw = self.wrapper.unnormalize_obs(observation)
            for key in self._wrapped:
                parts[key] = np.reshape(raw[key] if isinstance(raw, dict) else raw, (1, -1))
            if clock is not None and clock[0] in self._wrapped:
                time = parts[clock[0]][:, clock[1]]
                time[(time < 0) & (time > -1e-4)] = 0  # rounding in the round trip
        return parts

    def _masks(self) -> np.ndarray | None:
        uses_masks = self.policy.traits.uses_masks
        return self._actions.read_masks(get_action_masks(self.env), self.env.num_envs) if uses_masks else None

    def begin(self, observation: Observation) -> Episodes:
        """The state of envs that have just been reset."""
        n, parts = self.env.num_envs, self._raw_parts(observation)
        self._layout.check(parts, " after a reset")
        self.policy.normalizer.follow(self.wrapper)
        previous_action: np.ndarray = np.zeros((n, self._actions.size), self._actions.stored_dtype)
        memories, never = (
            np.zeros((n, sum(self.policy.state_layout.memory_widths)), np.float32),
            np.zeros(n, dtype=bool),
        )
        return Episodes(parts, parts, self._masks(), memories, previous_action, never, np.zeros(n), never)

    def advance(self, now: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """The actor's outputs for the present observations, and the memories after them."""
        policy = self.policy
        policy.set_training_mode(False)
        inputs = [now.memories, now.previous_action, now.has_past, *[now.parts[key] for key in policy.layout.parts]]
        inputs += [now.earlier[key] for key in policy.normalizer.changing]
        outputs, memories = self._runner.of(self).engine(inputs)(*inputs)
        return outputs, memories.copy()

    def choose(
        self,
        now: Episodes,
        rng: np.random.Generator,
        warm_up: float | None,
        noise: ActionNoise | None,
        bursts: float | None,
        held: bool = False,
    ) -> Choice:
        """Sample the policy, and explore on top of it.

        :param warm_up: how much of the random warm-up is over, from 0 to 1; None after it
        :param bursts: the chance that a burst begins, in which one random action is held; None searches for a signal
        :param held: whether the policy's noise is gSDE's
        """
        n, in_burst = len(now.memories), now.in_burst
        outputs, memories = self.advance(now)
        if warm_up is not None:
            jointed = isinstance(self._actions, ContinuousActions) and self._actions.n_free > MOST_JOINTS_HELD
            stored, _ = self._random_actions(now, rng, WARM_UP_HOLD * (warm_up >= 0.5 and not jointed))
        elif np.count_nonzero(np.isfinite(outputs)) != outputs.size:
            raise ValueError("The actor's output is not finite: training has diverged. Lower the learning rate.")
        else:
            normal = (
                self._held_noise(outputs, memories)
                if held
                else rng.standard_normal((n, self._actions.n_features), np.float32)
            )
            stored = self.policy.distribution.choose(outputs, normal, now.masks)
            if bursts is None:
                bursts = SEARCH_BURSTS * max(1 - self.policy.units.events.item() / SEARCH_EVENTS, 0)
            if bursts:
                random, goes_on = self._random_actions(now, rng, BURST_HOLD * in_burst)
                in_burst = goes_on | (rng.random(n) < bursts)
                stored = np.where(in_burst[:, None], random, stored)
        if noise is not None:
            stored = np.clip(stored + np.reshape(noise(), (n, -1)), -1, 1).astype(np.float32)
            self._actions.check_stored(stored)
        return Choice(stored, memories, in_burst)

    def _held_noise(self, outputs: np.ndarray, memories: np.ndarray) -> np.ndarray:
        noise, distribution = self.policy.actor.held_noise, cast(SquashedGaussian, self.policy.distribution)
        noise.std = np.exp(distribution.gaussian(outputs)[1])
        return noise(memories)

    def _random_actions(
        self, now: Episodes, rng: np.random.Generator, hold_probability: float | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Legal random actions, and which of them are the previous action, held."""
        hold = now.has_past & (rng.random(len(now.memories)) < hold_probability)
        if now.masks is not None:
            hold &= (self._actions.features(now.previous_action) <= now.masks).all(1)
        return np.where(hold[:, None], now.previous_action, self._actions.random(rng, len(hold), now.masks)), hold

    def with_action(self, now: Episodes, choice: Choice | None, stored: np.ndarray) -> Choice:
        """The choice that was executed. A subclass of the model may have changed ours, or not have asked for one."""
        if choice is not None and stored is choice.stored:
            return choice
        stored = np.reshape(stored, now.previous_action.shape)
        self._actions.check_stored(stored)
        choice = choice or Choice(stored, self.advance(now)[1], now.in_burst)
        return choice._replace(stored=stored.astype(self._actions.stored_dtype))

    def with_overrides(self, choice: Choice, infos: Infos) -> Choice:
        """The choice that was executed, where a person or a safety filter has said so in ``info``."""
        for env, info in enumerate(infos):
            if info.get("executed_action") is not None:
                stored = choice.stored.copy()
                try:
                    (stored[env],) = self._actions.from_env(info["executed_action"])
                except ValueError as error:
                    raise ValueError(
                        f"info['executed_action'] of env {env} must be one action in the env's units. {error}"
                    ) from error
                choice = choice._replace(stored=stored)
        return choice

    def store(
        self,
        buffer: SequenceReplayBuffer,
        now: Episodes,
        choice: Choice,
        outcome: tuple[Observation, np.ndarray, np.ndarray, Infos],
        step: int,
    ) -> tuple[Episodes, list[float]]:
        """Check and store what ``env.step`` returned. Returns where the envs now stand, and ended episodes' costs."""
        (observation, rewards, dones, infos), (stored, memories, in_burst) = outcome, choice
        dones, when = np.asarray(dones, dtype=bool), f" at step {step}"
        parts = last_parts = self._raw_parts(observation)
        self._layout.check(parts, when)
        signals = buffer.read_signals(rewards if self.wrapper is None else self.wrapper.old_reward, infos, when)
        masks = last_masks = self._masks()
        cost = now.cost - signals[:, 1] if buffer.has_cost else now.cost
        ended_costs = []
        if np.count_nonzero(dones):
            last_parts = {key: rows.copy() for key, rows in parts.items()}
            for env in np.flatnonzero(dones).tolist():
                if infos[env].get("terminal_observation") is not None:
                    for key, row in self._raw_last_parts(infos[env]["terminal_observation"]).items():
                        last_parts[key][env] = row[0]
            self._layout.check(last_parts, when)
            # The VecEnv has reset already, so the last observation's mask is lost. All False says so.
            last_masks = None if masks is None else masks & ~dones[:, None]
            ended = dones & [IDLE not in info for info in infos]
            ended_costs, cost = cost[ended].tolist(), np.where(dones, 0.0, cost)
            memories = np.where(dones[:, None], np.float32(0), memories)
        taken = Step(now.parts, last_parts, stored, signals, dones, now.masks, last_masks)
        buffer.add_collected(taken, infos, Past(now.memories, now.previous_action, now.has_past))
        if self._wrapped:
            self.policy.normalizer.follow(self.wrapper)
        return Episodes(parts, now.parts, masks, memories, stored, ~dones, cost, in_burst), ended_costs
