"""Tuples and nested Dicts. Inside the package each is a flat Dict, whose keys are paths such as "arm.0"."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces


def leaves(value: Any, path: str = "") -> dict[str, Any]:
    """The members of a space or of an observation, by their paths."""
    if isinstance(value, Mapping):
        members = list(value.items())
    elif isinstance(value, tuple | spaces.Tuple):
        members = list(enumerate(value))
    else:
        return {path: value}
    found = [leaf for key, x in members for leaf in leaves(x, f"{path}.{key}" if path else str(key)).items()]
    if len(flat := dict(found)) < len(found):
        raise ValueError(f"Two members of the observation have the same path, among {list(flat)}. Rename a key.")
    return flat


def by_key(observations: Any) -> Any:
    """Several observations as a flat dict, whether they come as one of arrays or as a list of steps."""
    is_steps = isinstance(observations, list) or (
        isinstance(observations, tuple) and all(isinstance(step, Mapping) for step in observations)
    )
    if not is_steps:
        return leaves(observations) if isinstance(observations, Mapping | tuple) else observations
    steps = [leaves(step) for step in observations]
    return {key: [step[key] for step in steps] for key in (steps[0] if steps else ())}


def is_nested(space: spaces.Space) -> bool:
    members = space.values() if isinstance(space, spaces.Dict) else [space] * isinstance(space, spaces.Tuple)
    return any(isinstance(member, spaces.Dict | spaces.Tuple) for member in members)


def flat_space(space: spaces.Space) -> spaces.Space:
    return spaces.Dict(list(leaves(space).items())) if is_nested(space) else space
