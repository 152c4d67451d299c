"""Saving and loading: SB3's formats, written atomically and checked before anything is replaced."""

import copy
import json
import pickle
import zipfile
from collections.abc import Iterable
from typing import Any, Self

import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv

from sb3_neuroflow import files
from sb3_neuroflow.algorithm import arguments
from sb3_neuroflow.replay import SequenceReplayBuffer

VERSION_KEY = "neuroflow_format_version"
_BUFFER_TRAITS = {
    "observation_space": "observation space",
    "action_space": "action space",
    "state_widths": "state widths (actor, critic)",
    "uses_masks": "use of action masks",
    "has_cost": "use of costs",
}


def saved_settings(file: Any) -> dict[str, Any]:
    """An SB3 checkpoint's attributes as JSON, with nothing unpickled."""
    position = file.tell()
    try:
        with zipfile.ZipFile(file) as archive:
            return json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"it is damaged, incomplete or not an SB3 zip ({error}). Use another checkpoint.") from error
    finally:
        file.seek(position)


def _check_is_ours(settings: dict[str, Any]) -> None:
    if VERSION_KEY not in settings:
        module = settings.get("policy_class", {}).get("__module__", "an unknown module")
        raise ValueError(f"another algorithm saved it (its policy is from {module}). Load it with that algorithm.")
    files.check_version(settings[VERSION_KEY])


class PersistentAlgorithm(OffPolicyAlgorithm):
    """The file handling of ``NeuroFlow``."""

    policy: Any
    replay_buffer: Any
    _trainer: Any

    def _empty_buffer(self) -> SequenceReplayBuffer:
        raise NotImplementedError

    def _excluded_save_params(self) -> list[str]:
        ours = ["_trainer", "_collector", "_guard", "_step_in_flight", "_requested_device"]
        return super()._excluded_save_params() + ours

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_trainer": None, "_collector": None}  # they point into this model's own memory

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer", "ent_coef_optimizer"], []

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model as SB3 does. If that fails or is killed, a file already at ``path`` stays whole."""
        self.sync_statistics()
        setattr(self, VERSION_KEY, files.FORMAT_VERSION)
        with files.atomic_writer(path, ".zip") as file:
            super().save(file, exclude, include)

    def sync_statistics(self) -> None:
        """Embed the present statistics of the training env's ``VecNormalize``, if there is one."""
        if getattr(self, "_collector", None) is not None:
            self.policy.normalizer.follow(self._vec_normalize_env)

    @classmethod
    def load(
        cls,
        path: Any,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model as SB3 does. ``kwargs`` replace saved arguments. Only load files that you trust."""
        arguments.check_names(kwargs, cls.__init__)
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        with files.reader(path, "zip", "a NeuroFlow checkpoint") as file:
            settings = saved_settings(file)
            _check_is_ours(settings)
            if (kwargs.get("cost_limit", settings["cost_limit"]) is None) != (settings["cost_limit"] is None):
                raise ValueError(
                    "cost_limit can be changed on loading, but not added or removed: it has its own critics."
                )
            if kwargs.get("seed", settings["seed"]) != settings["seed"]:
                kwargs["_rng"] = None  # a new seed means new draws; otherwise the saved stream goes on
            return super().load(file, env, device, custom_objects, print_system_info, force_reset, **kwargs)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Set weights, statistics and optimisers. If they do not fit, the model is left as it was."""
        before: Any = copy.deepcopy(self.get_parameters())
        self._trainer = None  # the optimisers' tensors are about to be replaced
        try:
            if isinstance(load_path_or_dict, dict):
                # An optimiser would adopt the given tensors, and then change them for both models.
                super().set_parameters(copy.deepcopy(load_path_or_dict), exact_match, device)
            else:
                with files.reader(load_path_or_dict, "zip", "NeuroFlow parameters") as file:
                    _check_is_ours(saved_settings(file))
                    super().set_parameters(file, exact_match, device)
        except Exception:
            super().set_parameters(before)
            raise
        if not th.equal(before["policy"]["critic.mask"], self.policy.critic.mask):
            self.replay_buffer.owner = ""  # these are other networks, so the stored states must be computed afresh

    def save_replay_buffer(self, path: Any) -> None:
        """Save the buffer's filled rows. If that fails or is killed, a file already at ``path`` stays whole."""
        with files.atomic_writer(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Replace the buffer by a saved one, which may come from another number of envs.

        :param truncate_last_traj: has no effect, since the buffer finds its own breaks
        """
        with files.reader(path, "pkl", "this model's replay buffer") as file:
            buffer = pickle.load(file)
            if not isinstance(buffer, SequenceReplayBuffer):
                raise ValueError(
                    f"it holds a {type(buffer).__name__}, which has no hidden states. "
                    "Pass its steps, in order, to model.replay_buffer.add()."
                )
            empty = self._empty_buffer()
            for name, meaning in _BUFFER_TRAITS.items():
                theirs, ours = getattr(buffer, name), getattr(empty, name)
                if theirs != ours:
                    raise ValueError(
                        f"its {meaning} is {theirs}, and the model's is {ours}. Use this model's own buffer."
                    )
            buffer.adapt(self.n_envs, empty.capacity)
        buffer.device, self.replay_buffer = self.device, buffer
