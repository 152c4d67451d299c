"""An ensemble's members: frozen copies of trained policies, ours or another algorithm's."""

import copy
import inspect
import io
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow.actions import ActionType
from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.normalizer import wrapper_statistics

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


def pickled_statistics(wrapper: VecNormalize | None) -> bytes:
    if wrapper is not None:  # one that came from a file lacks two attributes that pickling expects to remove
        vars(wrapper).setdefault("class_attributes", {})
        vars(wrapper).setdefault("returns", None)
    return pickle.dumps(wrapper)


class LiquidMember:
    kind = "neuroflow"

    def __init__(self, name: str, policy: MlpLiquidPolicy) -> None:
        self.name, self.policy = name, policy
        self.uses_masks = policy.uses_masks

    @classmethod
    def of(cls, name: str, model: Any) -> Self:
        model.sync_statistics()
        return cls(name, copy.deepcopy(model.policy))

    def to_bytes(self) -> tuple[bytes, ...]:
        file = io.BytesIO()
        self.policy.save(file)  # type: ignore[arg-type]
        return (file.getvalue(),)

    @classmethod
    def from_bytes(cls, name: str, saved: bytes) -> Self:
        return cls(name, MlpLiquidPolicy.load(io.BytesIO(saved), "cpu"))  # type: ignore[arg-type]


class ForeignMember:
    """Any other SB3 or sb3-contrib model. Only its policy is rebuilt, so its algorithm need not be known.

    :param checkpoint: the bytes of its SB3 zip
    :param statistics: the bytes of its pickled ``VecNormalize``, or of None
    """

    kind = "sb3"

    def __init__(self, name: str, checkpoint: bytes, statistics: bytes) -> None:
        self.name, self._saved = name, (checkpoint, statistics)
        data: Any
        data, parameters, _ = load_from_zip_file(io.BytesIO(checkpoint), device="cpu")
        offered = dict(lr_schedule=lambda _: 0.0, use_sde=data.get("use_sde", False))
        accepted = inspect.signature(data["policy_class"]).parameters
        options = {name: value for name, value in offered.items() if name in accepted} | data["policy_kwargs"]
        self.policy = data["policy_class"](data["observation_space"], data["action_space"], **options)
        self.policy.load_state_dict(parameters["policy"])
        self.policy.set_training_mode(False)
        self.uses_masks = "action_masks" in inspect.signature(self.policy.predict).parameters
        self.wrapper: VecNormalize | None = pickle.loads(statistics)
        self._check_statistics(data)

    from_bytes = classmethod(lambda cls, *saved: cls(*saved))

    @classmethod
    def of(cls, name: str, model: Any, wrapper: VecNormalize | None) -> Self:
        file = io.BytesIO()
        model.save(file)
        return cls(name, file.getvalue(), pickled_statistics(wrapper or model.get_vec_normalize_env()))

    def to_bytes(self) -> tuple[bytes, ...]:
        return self._saved

    def _check_statistics(self, data: dict[str, Any]) -> None:
        if self.wrapper is None:
            # Only under VecNormalize does an on-policy model keep an original observation.
            if "buffer_size" not in data and data.get("_last_original_obs") is not None:
                raise ValueError("it was trained under VecNormalize. Pass its statistics as vec_normalize=[...].")
            return
        space = self.policy.observation_space
        for key, statistics in wrapper_statistics(self.wrapper).items():
            if statistics.mean.shape != (space[key] if isinstance(space, spaces.Dict) else space).shape:
                raise ValueError(f"its VecNormalize statistics have shape {statistics.mean.shape}, unlike {space}.")

    def _logits(self, actions: ActionType, observation: Any, state: Any, starts: np.ndarray, masks: Any) -> Any:
        """What the member prefers among discrete actions, or None if only ``predict`` can tell."""
        policy, tensor = self.policy, self.policy.obs_to_tensor(observation)[0]
        if hasattr(policy, "q_net") or hasattr(policy, "quantile_net"):
            q = policy.q_net(tensor) if hasattr(policy, "q_net") else policy.quantile_net(tensor).mean(1)
            return (1 - actions.features(actions.choose(q.cpu().numpy(), None, masks))) * _RULED_OUT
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
        self, actions: ActionType, observation: Any, state: Any, starts: np.ndarray, masks: Any, normal: Any
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """Its stored action, its logits (zeros for a Box) and its next state."""
        observation = observation if self.wrapper is None else self.wrapper.normalize_obs(observation)
        discrete = not isinstance(actions.space, spaces.Box)
        logits = self._logits(actions, observation, state, starts, masks) if discrete else None
        if logits is not None:
            if hasattr(self.policy, "lstm_actor"):
                state = self.policy.predict(observation, state, starts, deterministic=True)[1]
            return actions.choose(logits, normal, masks), logits, state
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
        unused = np.zeros((len(stored), actions.n_actor_outputs), np.float32)
        return stored, (1 - actions.features(stored)) * _RULED_OUT if discrete else unused, state


Member = LiquidMember | ForeignMember
