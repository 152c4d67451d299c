"""Asking a model what it thinks: probabilities, log-probabilities, Q-values and state values."""

from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_neuroflow.liquid.arrays import Array, to_numpy
from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.state import read_starts
from sb3_neuroflow.policies.unrolled import Unrolled

_VALUE_SAMPLES = 64


class Answers:
    """A model's answers, with a row for each step of a trajectory or each env of a controller.

    They are tensors with gradients if the observations were tensors, and NumPy arrays otherwise.
    Values are in the env's reward units and include the discounted entropy bonus.
    """

    def __init__(
        self, policy: MlpLiquidPolicy, batch: Unrolled, masks: np.ndarray | None, taken: Any, as_tensors: bool
    ) -> None:
        self._policy, self._type, self._taken, self._as_tensors = policy, policy.actions, taken, as_tensors
        self._masks = None if masks is None else th.tensor(masks, device=policy.device)
        self._scale, self._temperature = policy.units.reward_scale, policy.units.temperature
        policy.set_training_mode(False)
        with th.set_grad_enabled(as_tensors and th.is_grad_enabled()):
            actor, w = policy.averaged_actor, policy.averaged_actor.weights()
            _, self.inter, self.command = batch.run(actor, w, batch.actor_state)
            self._outputs = actor.read_out(w, self.inter, self.command)
            self._w = policy.critic.weights(frozen=True)
            features, _, command = batch.run(policy.critic, self._w, batch.critic_state)
            self._assessed = self._type.assess(policy.critic, self._w, command, features)

    def _result(self, x: Tensor) -> Array:
        return x if self._as_tensors else to_numpy(x)

    def _stored(self, actions: Any) -> Tensor:
        actions, rows = self._taken if actions is None else actions, len(self._outputs)
        if actions is None:
            raise ValueError("Say which actions to ask about: pass actions, one for each row.")
        stored = self._type.from_env(to_numpy(actions) if th.is_tensor(actions) else actions)
        if len(stored) != rows:
            raise ValueError(f"Got {len(stored)} actions for {rows} observations. Pass one action for each.")
        return th.tensor(stored, device=self._outputs.device)

    def _q(self, action_features: Tensor) -> Tensor:
        q = self._type.q_values(self._policy.critic, self._w, self._assessed, action_features)
        return self._type.pool_critics(q[None, : self._policy.n_critics])[0] * self._scale

    def actions(self) -> Array:
        """The deterministic actions, in the env's units."""
        stored = self._type.choose(self._outputs, None, self._masks)
        return self._type.to_env(self._result(stored))

    def probabilities(self) -> Array:
        """(rows, choices) for discrete actions. Several branches lie side by side, and each sums to 1."""
        return self._result(self._type.probabilities(self._outputs, self._masks))

    def log_prob(self, actions: Any = None) -> Array:
        """(rows,). For a Box it is the density of the action scaled to [-1, 1], as in SAC."""
        return self._result(self._type.log_prob(self._outputs, self._stored(actions), self._masks))

    def q_values(self, actions: Any = None) -> Array:
        """(rows,) for the given actions, or the trajectory's own."""
        return self._result(self._q(self._type.features(self._stored(actions))))

    def all_q_values(self) -> Array:
        """(rows, n) for every action of a Discrete space; minus infinity where it is illegal."""
        if self._type.shape != () or self._type.n_critic_inputs:
            raise ValueError(f"all_q_values() needs a Discrete space. For {self._type.space}, use q_values(actions).")
        choices = th.eye(self._type.n_features, device=self._outputs.device)
        q = th.stack([self._q(choice.expand(len(self._outputs), -1)) for choice in choices], 1)
        return self._result(q if self._masks is None else q.masked_fill(~self._masks, -th.inf))

    def value(self) -> Array:
        """(rows,): the policy's mean Q-value plus its entropy bonus. For a Box, the mean is over fixed quantiles."""
        noise = self._type.n_update_noise
        uniform = (
            th.quasirandom.SobolEngine(noise).draw(_VALUE_SAMPLES) + 0.5 / _VALUE_SAMPLES if noise else th.zeros(1, 0)
        )
        values = []
        for normal in th.special.ndtri(uniform).to(self._outputs):
            terms = self._type.policy_terms(self._outputs, normal, self._masks)
            values.append(self._q(terms.features) + self._temperature * terms.entropy)
        return self._result(th.stack(values).mean(0))


def read_observations(policy: MlpLiquidPolicy, observations: Any) -> tuple[dict[str, Tensor], bool]:
    """Checked parts as tensors that keep their gradients, and whether any were tensors to begin with."""
    layout = policy.layout
    if layout.is_dict and isinstance(observations, list | tuple):
        observations = {key: [step[key] for step in observations] for key in layout.parts}
    given = observations if isinstance(observations, dict) else {next(iter(layout.parts)): observations}
    tensors = {key: x for key, x in given.items() if th.is_tensor(x)}
    plain = given | {key: to_numpy(x) for key, x in tensors.items()}
    checked, _ = layout.read(plain if isinstance(observations, dict) else next(iter(plain.values())))
    parts = {key: th.tensor(np.ascontiguousarray(rows)) for key, rows in checked.items()}
    for key in tensors.keys() & parts.keys():
        x, part = tensors[key], layout.parts[key]
        channels_last = part.is_image and x.shape[-3:] != part.shape
        parts[key] = (x.movedim(-1, -3) if channels_last else x).reshape(parts[key].shape)
    return {key: x.to(policy.device) for key, x in parts.items()}, bool(tensors)


def ask_trajectory(
    policy: MlpLiquidPolicy, observations: Any, actions: Any, episode_starts: Any, action_masks: Any
) -> Answers:
    parts, as_tensors = read_observations(policy, observations)
    steps, device = len(next(iter(parts.values()))), policy.device
    actions = np.asarray(to_numpy(actions) if th.is_tensor(actions) else actions)
    previous = np.zeros((steps, 1, policy.actions.n_features), np.float32)
    stored = policy.actions.from_env(actions) if actions.size else actions
    if len(stored) not in (steps, steps - 1):
        raise ValueError(
            f"Got {len(stored)} actions for {steps} observations. Pass the action taken after each observation; "
            "only the last may be left out."
        )
    if steps > 1:
        previous[1:, 0] = policy.actions.features(stored[: steps - 1])
    starts = read_starts(episode_starts, steps)
    keep = th.ones(steps, 1) if starts is None else th.tensor(~starts[:, None]).float()
    states = th.zeros(1, policy.actor.n_command + policy.critic.n_command, device=device)
    windows = {key: x[:, None] for key, x in parts.items()}
    batch = Unrolled(policy, windows, th.from_numpy(previous).to(device), keep.to(device), states)
    taken = actions if len(stored) == steps else None
    return Answers(policy, batch, policy.read_masks(action_masks, steps), taken, as_tensors)
