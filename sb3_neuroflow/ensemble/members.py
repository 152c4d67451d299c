"""An ensemble's members: frozen copies of trained policies, ours or another algorithm's."""

import copy
import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.spaces.actions import Actions
from sb3_neuroflow.spaces.discrete import Categorical, DiscreteActions
from sb3_neuroflow.spaces.envs import statistics_fit
from sb3_neuroflow.spaces.observations import Parts
from sb3_neuroflow.storage import names

Memory = tuple[np.ndarray, ...] | None  # an SB3 policy's state

_RULED_OUT = -1e4  # the logit of an action that a greedy member would not take


@contextmanager
def private_randomness() -> Iterator[None]:
    """Leave Python's, NumPy's and torch's global generators as they were. SB3's ``load`` reseeds them all."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with th.random.fork_rng(range(th.cuda.device_count()) if th.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002


class LiquidMember:
    def __init__(self, name: str, policy: MlpLiquidPolicy) -> None:
        self.name, self.policy, self.uses_masks = name, policy, policy.traits.uses_masks

    @classmethod
    def of(cls, name: str, model: NeuroFlow) -> Self:
        model.sync_statistics()
        return cls(name, copy.deepcopy(model.policy))

    def as_saved(self) -> dict[str, object]:
        return dict(name=self.name, liquid=self.policy.as_saved())


class ForeignMember:
    """Any other SB3 or sb3-contrib model. Only its policy is rebuilt, so its algorithm need not be known.

    :param recipe: the policy's class, arguments and weights, under the names that ``of`` gives them
    """

    def __init__(self, name: str, recipe: Mapping[str, Any], wrapper: VecNormalize | None) -> None:
        self.name, self._recipe, self.wrapper = name, recipe, wrapper
        offered = dict(lr_schedule=lambda _: 0.0, use_sde=recipe["use_sde"])
        accepted = inspect.signature(recipe["policy_class"]).parameters
        options = {name: value for name, value in offered.items() if name in accepted} | copy.deepcopy(
            recipe["policy_kwargs"]
        )
        self.policy = recipe["policy_class"](recipe["observation_space"], recipe["action_space"], **options)
        self.policy.load_state_dict(recipe["weights"])
        self.policy.set_training_mode(False)
        self.uses_masks = "action_masks" in inspect.signature(self.policy.predict).parameters
        if wrapper is None and recipe["needs_statistics"]:
            raise ValueError("it was trained under VecNormalize. Pass its statistics as vec_normalize=[...].")
        if not statistics_fit(wrapper, self.policy.observation_space):
            raise ValueError(f"its VecNormalize statistics do not have the shape of {self.policy.observation_space}.")

    @classmethod
    def of(cls, name: str, model: BaseAlgorithm, wrapper: VecNormalize | None) -> Self:
        needed = ("policy_class", "policy_kwargs", "observation_space", "action_space", "use_sde")
        recipe = {name: getattr(model, name) for name in needed} | {"weights": model.get_parameters()["policy"]}
        # Only under VecNormalize does an on-policy model keep an original observation.
        recipe["needs_statistics"] = not hasattr(model, "buffer_size") and model._last_original_obs is not None
        if (wrapper := wrapper or model.get_vec_normalize_env()) is not None:
            wrapper = names.rebuild(type(wrapper), copy.deepcopy(names.attributes_of(wrapper)))
        return cls(name, copy.deepcopy(recipe), wrapper)

    def as_saved(self) -> dict[str, object]:
        return dict(name=self.name, foreign=dict(self._recipe), statistics=self.wrapper)

    def _logits(
        self,
        actions: DiscreteActions,
        observation: np.ndarray | Parts,
        state: Memory,
        starts: np.ndarray,
        masks: np.ndarray | None,
    ) -> np.ndarray | None:
        """What the member prefers among discrete actions, or None if only ``predict`` can tell."""
        policy, tensor = self.policy, self.policy.obs_to_tensor(observation)[0]
        if hasattr(policy, "q_net") or hasattr(policy, "quantile_net"):
            q = policy.q_net(tensor) if hasattr(policy, "q_net") else policy.quantile_net(tensor).mean(1)
            return (1 - actions.features(actions.best(q.cpu().numpy(), masks))) * _RULED_OUT
        if not hasattr(policy, "get_distribution"):
            return None
        if hasattr(policy, "lstm_actor"):
            shape = (policy.lstm_hidden_state_shape[0], len(starts), policy.lstm_hidden_state_shape[2])
            memory = tuple(th.tensor(x, dtype=th.float32, device=policy.device) for x in state or [np.zeros(shape)] * 2)
            distribution = policy.get_distribution(tensor, memory, th.tensor(starts, device=policy.device).float())[0]
        else:
            distribution = policy.get_distribution(tensor)
        inner = getattr(distribution, "distributions", None) or distribution.distribution
        if isinstance(inner, th.distributions.Bernoulli):
            return th.stack((th.zeros_like(inner.logits), inner.logits), -1).flatten(1).cpu().numpy()
        branches = inner if isinstance(inner, list) else [inner]
        return th.cat([branch.logits for branch in branches], 1).cpu().numpy()

    @th.no_grad()
    def step(
        self,
        actions: Actions,
        observation: np.ndarray | Parts,
        state: Memory,
        starts: np.ndarray,
        masks: np.ndarray | None,
        normal: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray, Memory]:
        """Its stored action, its logits (which mean nothing for a Box) and its next state."""
        observation = observation if self.wrapper is None else self.wrapper.normalize_obs(observation)
        if isinstance(observation, dict):  # an extractor may rely on the order that it was trained with
            observation = {key: observation[key] for key in self.policy.observation_space}
        if (
            isinstance(actions, DiscreteActions)
            and (logits := self._logits(actions, observation, state, starts, masks)) is not None
        ):
            if hasattr(self.policy, "lstm_actor"):
                state = self.policy.predict(observation, state, starts, deterministic=True)[1]
            return Categorical(actions).choose(logits, normal, masks), logits, state
        if masks is not None:
            raise ValueError(f"Ensemble member {self.name} cannot respect action masks. Leave it out.")
        if normal is None:
            action, state = self.policy.predict(observation, state, starts, deterministic=True)
        else:
            with private_randomness():
                th.manual_seed(int.from_bytes(normal.tobytes()[:4]))
                if getattr(self.policy, "use_sde", False) or getattr(
                    getattr(self.policy, "actor", 0), "use_sde", False
                ):
                    self.policy.reset_noise(len(starts))
                action, state = self.policy.predict(observation, state, starts, deterministic=False)
        stored = actions.from_env(action)
        return stored, (1 - actions.features(stored)) * _RULED_OUT, state


Member = LiquidMember | ForeignMember


def member_from_saved(saved: Mapping[str, Any]) -> Member:
    if "liquid" in saved:
        return LiquidMember(saved["name"], MlpLiquidPolicy.from_saved(saved["liquid"]))
    return ForeignMember(saved["name"], saved["foreign"], saved["statistics"])
