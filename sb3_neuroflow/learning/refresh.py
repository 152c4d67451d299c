"""Bringing the model's statistics and the buffer's stored states up to date with the experience."""

import numpy as np
import torch as th

from sb3_neuroflow.arrays import to_numpy, to_tensor
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.networks.unrolled import Unrolled
from sb3_neuroflow.replay.buffer import SequenceReplayBuffer
from sb3_neuroflow.replay.sequences import Walk
from sb3_neuroflow.replay.windows import Windows

_VALUES_PER_PASS = 2_000_000  # bounds the memory that one pass over the buffer takes
_STEPS_PER_PASS = 64


def _rows_per_pass(policy: MlpLiquidPolicy) -> int:
    return max(_VALUES_PER_PASS // (sum(policy.normalizer.sizes.values()) + 8 * sum(policy.state_layout)), 1)


def fit_statistics(policy: MlpLiquidPolicy, buffer: SequenceReplayBuffer, temperature_has_units: bool) -> list[float]:
    """Add the steps that the statistics have not seen, and keep the critics' values true as the scale moves.

    Returns the factor by which each signal's values changed in the critics' own units.
    """
    rows, size, normalizer = buffer.take_unfitted(), _rows_per_pass(policy), policy.normalizer
    for chunk in np.array_split(rows, -(-len(rows) // size)):
        earlier = buffer.sequences.earlier(chunk)
        after, before = (buffer.raw_parts(x[earlier != chunk], normalizer.changing) for x in (chunk, earlier))
        changes = {key: np.subtract(after[key], before[key], dtype=np.float64) for key in after}
        normalizer.fit(buffer.raw_parts(chunk, normalizer.fitted_keys, imagined=True), changes)
    factors = policy.units.fit(*buffer.outcomes(rows), temperature_has_units)
    for critic in (policy.critic, policy.critic_target):
        critic.scale_outputs(factors.repeat_interleave(policy.n_critics))
    return factors.tolist()


@th.no_grad()
def replay_memories(
    policy: MlpLiquidPolicy, buffer: SequenceReplayBuffer, starts: np.ndarray, length: int, scan: Scan
) -> tuple[np.ndarray, Walk]:
    """Both networks' memories after each row of the windows at ``starts``, (length, windows, width)."""
    keys = policy.full_layout.parts, policy.normalizer.changing
    arrays, walk = buffer.windows(starts, length, keys[1])
    windows = Windows.from_flat([to_tensor(x, policy.device) for x in arrays.flat(*keys)], *keys)
    batch, _ = Unrolled.of(policy, windows, scan)
    after = [batch.run(n, n.weights(), first, n.features_extractor)[1] for n, first in policy.rememberers(batch.first)]
    return to_numpy(th.cat(after, 1)).reshape(length, len(starts), -1), walk


def compute_stale_memories(policy: MlpLiquidPolicy, buffer: SequenceReplayBuffer, scan: Scan) -> None:
    """Run the networks from the first stale row of each sequence to its end."""
    stale = np.unique(np.concatenate(buffer.stale))
    successors = buffer.sequences.steps["next"][stale, 0]
    waiting = np.setdiff1d(stale, successors[successors % 2 == 0] // 2)
    sequences = max(len(waiting), 1)
    length = min(max(_STEPS_PER_PASS, _rows_per_pass(policy) // sequences), 1 + max(len(stale) // sequences, 2))
    width = max(_rows_per_pass(policy) // length, 1)
    while len(waiting):
        memories, walk = replay_memories(policy, buffer, waiting[:width], length, scan)
        buffer.write_memories(walk, memories)
        waiting = np.concatenate((walk.rows[-1, ~walk.is_end.any(0)], waiting[width:]))
    buffer.stale = []
