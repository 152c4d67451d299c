"""Which device each part of a policy runs on."""

from typing import TYPE_CHECKING

import numpy as np
import torch as th
from stable_baselines3.common.utils import get_device
from torch.utils.flop_counter import FlopCounterMode

from sb3_neuroflow.arrays import to_tensor
from sb3_neuroflow.networks.inputs import Sight, see

if TYPE_CHECKING:
    from sb3_neuroflow.networks.policy import MlpLiquidPolicy

# To extract one observation. Below this, the trips to a GPU and back take longer than the CPU takes for the work.
FLOPS_WORTH_A_GPU = 400_000


def place(policy: MlpLiquidPolicy, device: th.device | str) -> None:
    """As ``to``, but "auto" takes a GPU only for a costly feature extractor: all else is far quicker on the CPU."""
    policy.to("cpu" if device == "auto" else get_device(device))
    if device == "auto" and policy.sight is Sight.EXTRACTED:
        gpu = get_device(device)
        if gpu.type != "cpu" and extraction_flops(policy) >= FLOPS_WORTH_A_GPU:
            move_extractors(policy, gpu)


def move_extractors(policy: MlpLiquidPolicy, device: th.device) -> None:
    for network in (policy.actor, policy.critic, policy.averaged_actor):
        if network.features_extractor is not None:
            network.features_extractor.to(device)


@th.no_grad()
def extraction_flops(policy: MlpLiquidPolicy) -> int:
    """For one observation. Work is counted and not timed, so that one seed gives one result."""
    blank = {key: to_tensor(np.zeros((1, x.size), x.dtype), policy.device) for key, x in policy.layout.parts.items()}
    with FlopCounterMode(display=False) as counter, th.random.fork_rng([]):
        see(policy.normalizer, policy.normalizer.statistics, policy.critic.features_extractor, blank)
    return counter.get_total_flops()
