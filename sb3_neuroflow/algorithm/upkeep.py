"""Keeping the model's statistics and the buffer's stored states up to date with the experience."""

from typing import Any

import numpy as np
import torch as th
from torch.utils._pytree import tree_map_only

from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.unrolled import Unrolled
from sb3_neuroflow.replay.buffer import SequenceReplayBuffer
from sb3_neuroflow.replay.sequences import Walk

_VALUES_PER_PASS = 2_000_000  # bounds the memory that one pass over the buffer takes
_STEPS_PER_PASS = 64


def to_tensors(arrays: Any, device: th.device) -> Any:
    return tree_map_only(np.ndarray, lambda array: th.from_numpy(array).to(device), arrays)


def _rows_per_pass(policy: MlpLiquidPolicy) -> int:
    return max(_VALUES_PER_PASS // (sum(policy.normalizer.sizes.values()) + 8 * policy.critic.n_command), 1)


def fit_statistics(policy: MlpLiquidPolicy, buffer: SequenceReplayBuffer, temperature_has_units: bool) -> list[float]:
    """Add the steps that the statistics have not seen, and keep the critics' values true as the scale moves.

    Returns the factor by which each signal's values changed in the critics' own units.
    """
    rows, size = buffer.sequences.latest(buffer.unfitted), _rows_per_pass(policy)
    buffer.unfitted, signals = 0, []
    for start in range(0, len(rows), size):
        parts, chunk = buffer.raw_steps(rows[start : start + size], policy.normalizer.standardized)
        policy.normalizer.fit(parts)
        signals.append(chunk)
    factors = policy.units.fit(np.concatenate(signals), temperature_has_units)
    for critic in (policy.critic, policy.critic_target):
        critic.scale_outputs(factors.repeat_interleave(policy.n_critics))
    return factors.tolist()


@th.no_grad()
def replay_states(
    policy: MlpLiquidPolicy, buffer: SequenceReplayBuffer, starts: np.ndarray, length: int
) -> tuple[np.ndarray, Walk]:
    """Both networks' states after each row of the windows at ``starts``, (length, windows, width)."""
    windows, walk = buffer.windows(starts, length)
    windows = to_tensors(windows, policy.device)
    previous = policy.actions.features(windows.actions[:-1])
    batch = Unrolled(policy, windows.observations, previous, windows.has_past, windows.states[0])
    networks = (policy.actor, batch.actor_state), (policy.critic, batch.critic_state)
    states = [batch.run(network, network.weights(), state)[2] for network, state in networks]
    return th.cat(states, 1).view(length, len(starts), -1).cpu().numpy(), walk


def compute_stale_states(policy: MlpLiquidPolicy, buffer: SequenceReplayBuffer) -> None:
    """Run the networks from the first stale row of each sequence to its end."""
    stale = np.unique(np.concatenate(buffer.stale))
    successors = buffer.sequences.steps["next"][stale, 0]
    waiting = np.setdiff1d(stale, successors[successors % 2 == 0] // 2)
    length = min(_STEPS_PER_PASS, 1 + max(len(stale) // max(len(waiting), 1), 2))
    width = max(_rows_per_pass(policy) // length, 1)
    while len(waiting):
        states, walk = replay_states(policy, buffer, waiting[:width], length)
        buffer.write_states(walk, states)
        waiting = np.concatenate((walk.rows[-1, ~walk.is_end.any(0)], waiting[width:]))
    buffer.stale = []
