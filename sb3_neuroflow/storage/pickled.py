"""Files that hold pickles: our own of format 1, which are migrated here, and those of SB3 itself."""

import base64
import io
import json
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow.spaces import action_type
from sb3_neuroflow.spaces.discrete import branches_of
from sb3_neuroflow.spaces.observations import key_order
from sb3_neuroflow.storage import archive, names, pickles
from sb3_neuroflow.storage.widening import NarrowWeights

_ENSEMBLE_MANIFEST = "ensemble.json"
_MOVED = {f"sb3_neuroflow.policies.liquid_policy:{name}": name for name in names.OURS if name.endswith("Policy")}
_MOVED["sb3_neuroflow.replay.buffer:SequenceReplayBuffer"] = "SequenceReplayBuffer"
_EPISODE_FIELDS = ("parts", "masks", "memories", "previous_action", "has_past", "cost", "in_burst")
_GONE = {
    "sb3_neuroflow.algorithm.collector:Episodes": lambda *fields, **_: dict(
        zip(_EPISODE_FIELDS, fields, strict=True), earlier=fields[0]
    ),
    **dict.fromkeys(
        (
            f"sb3_neuroflow.{name}"
            for name in ("learning.constraint:Multiplier", "replay.sequences:Sequences", "replay.table:Table")
        ),
        lambda state, items: state,
    ),
}


def _reader(trusted: bool) -> pickles.Reader:
    return pickles.Reader(trusted, _MOVED, _GONE)


def sb3_attributes(zipped: zipfile.ZipFile, trusted: bool) -> archive.Entries:
    """The attributes of a model that SB3's ``save`` wrote."""

    def decode(value: object) -> object:
        if isinstance(value, dict) and ":serialized:" in value:
            return _reader(trusted).read(io.BytesIO(base64.b64decode(value[":serialized:"])))
        return value

    document = archive.document_of(zipped)
    if "policy_class" not in document:
        raise ValueError("it is not a checkpoint. If it is a policy or an ensemble, load it as that.")
    return archive.Entries(document, decode)


def sb3_tensors(zipped: zipfile.ZipFile, name: str) -> dict[str, Any]:
    with zipped.open(f"{name}.pth") as member:
        return th.load(member, map_location="cpu", weights_only=True)


def read_vec_normalize(file: IO[bytes], trusted: bool) -> VecNormalize | None:
    wrapper = _reader(trusted).read(file)
    if not isinstance(wrapper, VecNormalize | None):
        raise ValueError(f"it holds a {type(wrapper).__name__}.")
    return wrapper


# Migrations from format 1. Each returns the entries that the present format would hold.


def _weights(old: Mapping[str, th.Tensor], space: spaces.Space) -> NarrowWeights:
    weights = {name: x for name, x in old.items() if name not in ("averaged_actor.mask", "averaged_actor.offset")}
    order = key_order(space)
    return NarrowWeights(weights | {"key_order": th.tensor(order, dtype=th.float32)} if len(order) > 1 else weights)


def _entropy_target(given: str | float, space: spaces.Space) -> str | float:
    if given != "auto":
        return given
    if isinstance(space, spaces.Box):
        return -float((space.high > space.low).sum())
    return 0.3 * float(np.log(branches_of(space)[0]).sum())


def checkpoint(zipped: zipfile.ZipFile, trusted: bool) -> archive.Entries:
    old = sb3_attributes(zipped, trusted)
    if archive.VERSION_KEY not in old:
        module = archive.document_of(zipped)["policy_class"].get("__module__", "an unknown module")
        raise ValueError(f"another algorithm saved it (its policy is from {module}). Load it with that algorithm.")

    def parameters() -> dict[str, Any]:
        members = [name.removesuffix(".pth") for name in zipped.namelist() if name.endswith(".pth")]
        found = {name: sb3_tensors(zipped, name) for name in members if name != "pytorch_variables"}
        return found | {"policy": _weights(found["policy"], old["observation_space"])}

    dropped = (archive.VERSION_KEY, "lr_schedule", "_target_entropy", "_updates_at_last_control")
    makers: dict[str, Callable[[], object]] = {
        name: partial(old.__getitem__, name) for name in old if name not in dropped
    }
    if "cost_multiplier" in old:
        makers["cost_multiplier"] = lambda: (
            old["cost_multiplier"] | {"updates_seen": old.get("_updates_at_last_control", 0)}
        )
    # What these two meant when they were left open.
    makers["n_steps"] = lambda: old["n_steps"] or (1 if isinstance(old["action_space"], spaces.Box) else 6)
    makers["target_entropy"] = lambda: _entropy_target(old["target_entropy"], old["action_space"])
    makers["critic_only"] = tuple  # whatever an env may now ask for
    makers["_episodes_step"] = partial(old.get, "num_timesteps", 0)
    makers["parameters"], makers["variables"] = parameters, partial(sb3_tensors, zipped, "pytorch_variables")
    return archive.Entries(makers, lambda make: make())


def policy(zipped: zipfile.ZipFile, trusted: bool) -> dict[str, Any]:
    if not any(name.endswith("/data.pkl") for name in zipped.namelist()):
        raise ValueError("it is not a saved policy. If it is a checkpoint or an ensemble, load it as that.")

    def without_schedule(saved: dict[str, Any]) -> dict[str, Any]:
        return saved | {"data": {name: x for name, x in saved["data"].items() if name != "lr_schedule"}}

    saved = _reader(trusted).read_torch(zipped, without_schedule)
    if "format_version" not in saved:
        raise ValueError("another algorithm saved it. Load it with that algorithm's policy class.")
    arguments, space = saved["data"], saved["data"]["observation_space"]
    if arguments["features_extractor_class"] is None and any(
        "features_extractor" in name for name in saved["state_dict"]
    ):
        # It was the default of the policy's class, which format 1 did not record.
        arguments["features_extractor_class"] = CombinedExtractor if isinstance(space, spaces.Dict) else NatureCNN
    return {"arguments": arguments, "weights": _weights(saved["state_dict"], space)}


def buffer(file: IO[bytes], trusted: bool) -> dict[str, Any]:
    def class_and_state(saved: Any) -> tuple[object, object]:
        if isinstance(saved, pickles.Record):
            names.find_class(saved.reference, False, (BaseBuffer,))
            return type(saved), saved.state
        if not isinstance(saved, BaseBuffer):
            return saved, None
        return type(saved), vars(saved)

    kind, state = _reader(trusted).read(file, class_and_state)
    if not (state and "format_version" in state):
        raise ValueError(
            f"it holds a {getattr(kind, '__name__', type(kind).__name__)}, which has no hidden states. "
            "Pass its steps, in order, to model.replay_buffer.add()."
        )
    old = state.pop("sequences")
    steps = old["steps"]["columns"]
    steps["done"] = steps["done"].astype(np.float32)
    steps["timeout"], steps["memories"] = steps["done"] * steps.pop("survives"), steps.pop("states")
    steps["previous_action"][~steps["has_past"]] = action_type(state["action_space"]).nothing
    rows, successors = np.arange(len(steps["next"]), dtype=np.int32), steps["next"][:, 0]
    steps["before"] = rows.copy()
    steps["before"][successors[successors % 2 == 0] // 2] = rows[successors % 2 == 0]
    sequences = old | {
        "steps": steps,
        "kept": 0,
        "ends": old["ends"]["columns"],
        "free_ends": np.array(old["_free_ends"], np.int64),
    }
    return {
        "kind": kind,
        "state": {name: x for name, x in state.items() if name not in ("format_version", "device")}
        | {"sequences": sequences, "unfitted_logs": 0},
    }


def is_ensemble(zipped: zipfile.ZipFile) -> bool:
    return _ENSEMBLE_MANIFEST in zipped.namelist()


def foreign_member(zipped: zipfile.ZipFile, trusted: bool) -> dict[str, Any]:
    """What rebuilds the policy of any SB3 checkpoint. Schedules and the like are never read."""
    saved = sb3_attributes(zipped, trusted)
    needed = ("policy_class", "policy_kwargs", "observation_space", "action_space")
    # Only under VecNormalize does an on-policy model keep an original observation.
    normalized = "buffer_size" not in saved and archive.document_of(zipped).get("_last_original_obs") is not None
    extras = dict(
        use_sde=saved.get("use_sde", False), weights=sb3_tensors(zipped, "policy"), needs_statistics=normalized
    )
    return {name: saved[name] for name in needed} | extras


def ensemble(zipped: zipfile.ZipFile, trusted: bool) -> dict[str, Any]:
    manifest, members = json.loads(zipped.read(_ENSEMBLE_MANIFEST)), []
    for member in manifest["members"]:
        model, *statistics = (io.BytesIO(zipped.read(name)) for name in member["files"])
        if member["kind"] == "neuroflow":
            members.append(dict(name=member["name"], liquid=policy(archive.open_zip(model), trusted)))
        else:
            wrapper = read_vec_normalize(statistics[0], trusted)
            members.append(
                dict(name=member["name"], foreign=foreign_member(archive.open_zip(model), trusted), statistics=wrapper)
            )
    return {"members": members, "options": manifest["options"]}
