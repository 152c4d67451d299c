"""The half of ``NeuroFlow`` that saves and loads: SB3's methods, on our own files."""

import copy
import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info

from sb3_neuroflow import settings
from sb3_neuroflow.acting.collector import Episodes
from sb3_neuroflow.learning.learner import Learner
from sb3_neuroflow.learning.multiplier import Multiplier
from sb3_neuroflow.learning.rate import FallingRate
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.replay import HindsightBuffer, SequenceReplayBuffer
from sb3_neuroflow.spaces.envs import with_any_bounds
from sb3_neuroflow.storage import archive, files, formats, names, widening
from sb3_neuroflow.storage.stand_ins import ScheduleTable

_TENSORS = ("parameters", "variables")  # a checkpoint's other entries are the model's attributes
_SYSTEM_INFO = "system_info.txt"
_BUFFER_TRAITS = {
    "observation_space": "observation space",
    "action_space": "action space",
    "uses_masks": "use of action masks",
    "has_cost": "use of costs",
}


def _as_data(name: str, value: Any) -> object:
    """An attribute in a form that needs no code to load."""
    if isinstance(value, Multiplier | Episodes):
        return dataclasses.asdict(value) if isinstance(value, Multiplier) else value._asdict()
    if name == "learning_rate" and isinstance(value, FallingRate):
        return None
    if name in settings.SCHEDULES and callable(value) and not isinstance(value, ScheduleTable):
        try:
            return ScheduleTable.of(value)
        except ArithmeticError, ValueError, LookupError:  # it is not defined over the whole run, so it stays code
            pass
    return value


def _from_data(name: str, value: Any) -> object:
    kind = {"cost_multiplier": Multiplier, "_episodes": Episodes}.get(name)
    return kind(**value) if kind and isinstance(value, dict) else value


def policy_of_checkpoint(saved: Mapping[str, Any]) -> MlpLiquidPolicy:
    """The policy alone. Nothing else is read, so a schedule that was saved as code needs no trust."""
    traits = settings.traits_of(saved, saved.get("_hindsight", False))  # the buffer's class may be code
    kind, spaces = saved["policy_class"], {name: saved[name] for name in ("observation_space", "action_space")}
    arguments = spaces | settings.policy_arguments(kind, saved["policy_kwargs"]) | traits._asdict()
    return kind.from_saved(
        {
            "arguments": arguments,
            "weights": saved["parameters"]["policy"],
            "labels": saved.get("_labels", {}),
        }
    )


class PersistentAlgorithm(OffPolicyAlgorithm):
    policy: MlpLiquidPolicy
    replay_buffer: SequenceReplayBuffer

    @abstractmethod
    def _empty_buffer(self) -> SequenceReplayBuffer: ...

    @abstractmethod
    def _current(self) -> tuple[settings.Settings, Learner]:
        """The settings and the learner, after whatever a user has changed has been checked and taken over."""

    @abstractmethod
    def _working(self) -> AbstractContextManager[None]:
        """Around a run: holds Ctrl-C back from half-done work, and limits the threads."""

    @abstractmethod
    def sync_statistics(self) -> None: ...

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer", "ent_coef_optimizer"], []

    def save(
        self, path: files.Target, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model. If that fails or is killed, a file already at ``path`` stays whole."""
        self._current()
        self.sync_statistics()
        state_dicts, variables = self._get_torch_save_params()
        left_out = {*(exclude or ()), *self._excluded_save_params()} - {*(include or ())}
        left_out |= {name.partition(".")[0] for name in (*state_dicts, *variables)}
        attributes = vars(self) | {"_identity": self.policy.identity, "_labels": self.policy.labels}
        attributes["_hindsight"] = self.policy.traits.hindsight
        entries = {name: _as_data(name, value) for name, value in attributes.items() if name not in left_out}
        if clash := [name for name in _TENSORS if name in entries]:
            raise ValueError(
                f"A checkpoint has an entry {clash[0]!r} of its own. Rename that attribute, or exclude it."
            )
        entries |= {
            "parameters": self.get_parameters(),
            "variables": {name: recursive_getattr(self, name) for name in variables},
        }
        with files.atomic_writer(path, ".zip") as file:
            archive.write(file, formats.CHECKPOINT, entries, {_SYSTEM_INFO: get_system_info(print_info=False)[1]})

    @classmethod
    def load(
        cls,
        path: files.Target,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trusted: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load a model as in SB3. ``kwargs`` and ``custom_objects`` replace saved values, which are then not read.

        :param trusted: allow a file that holds code, and so let it run anything
        """
        settings.check_names(kwargs, cls)
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        with files.reader(path, "zip", "a NeuroFlow checkpoint") as file:
            saved = formats.read(file, formats.CHECKPOINT, trusted)
            if print_system_info:
                print("== CURRENT SYSTEM INFO ==", get_system_info(print_info=False)[1], sep="\n")
                print("== SAVED MODEL SYSTEM INFO ==", archive.open_zip(file).read(_SYSTEM_INFO).decode(), sep="\n")
            replaced = {name: value for name, value in (custom_objects or {}).items() if name in saved}
            attributes = cls._read_attributes(saved, replaced, kwargs)
            env = attributes.pop("env", None) if env is None else cls._fit_env(env, attributes, force_reset)
            model = cls(policy=attributes["policy_class"], env=env, device=device, _init_setup_model=False)  # type: ignore[call-arg]
            identity, episodes = attributes.pop("_identity", None), attributes.pop("_episodes", None)
            labels, _ = attributes.pop("_labels", {}), attributes.pop("_hindsight", None)
            vars(model).update(attributes)
            model._setup_model()
            model.policy.labels = labels
            model._replace_parameters(saved["parameters"], exact_match=True)
            model.policy.identity = identity or model.policy.identity
            vars(model).update(_episodes=episodes)  # only now do the networks have the sizes that these memories have
            variables = saved["variables"] or {}
            for name in model._get_torch_save_params()[1]:
                if variables.get(name) is not None:
                    recursive_setattr(model, f"{name}.data", variables[name].to(model.device))
        return model

    @classmethod
    def _read_attributes(
        cls, saved: Mapping[str, Any], replaced: dict[str, Any], given: dict[str, Any]
    ) -> dict[str, Any]:
        if shadowing := [name for name in saved if callable(getattr(cls, name, None))]:
            raise names.UntrustedError(f"a replacement for the method {shadowing[0]}")

        def before(name: str) -> Any:
            return replaced[name] if name in replaced else _from_data(name, saved.get(name))

        if "policy_kwargs" in given and given["policy_kwargs"] != (stored := before("policy_kwargs")):
            raise ValueError(
                f"policy_kwargs cannot change on loading, and the stored ones are {stored}. Leave them out."
            )
        attributes = {name: before(name) for name in saved if name not in (*_TENSORS, *given)} | given
        if (attributes.get("cost_limit") is None) != (saved.get("cost_limit") is None):
            raise ValueError("cost_limit can be changed on loading, but not added or removed: it has its own critics.")
        if settings.key_names("critic_only", attributes.get("critic_only") or ()) != tuple(
            saved.get("critic_only") or ()
        ):
            raise ValueError("critic_only cannot change on loading, since the networks are built for it. Leave it out.")
        if attributes.get("seed") != saved.get("seed"):
            attributes["_rng"] = None  # a new seed means new draws; otherwise the saved stream goes on
        return attributes

    @classmethod
    def _fit_env(cls, env: GymEnv, attributes: dict[str, Any], force_reset: bool) -> GymEnv:
        env = cls._wrap_env(env, attributes.get("verbose", 0))
        if attributes.get("_bounds_unknown"):
            env = with_any_bounds(env, attributes["observation_space"])
        check_for_correct_spaces(env, attributes["observation_space"], attributes["action_space"])
        attributes.pop("env", None)
        attributes["n_envs"] = env.num_envs
        if force_reset:
            attributes["_last_obs"] = None
        return env

    def _replace_parameters(self, parameters: Mapping[str, Any], exact_match: bool) -> None:
        # The policy comes first, since it may have to build its networks and optimisers anew.
        ordered = dict(
            sorted(widening.parameters(self.policy, parameters).items(), key=lambda item: item[0] != "policy")
        )
        super().set_parameters(ordered, exact_match)
        self._current()[1].forget_rates()

    def set_parameters(
        self,
        load_path_or_dict: files.Target | Mapping[str, Any],
        exact_match: bool = True,
        device: th.device | str = "auto",
        *,
        trusted: bool = False,
    ) -> None:
        """Set weights, statistics and optimisers. If they do not fit, the model is left as it was."""
        self._current()
        before, identity = copy.deepcopy(self.get_parameters()), self.policy.identity
        try:
            if isinstance(load_path_or_dict, Mapping):
                # An optimiser would adopt the given tensors, and then change them for both models.
                self._replace_parameters(copy.deepcopy(load_path_or_dict), exact_match)
            else:
                with files.reader(load_path_or_dict, "zip", "NeuroFlow parameters") as file:
                    self._replace_parameters(formats.read(file, formats.CHECKPOINT, trusted)["parameters"], exact_match)
        except Exception:
            self._replace_parameters(before, exact_match=True)
            self.policy.identity = identity
            raise

    def save_replay_buffer(self, path: files.Target) -> None:
        """Save the buffer's filled rows. If that fails or is killed, a file already at ``path`` stays whole."""
        with files.atomic_writer(path, ".pkl") as file:
            archive.write(
                file, formats.BUFFER, {"kind": type(self.replay_buffer), "state": self.replay_buffer.as_saved()}
            )

    def load_replay_buffer(self, path: files.Target, truncate_last_traj: bool = True, *, trusted: bool = False) -> None:
        """Replace the buffer by a saved one, which may come from another number of envs.

        :param truncate_last_traj: has no effect, since the buffer finds its own breaks
        :param trusted: allow a file that holds code, and so let it run anything
        """
        with files.reader(path, "pkl", "this model's replay buffer") as file:
            saved, empty = formats.read(file, formats.BUFFER, trusted), self._empty_buffer()
            try:
                kind = saved["kind"]
            except names.UntrustedError:
                if type(empty) is SequenceReplayBuffer:
                    raise
                kind = type(empty)  # a class with no importable name, which this model has been given again
            buffer = kind.from_saved(saved["state"])
            for name, meaning in _BUFFER_TRAITS.items():
                theirs, ours = getattr(buffer, name), getattr(empty, name)
                if theirs != ours:
                    raise ValueError(
                        f"its {meaning} is {theirs}, and the model's is {ours}. Use this model's own buffer."
                    )
            if isinstance(buffer, HindsightBuffer) != isinstance(empty, HindsightBuffer):
                raise ValueError("only one of it and the model uses hindsight. Use this model's own buffer.")
            buffer.adapt(self.n_envs, empty.capacity)
        buffer.device, self.replay_buffer = self.device, buffer
        self._current()
