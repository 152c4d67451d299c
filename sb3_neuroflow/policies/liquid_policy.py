"""The SB3 policy that holds the networks, their statistics and their optimisers."""

import copy
import inspect
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_neuroflow import checks, files
from sb3_neuroflow.actions import action_type
from sb3_neuroflow.learning.units import Units
from sb3_neuroflow.liquid.cells import CELLS
from sb3_neuroflow.liquid.networks import Actor, Critic
from sb3_neuroflow.observations import ElapsedTime, ObservationLayout, Parts
from sb3_neuroflow.policies.normalizer import Normalizer
from sb3_neuroflow.policies.state import DroppedStateAlarm, read_starts, read_state
from sb3_neuroflow.policies.stepper import Stepper

MAX_NEURONS = 2048
WEIGHT_DECAY = 0.05  # without it the memory learns to tell the few early episodes apart, and not the task
DEFAULT_CRITIC_HEAD = [64, 64]


def _head_widths(net_arch: Any) -> tuple[list[int], list[int]]:
    if net_arch is None:
        return [], DEFAULT_CRITIC_HEAD
    if not isinstance(net_arch, dict):
        net_arch = {"pi": net_arch, "qf": net_arch}
    if net_arch.keys() != {"pi", "qf"} or not all(isinstance(widths, list | tuple) for widths in net_arch.values()):
        raise ValueError(f"net_arch must be a list of widths or dict(pi=[...], qf=[...]), but got {net_arch}.")
    actor, critic = ([checks.count("Each width in net_arch", w, 1) for w in net_arch[key]] for key in ("pi", "qf"))
    return actor, critic


def _std_bounds(bounds: Any) -> tuple[float, float]:
    if np.shape(bounds) != (2,):
        raise ValueError(f"log_std_bounds must be a pair (low, high), but got {bounds!r}.")
    low = checks.number("log_std_bounds[0]", bounds[0], -30, 5)
    return low, checks.number("log_std_bounds[1]", bounds[1], low, 5)


class MlpLiquidPolicy(BasePolicy):
    """A liquid actor and a liquid critic. ``docs/parameters.md`` describes the arguments.

    ``actor`` is trained and collects experience. ``averaged_actor`` is a running average of its
    weights, which is steadier; ``predict``, controllers and exports use that one.
    """

    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor
    actor: Any
    critic: Any

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        actor_neurons: int = 80,
        critic_neurons: int = 80,
        sparsity: float = 0.5,
        cell: str = "liquid",
        log_std_bounds: tuple[float, float] = (-5.0, 2.0),
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        n_critics: int = 2,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool = False,
        normalize_images: bool = True,
        normalize_observations: bool = True,
        optimizer_class: type[th.optim.Optimizer] | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        *,
        elapsed_time: ElapsedTime = None,
        uses_masks: bool = False,
        has_cost: bool = False,
    ) -> None:
        given = locals()
        names = list(inspect.signature(MlpLiquidPolicy.__init__).parameters)[1:]
        self._arguments = {name: given[name] for name in names} | {"lr_schedule": self._dummy_schedule}
        if optimizer_class is None:
            optimizer_class = th.optim.AdamW
            optimizer_kwargs = {"weight_decay": WEIGHT_DECAY} | (optimizer_kwargs or {})
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self.default_extractor,
            dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=isinstance(action_space, spaces.Box),
        )
        self.layout = ObservationLayout(observation_space, elapsed_time)
        self.actions = action_type(action_space, _std_bounds(log_std_bounds))
        self.normalizer = Normalizer(self.layout, self._keys_to_standardize(normalize_observations), normalize_images)
        self.uses_masks, self.n_critics = uses_masks, checks.count("n_critics", n_critics, 1, 100)
        self.units = Units(signals=1 + has_cost)

        actor_head, critic_head = _head_widths(net_arch)
        common: dict[str, Any] = dict(
            sparsity=checks.number("sparsity", sparsity, 0, 0.99),
            cell=checks.one_of("cell", cell, CELLS),
            activation=None if activation_fn is nn.ReLU else activation_fn(),
        )
        if common["activation"] is not None and list(common["activation"].parameters()):
            raise ValueError(f"activation_fn={activation_fn.__name__} has weights of its own. Use one without.")
        extractor = self._make_extractor()
        features = sum(self.normalizer.sizes.values()) if extractor is None else extractor.features_dim
        inputs = features + self.actions.n_features
        neurons = checks.count("actor_neurons", actor_neurons, 2, MAX_NEURONS)
        self.actor = Actor(inputs, self.actions.n_actor_outputs, neurons, hidden=actor_head, **common)
        self.critic = Critic(
            inputs,
            features,
            self.actions.n_critic_inputs,
            self.actions.n_critic_outputs,
            heads=self.n_critics * self.units.signals,
            neurons=checks.count("critic_neurons", critic_neurons, 2, MAX_NEURONS),
            hidden=critic_head,
            **common,
        )
        self.share_features_extractor = share_features_extractor
        self.critic_target: Any = copy.deepcopy(self.critic).requires_grad_(False)
        self.critic_target.features_extractor = None  # the target heads read the critic's own memory and features
        self.critic.features_extractor = extractor
        self.actor.features_extractor = extractor if share_features_extractor else self._make_extractor()
        self.averaged_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.state_width = self.actor.n_command + self.actions.n_features
        self._stepper: Stepper | None = None
        vars(self)["actions"] = self.actions  # looking up a submodule takes as long as a layer does
        self._alarm = DroppedStateAlarm()
        self.train(False)

    @property
    def _only_flattens(self) -> bool:
        images = any(part.is_image for part in self.layout.parts.values())
        combines = self.features_extractor_class is CombinedExtractor and not images
        return self.features_extractor_class is FlattenExtractor or (combines and self.normalize_images)

    def _make_extractor(self) -> BaseFeaturesExtractor | None:
        return None if self._only_flattens else self.make_features_extractor()

    def _keys_to_standardize(self, wanted: bool) -> set[str]:
        keys = set()
        for key, part in self.layout.parts.items():
            # An extractor may use integers as indices, and needs the pixels of a picture on one scale.
            as_given = not self._only_flattens and (part.dtype != np.float32 or len(part.shape) == 3)
            if wanted and isinstance(part.space, spaces.Box) and not part.is_image and not as_given:
                keys.add(key)
        return keys

    @property
    def stepper(self) -> Stepper:
        """Steps the averaged actor."""
        if self._stepper is None:
            self._stepper = Stepper(self.averaged_actor, self.normalizer)
        return self._stepper

    def place(self, device: th.device | str) -> Self:
        """``to``, where "auto" takes a GPU only for a feature extractor: the rest is far quicker on the CPU."""
        return self.to("cpu" if device == "auto" and self._only_flattens else get_device(device))

    def tensors(self) -> list[th.Tensor]:
        return [*self.parameters(), *self.buffers()]

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._stepper = None  # the device may change
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_stepper": None}

    def set_training_mode(self, mode: bool) -> None:
        # SB3 calls this at every step, and only feature extractors and activations can have a mode.
        if mode == self.training:
            return
        if not self.stepper.on_numpy:
            self.actor.train(mode)
            self.critic.train(mode)
        self.__dict__["training"] = mode

    def read_masks(self, action_masks: Any, rows: int) -> np.ndarray | None:
        if action_masks is not None:
            return self.actions.read_masks(action_masks, rows)
        if self.uses_masks:
            raise ValueError(
                "This model was trained with action masks, so it needs action_masks=env.action_masks(). "
                "To evaluate it, use evaluate_policy and EvalCallback from sb3_neuroflow.evaluation."
            )
        return None

    def act(
        self, parts: Parts, state: np.ndarray, masks: np.ndarray | None, deterministic: bool, raw: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Env actions and the next state. A state is the command neurons, then the previous action's features."""
        stepper, actions = self.stepper, self.actions
        neurons = stepper.network.n_command
        self.set_training_mode(False)
        outputs, memory = stepper(parts, state[:, neurons:], state[:, :neurons], raw)
        normal = None if deterministic else th.randn(len(state), actions.n_features).numpy()
        stored = actions.choose(outputs, normal, masks)
        return actions.to_env(stored), np.concatenate((memory, actions.features(stored)), 1)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The action, and the state to pass to the next call: a tuple of one (n_envs, state_width) array."""
        parts, batched = self.layout.read(observation, raw=False)
        if self.layout.clock is not None and not self.normalizer.is_wrapped(self.layout.clock[0]):
            self.layout.check(parts)
        rows = len(next(iter(parts.values())))
        self._alarm.observe(state, episode_start)
        before = read_state(
            None if state is None else state[0], read_starts(episode_start, rows), (rows, self.state_width)
        )
        action, after = self.act(parts, before, self.read_masks(action_masks, rows), deterministic, raw=False)
        return action if batched else action.squeeze(0), (after,)

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        raise TypeError("A liquid policy cannot act without its state. Call predict(), or use a controller.")

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self.actions.from_env(action).reshape(np.shape(action))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return dict(self._arguments)

    def save(self, path: str) -> None:
        saved = {"state_dict": self.state_dict(), "data": self._arguments, "format_version": files.FORMAT_VERSION}
        with files.atomic_writer(path) as file:
            th.save(saved, file)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Self:
        with files.reader(path, "pth", "a liquid policy") as file:
            saved = th.load(file, map_location="cpu", weights_only=False)
            files.check_version(saved.get("format_version"))
            policy = cls(**saved["data"])
            policy.load_state_dict(saved["state_dict"])
        return policy.place(device)


class CnnLiquidPolicy(MlpLiquidPolicy):
    """For images: SB3's ``NatureCNN`` in front of each network."""

    default_extractor = NatureCNN


class MultiInputLiquidPolicy(MlpLiquidPolicy):
    """For Dict observations: SB3's ``CombinedExtractor`` in front of each network."""

    default_extractor = CombinedExtractor
