"""The SB3 policy that holds the networks, their statistics and their optimisers."""

import copy
import inspect
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from sb3_neuroflow import checks
from sb3_neuroflow.arrays import Array, device_of, to_numpy
from sb3_neuroflow.networks import options, placement
from sb3_neuroflow.networks.actor import Actor, AveragedActor, learned_tensors
from sb3_neuroflow.networks.averaging import EditDetector
from sb3_neuroflow.networks.cells import CELLS
from sb3_neuroflow.networks.contract import DroppedStateAlarm, read_starts, read_state
from sb3_neuroflow.networks.critic import Critic
from sb3_neuroflow.networks.inputs import Sight, inputs_of
from sb3_neuroflow.networks.network import Core, LiquidNetwork, refuse_stateless_call
from sb3_neuroflow.networks.state import State, StateLayout
from sb3_neuroflow.networks.stepper import Stepper
from sb3_neuroflow.networks.units import Units
from sb3_neuroflow.networks.wiring import layer_sizes
from sb3_neuroflow.spaces import action_type
from sb3_neuroflow.spaces.continuous import SquashedGaussian
from sb3_neuroflow.spaces.normalizer import Normalizer
from sb3_neuroflow.spaces.observations import (
    ACHIEVED,
    DESIRED,
    ElapsedTime,
    Observation,
    ObservationLayout,
    Parts,
    count_rows,
    key_order,
    split_space,
)
from sb3_neuroflow.spaces.team import AGENT
from sb3_neuroflow.storage import archive, files, formats, widening
from sb3_neuroflow.watch import Derived, Snapshot, Watch, members_of

# Without it the memory learns to tell the few early episodes apart, and not the task. Symbols make that easier.
WEIGHT_DECAY, WEIGHT_DECAY_ON_SYMBOLS = 0.1, 0.2


class Traits(NamedTuple):
    """What a policy is built for, besides the spaces."""

    elapsed_time: ElapsedTime
    uses_masks: bool
    has_cost: bool
    critic_only: tuple[str, ...]
    hindsight: bool


class MlpLiquidPolicy(BasePolicy):
    """A liquid actor and a liquid critic. ``docs/parameters.md`` describes the arguments.

    ``actor`` is trained and collects experience. ``averaged_actor`` is a running average of its weights, which is
    steadier; ``predict``, controllers and exports use that one. It starts again from any weights that you give
    the actor.
    """

    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor
    usual_errors: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        actor_neurons: int | None = None,
        critic_neurons: int | None = None,
        sparsity: float = 0.5,
        cell: str = "liquid",
        log_std_bounds: tuple[float, float] = (-5.0, 2.0),
        net_arch: options.NetArch = None,
        activation_fn: Callable[[], nn.Module] = nn.ReLU,
        n_critics: int = 2,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool | None = None,
        normalize_images: bool = True,
        normalize_observations: bool = True,
        optimizer_class: type[th.optim.Optimizer] | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        integral_action: bool = False,
        *,
        elapsed_time: ElapsedTime = None,
        uses_masks: bool = False,
        has_cost: bool = False,
        critic_only: Sequence[str] = (),
        hindsight: bool = False,
    ) -> None:
        given = locals()
        arguments = {name: given[name] for name in list(inspect.signature(MlpLiquidPolicy.__init__).parameters)[1:]}
        del arguments["lr_schedule"]  # the rate is the model's
        arguments["features_extractor_class"] = (
            features_extractor_class or self.default_extractor
        )  # any class can load it
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self.default_extractor,
            dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class or th.optim.AdamW,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=isinstance(action_space, spaces.Box),
        )
        self._arguments, self.traits = (
            arguments,
            Traits(elapsed_time, uses_masks, has_cost, tuple(critic_only), hindsight),
        )
        self.actions = action_type(action_space)
        self.distribution = self.actions.distribution(options.std_bounds(log_std_bounds))
        self.n_critics = checks.count("n_critics", n_critics, 1, 100)
        self._alarm = DroppedStateAlarm()
        self.labels: dict[str, Any] = {}  # what exports need besides: the signals' names, and a team's spaces
        self._build()
        if optimizer_class is None:
            decay = WEIGHT_DECAY_ON_SYMBOLS if self.sight is Sight.SYMBOLS else WEIGHT_DECAY
            # An extractor's many weights are stepped by torch, whose fused form takes a fifth of the time.
            fused = (
                {"fused": True} if self.sight is Sight.EXTRACTED and not self.optimizer_kwargs.get("foreach") else {}
            )
            self.optimizer_kwargs = {"weight_decay": decay} | fused | self.optimizer_kwargs

    @options.float32_by_default()
    def _build(self, usual: options.Sizes | None = None) -> None:
        given, actions = self._arguments, self.actions
        shown, hidden = split_space(self.observation_space, self.traits.critic_only)
        self.layout = ObservationLayout(shown, self.traits.elapsed_time)  # what acting needs
        self.full_layout = ObservationLayout(self.observation_space, self.traits.elapsed_time)
        if len(self.full_layout.parts) > 1:  # weights that come from elsewhere must say which key each input belongs to
            self.register_buffer("key_order", th.tensor(key_order(self.observation_space), dtype=th.float32))
        standardized = self._keys_to_standardize()
        changing = [key for key in self.layout.parts if key in standardized and self._only_flattens]
        self.normalizer = Normalizer(self.layout, standardized, changing, self.normalize_images)
        n_hidden = 0
        if hidden is not None:
            boxes = {key for key, x in hidden.items() if isinstance(x, spaces.Box) and given["normalize_observations"]}
            self.normalizer.hidden = Normalizer(ObservationLayout(hidden), boxes, [], False)
            n_hidden = sum(self.normalizer.hidden.sizes.values())

        signals, changes = 1 + self.traits.has_cost, self.normalizer.n_changing
        sparsity = checks.number("sparsity", given["sparsity"], 0, 0.99)
        cell, activation = checks.one_of("cell", given["cell"], CELLS), options.activation(given["activation_fn"])
        extractor = self._make_extractor()
        features = sum(self.normalizer.sizes.values()) if extractor is None else extractor.features_dim
        usual = usual or options.usual_sizes(features + n_hidden + actions.n_features, extractor is not None)
        self.register_buffer("usual_sizes", usual.as_tensor())  # so that the weights load whatever is usual then
        self.sizes = sizes = self._sizes_with(usual)
        self.n_features, self._usual, self.share_features_extractor = features, usual, sizes.shared_extractor
        self.sight = (
            Sight.EXTRACTED if extractor is not None else Sight.READINGS if self._reads_numbers else Sight.SYMBOLS
        )
        core = Core(
            inputs=features + actions.n_features + changes + 1,
            features=features,
            neurons=sizes.actor_neurons,
            sparsity=sparsity,
            cell=cell,
            activation=activation,
            normalized=sizes.normalized,
            actions=actions.n_features,
            foreseen=features + signals + 1 if extractor is None else 0,
            outcomes=signals + 1,
            levels=actions.size if given["integral_action"] and self.squash_output else 0,
        )
        if self.traits.hindsight and extractor is None:
            self.normalizer.relative_goal = ACHIEVED in self.layout.parts
            core = core._replace(unwired=inputs_of(self.normalizer, DESIRED, actions.n_features))
        self.actor = Actor(core, sizes.motor_neurons, sizes.actor_head, self.distribution.n_outputs)
        memory = layer_sizes(sizes.critic_neurons)[1] if sizes.critic_neurons else self.actor.n_command
        core = core._replace(neurons=sizes.critic_neurons, levels=0, features=features + n_hidden)
        self.critic = Critic(core, memory, actions, self.n_critics * signals, sizes.critic_head)
        # The target has no extractor, since its heads read the critic's own memory and features.
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.critic.features_extractor = extractor
        self.actor.features_extractor = extractor if self.share_features_extractor else self._make_extractor()
        self.averaged_actor = AveragedActor(self.actor)
        self.units = Units(signals, centred=self.sight is not Sight.SYMBOLS)
        if core.foreseen:  # for each feature that is predicted: the mean squared error, and how often it is zero
            self.register_buffer("usual_errors", th.zeros(2, features))
        self.state_layout = StateLayout(self.actor.n_command, actions.n_features, changes + 1, self.critic.n_command)
        self.acting_layout, self.asking_layout = (self.state_layout._replace(critic=n) for n in (0, memory))
        self.identity = secrets.token_hex(8)  # tells the states that these networks stored from any others
        self._edits = EditDetector(self.actor, self.averaged_actor)
        self._actor_stepper = Derived(MlpLiquidPolicy._make_actor_stepper)
        self._critic_stepper = Derived(MlpLiquidPolicy._make_critic_stepper)
        self.train(False)

    def _sizes_with(self, usual: options.Sizes) -> options.Sizes:
        given = self._arguments
        return options.sizes(
            given["actor_neurons"], given["critic_neurons"], given["net_arch"], given["share_features_extractor"], usual
        )

    @property
    def _reads_numbers(self) -> bool:
        return any(part.dtype == np.float32 or part.is_image for part in self.layout.parts.values())

    @property
    def _only_flattens(self) -> bool:
        images = any(part.is_image for part in self.layout.parts.values())
        combines = self.features_extractor_class is CombinedExtractor and not images
        return self.features_extractor_class is FlattenExtractor or (combines and self.normalize_images)

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return self.features_extractor_class(self.layout.space, **self.features_extractor_kwargs)

    def _make_extractor(self) -> BaseFeaturesExtractor | None:
        return None if self._only_flattens else self.make_features_extractor()

    def _keys_to_standardize(self) -> set[str]:
        keys, wanted = set(), self._arguments["normalize_observations"]
        for key, part in self.layout.parts.items():
            # An extractor may use integers as indices, and needs the pixels of a picture on one scale.
            as_given = not self._only_flattens and (part.dtype != np.float32 or len(part.shape) == 3)
            if wanted and isinstance(part.space, spaces.Box) and not part.is_image and not as_given:
                keys.add(key)
        return keys

    def make_optimizers(self, learning_rate: float) -> None:
        """Give each network that lacks one an optimiser. A policy that only acts never pays for them."""
        own = [self.actor.flat] if self.share_features_extractor else self.actor.parameters()
        for network, parameters in ((self.actor, own), (self.critic, self.critic.parameters())):
            if not hasattr(network, "optimizer"):
                network.optimizer = self.optimizer_class(parameters, lr=learning_rate, **self.optimizer_kwargs)  # type: ignore[call-arg]
        if not hasattr(self.units, "optimizer"):
            self.units.optimizer = th.optim.Adam([self.units.log_temperature], lr=learning_rate)

    @property
    def extractor_device(self) -> th.device:
        """``device`` is that of the liquid networks."""
        return device_of(self.critic.features_extractor) or self.device

    def set_training_mode(self, mode: bool) -> None:
        # SB3 calls this at every step, and only feature extractors and activations can have a mode.
        vars(self)["training"] = mode
        for network in (self._modules["actor"], self._modules["critic"]):
            if network is not None and network._modules and network.training != mode:
                network.train(mode)

    def rememberers(self, state: State[Array]) -> list[tuple[LiquidNetwork, Array]]:
        """Each network that has a memory, with its part of a state."""
        return [(self.actor, state.actor), (self.critic, state.critic)][: 1 + bool(self.state_layout.critic)]

    # Acting

    def _make_actor_stepper(self) -> tuple[Stepper, Watch]:
        self.actor.check()
        self._edits.follow(self.actor, self.averaged_actor)
        watched = members_of(self, self.normalizer, *self.actor.modules(), *self.averaged_actor.modules())
        return Stepper(self.actor, self.normalizer, self.averaged_actor), Watch(watched)

    def _make_critic_stepper(self) -> tuple[Stepper, Watch]:
        self.critic.check()
        network = self.critic if self.critic.n_command else self.actor
        return Stepper(network, self.normalizer), Watch(
            members_of(self, self.normalizer, *network.modules(), self.critic)
        )

    def actor_stepper(self) -> Stepper:
        """Steps the averaged actor, which this call brings up to date with any edit of the actor."""
        stepper = self._actor_stepper.of(self)
        return self._actor_stepper.of(self) if self._edits.pass_edits_on() else stepper

    def critic_stepper(self) -> Stepper:
        """Steps the memory that the critic reads: its own, or that of the actor that trains, and not its average's."""
        return self._critic_stepper.of(self)

    def accept_actor(self) -> None:
        """Declare that the average has taken the actor's present weights into account."""
        self._actor_stepper.of(self)
        self._edits.accept()

    def reset_noise(self, batch_size: int = 1) -> None:
        self.actor.reset_noise(batch_size)

    @th.no_grad()
    def start_noise_at(self, log_std: float) -> None:
        """Give a new actor this standard deviation, or the nearest within ``log_std_bounds``."""
        assert isinstance(self.distribution, SquashedGaussian)
        bias = self.actor.unpack(self.actor.flat)[f"dense{len(self.sizes.actor_head)}_bias"]
        bias[:, self.actions.size :] = self.distribution.output_for(log_std)

    def read_masks(self, action_masks: ArrayLike | None, parts: Mapping[str, Array]) -> np.ndarray | None:
        if action_masks is not None:
            return self.actions.read_masks(action_masks, count_rows(parts))
        if (choices := self.labels.get("agent_choices")) is not None:
            return choices[to_numpy(parts[AGENT])[:, 0]]
        if self.traits.uses_masks:
            raise ValueError(
                "This model was trained with action masks, so it needs action_masks=env.action_masks(). "
                "To evaluate it, use evaluate_policy and EvalCallback from sb3_neuroflow.evaluation."
            )
        return None

    def act(
        self, parts: Parts, state: State[np.ndarray], masks: np.ndarray | None, deterministic: bool, raw: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Env actions and the next state, flat. The critic steps too if the state holds its memory."""
        actions, critic = self.actions, state.critic
        outputs, command, trail = self.actor_stepper()(parts, (state.actor, state.previous_action, state.trail), raw)
        if critic.size:
            critic = self.critic_stepper()(parts, (critic, state.previous_action, state.trail), raw)[1]
        normal = None if deterministic else th.randn(len(command), actions.n_features, dtype=th.float32).numpy()
        stored = self.distribution.choose(outputs, normal, masks)
        return actions.to_env(stored), State(command, actions.features(stored), trail, critic).flat()

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The action, and the state to pass to the next call: a tuple of one (n_envs, width) array."""
        layout, states = self.layout, self.acting_layout
        parts, batched = layout.read(observation, raw=False)
        if layout.clock is not None and not self.normalizer.is_wrapped(layout.clock[0]):
            layout.check(parts)
        rows = count_rows(parts)
        self._alarm.observe(state, episode_start)
        flat = read_state(None if state is None else state[0], read_starts(episode_start, rows), (rows, sum(states)))
        action, after = self.act(parts, states.split(flat), self.read_masks(action_masks, parts), deterministic, False)
        return action if batched else action.squeeze(0), (after,)

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        refuse_stateless_call("A liquid policy")

    _predict = forward

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self.actions.from_env(action).reshape(np.shape(action))

    # Weights in and out

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.actor_stepper()
        return super().state_dict(*args, **kwargs)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Around a load of the whole policy. If that brings an average of its own, the new actor is no edit."""
        self.actor_stepper()
        average, wiring = Snapshot(learned_tensors(self.averaged_actor)), self.critic.mask.clone()
        try:
            yield
        finally:
            average.follow(learned_tensors(self.averaged_actor))
            if average.differs():
                self.accept_actor()
            if not th.equal(wiring, self.critic.mask.to(wiring)):
                self.identity = secrets.token_hex(8)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """As in torch. The weights decide the order of a Dict's keys, and any sizes that were left open."""
        usual = options.Sizes.from_tensor(state_dict.get("usual_sizes"))
        before = {name: copy.copy(x) if isinstance(x, dict) else x for name, x in vars(self).items()}
        try:
            self.rebuild_for(state_dict.get("key_order"), usual or self._usual)
            with self._loading():
                return super().load_state_dict(state_dict, strict, assign)
        except RuntimeError:  # they do not fit after all, so networks that were built for them are dropped
            if self.actor is not before["_modules"]["actor"]:
                vars(self).update(before)
            raise

    def rebuild_for(self, key_order: th.Tensor | None, usual: options.Sizes) -> None:
        """Build the networks again, if weights that come with this order of keys and these usual sizes need it."""
        space, reordered = self.observation_space, False
        if key_order is not None and isinstance(space, spaces.Dict) and len(key_order) == len(space):
            keys = [sorted(space)[rank] for rank in key_order.argsort().argsort()]
            if reordered := keys != list(space):  # an extractor's layers follow the order of its space
                space = spaces.Dict([(key, space[key]) for key in keys])
        if not reordered and self._sizes_with(usual) == self.sizes:
            return
        device, extractor_device = self.device, self.extractor_device
        optimizer = getattr(self.actor, "optimizer", None)
        self.observation_space = self._arguments["observation_space"] = space
        with th.random.fork_rng([]):
            self._build(usual)
        placement.move_extractors(self.to(device), extractor_device)
        if optimizer is not None:
            self.make_optimizers(optimizer.param_groups[0]["lr"])

    def parameters_to_vector(self) -> np.ndarray:
        """SB3's own needs all parameters on one device, as does its ``load_from_vector``."""
        self.actor_stepper()
        return np.concatenate([to_numpy(x).ravel() for x in self.parameters()])

    @th.no_grad()
    def load_from_vector(self, vector: np.ndarray) -> None:
        pieces = th.tensor(vector).split([x.numel() for x in self.parameters()])
        with self._loading():
            for parameter, piece in zip(self.parameters(), pieces, strict=True):
                parameter.copy_(piece.view_as(parameter))

    def __getstate__(self) -> dict[str, object]:
        self.actor_stepper()
        return {name: value for name, value in super().__getstate__().items() if name != "_edits"}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._edits = EditDetector(self.actor, self.averaged_actor)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return self._arguments | {"lr_schedule": self._dummy_schedule}

    def as_saved(self) -> dict[str, object]:
        return {"arguments": self._arguments, "weights": self.state_dict(), "labels": self.labels}

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Self:
        policy = cls(lr_schedule=cls._dummy_schedule, **saved["arguments"])
        policy.load_state_dict(widening.weights(policy, saved["weights"]))
        policy.labels = saved.get("labels", {})
        return policy

    def save(self, path: files.Target) -> None:
        """Save the policy alone. If that fails or is killed, a file already at ``path`` stays whole."""
        with files.atomic_writer(path) as file:
            archive.write(file, formats.POLICY, self.as_saved())

    @classmethod
    def load(cls, path: files.Target, device: th.device | str = "auto", *, trusted: bool = False) -> Self:
        """Load what ``save`` wrote. A file that holds code is refused unless it is ``trusted``."""
        with files.reader(path, "pth", "a liquid policy") as file:
            policy = cls.from_saved(formats.read(file, formats.POLICY, trusted))
        placement.place(policy, device)
        return policy


class CnnLiquidPolicy(MlpLiquidPolicy):
    """For images: SB3's ``NatureCNN`` in front of the networks."""

    default_extractor = NatureCNN


class MultiInputLiquidPolicy(MlpLiquidPolicy):
    """For Dict observations: SB3's ``CombinedExtractor`` in front of the networks."""

    default_extractor = CombinedExtractor
