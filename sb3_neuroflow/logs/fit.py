"""How well a policy fits logged episodes, for when there is no env to score it on."""

from collections.abc import Sequence

import numpy as np
import torch as th

from sb3_neuroflow.arrays import to_numpy, to_tensor
from sb3_neuroflow.logs.steps import Episode
from sb3_neuroflow.networks.inputs import next_features
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.networks.unrolled import Unrolled
from sb3_neuroflow.spaces.discrete import DiscreteActions

LONGEST = 5000  # steps that run in one piece, which bounds the memory that it takes


def _misses(policy: MlpLiquidPolicy, episode: Episode, scan: Scan) -> list[np.ndarray]:
    """For each step, the error of the action and of each predicted feature."""
    actions, actor, stepper, device = policy.actions, policy.actor, policy.actor_stepper(), policy.device
    stepper.evaluating()
    parts = {key: to_tensor(x[:, None], device) for key, x in episode.parts.items()}
    stored = to_tensor(np.concatenate((episode.handed_over[None], episode.stored)), device)
    previous, keep = actions.features(stored), th.ones(len(stored), 1, dtype=th.float32, device=device)
    first = policy.acting_layout.split(keep.new_zeros(1, sum(policy.acting_layout)))
    batch, w = Unrolled(policy.normalizer, parts, previous[:, None], keep, first, scan), stepper.weights()
    inputs = batch.inputs(stepper.extractor)
    inter, command = (x[:-1] for x in batch.run(actor, w, first.actor, stepper.extractor))
    masks = None if episode.masks is None else to_tensor(episode.masks[:-1], device)
    chosen = policy.distribution.choose(actor.read_out(w, inter, command, inputs[:-1]), None, masks)
    if isinstance(actions, DiscreteActions):
        misses = [(chosen != stored[1:]).float()]
    else:
        misses = [actions.features(chosen - stored[1:]).abs() / 2]
    if stepper.extractor is None:
        predicted = actor.foresee(w, inter, command, previous[1:])[:, : policy.n_features]
        misses.append((predicted - th.cat(next_features(policy.normalizer, inputs[1:]), 1)).abs())
    return [to_numpy(x.sum(0)) for x in misses]


@th.no_grad()
def measure_fit(policy: MlpLiquidPolicy, episodes: Sequence[Episode], scan: Scan) -> dict[str, float]:
    pieces = [x.between(start, start + LONGEST) for x in episodes for start in range(0, len(x.stored), LONGEST)]
    steps = sum(len(piece.stored) for piece in pieces)
    totals = [np.sum(each, 0) for each in zip(*(_misses(policy, piece, scan) for piece in pieces), strict=True)]
    names = "action_error", "prediction_error"
    return {name: float(total.mean() / steps) for name, total in zip(names, totals, strict=False)}
