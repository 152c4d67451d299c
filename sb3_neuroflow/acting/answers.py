"""Asking a model what it thinks: probabilities, log-probabilities, Q-values and state values."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from torch import Tensor

from sb3_neuroflow.arrays import to_numpy, to_tensor
from sb3_neuroflow.learning.rule import pool_critics
from sb3_neuroflow.networks.contract import read_starts
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.networks.unrolled import Unrolled
from sb3_neuroflow.spaces.discrete import Categorical
from sb3_neuroflow.spaces.nested import by_key
from sb3_neuroflow.spaces.observations import WHOLE, count_rows

Values = ArrayLike | Tensor
Question = Values | Mapping[str, Values] | Sequence[Mapping[str, Values]]  # observations, which may be tensors
Answer = np.ndarray | Tensor

_VALUE_SAMPLES = 64


def _plain(values: Values) -> np.ndarray:
    return to_numpy(values) if isinstance(values, Tensor) else np.asarray(values)


class Answers:
    """A model's answers, with a row for each step of a trajectory or each env of a controller.

    They are tensors with gradients if the observations were tensors, and NumPy arrays otherwise.
    Values are in the env's reward units. Under a fixed temperature they include the discounted entropy bonus.
    """

    def __init__(
        self,
        policy: MlpLiquidPolicy,
        batch: Unrolled,
        masks: np.ndarray | None,
        taken: np.ndarray | None,
        as_tensors: bool,
    ) -> None:
        self._policy, self._actions, self._taken, self._as_tensors = policy, policy.actions, taken, as_tensors
        self._masks = None if masks is None else to_tensor(masks, policy.device)
        self._scale, self._temperature = policy.units.reward_scale, policy.units.temperature
        actor, critic, first = policy.actor_stepper(), policy.critic_stepper(), batch.first
        with th.set_grad_enabled(as_tensors and th.is_grad_enabled()):
            actor.evaluating()
            critic.evaluating()
            w, self._w = actor.weights(), policy.critic.weights(policy.critic.flat.detach())
            inter, self.command = batch.run(policy.actor, w, first.actor, actor.extractor)
            self._outputs = policy.actor.read_out(w, inter, self.command, batch.inputs(actor.extractor))
            _, command = batch.run(critic.network, critic.weights(), first.critic, critic.extractor)
            self._assessed = policy.critic.assess(
                self._w, command, batch.for_critic(critic.extractor, policy.n_features)
            )

    def _result(self, x: Tensor) -> Answer:
        return x if self._as_tensors else to_numpy(x)

    def _stored(self, actions: Values | None) -> Tensor:
        actions, rows = self._taken if actions is None else actions, len(self._outputs)
        if actions is None:
            raise ValueError("Say which actions to ask about: pass actions, one for each row.")
        stored = self._actions.from_env(_plain(actions))
        if len(stored) != rows:
            raise ValueError(f"Got {len(stored)} actions for {rows} observations. Pass one action for each.")
        return to_tensor(stored, self._outputs.device)

    def _q(self, action_features: Tensor) -> Tensor:
        q, _ = self._policy.critic.q_values(self._w, self._assessed, action_features)
        units = self._policy.units
        pooled = pool_critics(self._actions, q[None, : self._policy.n_critics], units.pessimism)[0]
        return (pooled + units.centres[0, 0]) * self._scale

    def actions(self) -> Answer:
        """The deterministic actions, in the env's units."""
        stored = self._policy.distribution.choose(self._outputs, None, self._masks)
        return self._actions.to_env(stored) if self._as_tensors else self._actions.to_env(to_numpy(stored))

    def probabilities(self) -> Answer:
        """(rows, choices) for discrete actions. Several branches lie side by side, and each sums to 1."""
        if not isinstance(self._policy.distribution, Categorical):
            raise ValueError("Box actions have a density, not probabilities. Use log_prob(actions).")
        return self._result(self._policy.distribution.probabilities(self._outputs, self._masks))

    def log_prob(self, actions: Values | None = None) -> Answer:
        """(rows,). For a Box it is the density of the action scaled to [-1, 1], as in SAC."""
        return self._result(self._policy.distribution.log_prob(self._outputs, self._stored(actions), self._masks))

    def q_values(self, actions: Values | None = None) -> Answer:
        """(rows,) for the given actions, or the trajectory's own."""
        return self._result(self._q(self._actions.features(self._stored(actions))))

    def all_q_values(self) -> Answer:
        """(rows, n) for every action of a Discrete space; minus infinity where it is illegal."""
        if self._actions.shape != () or not isinstance(self._policy.distribution, Categorical):
            raise ValueError(
                f"all_q_values() needs a Discrete space. For {self._actions.space}, use q_values(actions)."
            )
        choices = th.eye(self._actions.n_features).to(self._outputs)
        q = th.stack([self._q(choice.expand(len(self._outputs), -1)) for choice in choices], 1)
        return self._result(q if self._masks is None else q.masked_fill(~self._masks, -th.inf))

    def value(self) -> Answer:
        """(rows,): the policy's mean Q-value plus its entropy bonus. For a Box, the mean is over fixed quantiles."""
        distribution = self._policy.distribution
        noise = distribution.n_noise
        uniform = (
            th.quasirandom.SobolEngine(noise).draw(_VALUE_SAMPLES) + 0.5 / _VALUE_SAMPLES if noise else th.zeros(1, 0)
        )
        values = []
        for normal in th.special.ndtri(uniform).to(self._outputs):
            terms = distribution.terms(self._outputs, normal, self._masks)
            values.append(self._q(terms.features) + self._temperature * terms.entropy)
        return self._result(th.stack(values).mean(0))


def read_observations(policy: MlpLiquidPolicy, observations: Question) -> tuple[dict[str, Tensor], bool]:
    """Checked parts as tensors that keep their gradients, and whether any were tensors to begin with."""
    layout = policy.full_layout
    if layout.is_dict:
        observations = by_key(observations)
    given = observations if isinstance(observations, Mapping) else {WHOLE: observations}
    tensors = {key: x for key, x in given.items() if isinstance(x, Tensor)}
    plain = {**given, **{key: to_numpy(x) for key, x in tensors.items()}}
    checked, _ = layout.read(plain if isinstance(observations, Mapping) else plain[WHOLE])  # type: ignore[arg-type]
    parts = {key: to_tensor(rows, policy.device) for key, rows in checked.items()}
    for key in tensors.keys() & parts.keys():
        x, part = tensors[key], layout.parts[key]
        channels_last = part.is_image and x.shape[-3:] != part.shape
        parts[key] = (x.movedim(-1, -3) if channels_last else x).reshape(parts[key].shape).to(policy.device)
    return parts, bool(tensors)


def ask_trajectory(
    policy: MlpLiquidPolicy,
    observations: Question,
    actions: Values,
    episode_starts: ArrayLike | None,
    action_masks: ArrayLike | None,
    scan: Scan,
) -> Answers:
    parts, as_tensors = read_observations(policy, observations)
    steps, device, executed = count_rows(parts), policy.device, _plain(actions)
    previous = np.zeros((steps, 1, policy.actions.n_features), np.float32)
    stored = policy.actions.from_env(executed) if executed.size else executed
    if len(stored) not in (steps, steps - 1):
        raise ValueError(
            f"Got {len(stored)} actions for {steps} observations. Pass the action taken after each observation; "
            "only the last may be left out."
        )
    if steps > 1:
        previous[1:, 0] = policy.actions.features(stored[: steps - 1])
    starts = read_starts(episode_starts, steps)
    keep = (np.ones((steps, 1)) if starts is None else ~starts[:, None]).astype(np.float32)
    windows = {key: x[:, None] for key, x in parts.items()}
    first = policy.asking_layout.split(th.zeros(1, sum(policy.asking_layout), dtype=th.float32, device=device))
    batch = Unrolled(policy.normalizer, windows, to_tensor(previous, device), to_tensor(keep, device), first, scan)
    return Answers(
        policy, batch, policy.read_masks(action_masks, parts), executed if len(stored) == steps else None, as_tensors
    )
