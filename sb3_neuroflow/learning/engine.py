"""Choosing how updates run, and keeping that choice true to the policy and its optimisers as they are now."""

import math
import warnings
from collections import OrderedDict

import psutil

from sb3_neuroflow import acceleration
from sb3_neuroflow.learning.extraction import CoreGradients, ExtractingUpdate
from sb3_neuroflow.learning.optimizer import OptimizerStep, reconnect, why_only_torch_can_step
from sb3_neuroflow.learning.plan import Draw
from sb3_neuroflow.learning.rule import Span
from sb3_neuroflow.learning.update import Rehearsal, Update
from sb3_neuroflow.networks.inputs import Sight
from sb3_neuroflow.networks.network import GPU
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.watch import Watch

_KEPT_RUNNERS = 16  # each holds a tape, and a schedule may ask for ever new batch sizes
# Floats that recording an update holds for each row: per input, per neuron, and per unit of a critic's head.
_FLOATS_PER_INPUT, _FLOATS_PER_NEURON, _FLOATS_PER_UNIT = 16, 24, 16


def check_batch_fits(policy: MlpLiquidPolicy, draw: Draw) -> None:
    """Refuse, by an estimate, a batch whose update would exhaust the main memory."""
    networks, rows = (policy.actor, policy.critic), draw.windows * sum(draw.span)
    biases = [
        shape
        for network in networks
        for name, shape in network.shapes.items()
        if name.startswith("dense") and "bias" in name
    ]
    floats = (
        _FLOATS_PER_INPUT * (sum(policy.normalizer.sizes.values()) + policy.actions.n_features)
        + _FLOATS_PER_NEURON * sum(network.n_inter + network.n_command for network in networks)
        + _FLOATS_PER_UNIT * sum(shape[0] * shape[-1] for shape in biases)
    )
    needed, available = 4 * floats * rows, psutil.virtual_memory().available
    if needed > available and policy.device.type == "cpu":
        raise ValueError(
            f"This batch_size would need about {needed / 1e9:.1f}GB of memory for an update, and only "
            f"{available / 1e9:.1f}GB is free. Make it at least {math.ceil(needed / available):,} times smaller."
        )


class _Obstacles:
    """Tells the user what keeps updates off the fast path."""

    def __init__(self) -> None:
        self.demanded = False
        self._told: set[str] = set()

    def __call__(self, obstacle: str) -> None:
        if self.demanded:
            raise ValueError(
                f"compile=True demands the fast path, but {obstacle} stands in the way. "
                "Do without that, or use compile='auto', which then trains on plain torch."
            )
        if obstacle not in (*self._told, GPU):  # whoever asks for a GPU expects torch
            self._told.add(obstacle)
            warnings.warn(
                f"NeuroFlow's updates run on plain torch, several times slower, because of {obstacle}. "
                "Pass compile=False if that is what you want.",
                stacklevel=1,
            )


class Engine:
    """Hands out the runner of an update. It is told of no change, but looks for any before each round of updates."""

    def __init__(self, policy: MlpLiquidPolicy) -> None:
        self.policy, self._obstacles = policy, _Obstacles()
        self.steps: list[OptimizerStep] = []  # the critic's, the actor's and, if it is learned, the temperature's
        self._runners: OrderedDict[tuple[type, Draw, bool], acceleration.Runner] = OrderedDict()
        self._mode: bool | str = "auto"
        self._watch = Watch([])

    def refresh(self, mode: bool | str, learns_temperature: bool) -> None:
        """Look at the policy as it is now. ``mode`` is the model's ``compile``."""
        if (
            (mode, 2 + learns_temperature) != (self._mode, len(self.steps))
            or self._watch.changed()
            or any(why_only_torch_can_step(step.optimizer) != step.obstacle for step in self.steps)
        ):
            self.steps, self._mode, self._obstacles.demanded = [], mode, mode is True
            self._runners.clear()
            self._rebuild(learns_temperature)

    def _rebuild(self, learns_temperature: bool) -> None:
        policy = self.policy
        for network in (policy.actor, policy.critic, policy.critic_target):
            network.check()
        for owner, others in ((policy.critic, ()), (policy.actor, policy.critic.parameters()), (policy.units, ())):
            reconnect(owner.optimizer, owner, others)
        owners = (policy.critic, policy.actor, policy.units)[: 2 + learns_temperature]
        steps = [OptimizerStep(owner.optimizer) for owner in owners]
        update = (CoreGradients if policy.sight is Sight.EXTRACTED else Update)(policy, steps, Draw(Span(0, 1, 1), 1))
        if self._mode is True and (obstacle := update.obstacle() or acceleration.why_unavailable()):
            self._obstacles(obstacle)
        self.steps, self._watch = steps, Watch(update.places(), gradients=True)

    def _new_runner(self, job: type[Update | Rehearsal], draw: Draw) -> acceleration.Runner:
        if self.policy.sight is not Sight.EXTRACTED:
            return acceleration.Runner(job(self.policy, self.steps, draw), bool(self._mode), self._obstacles)
        core = CoreGradients(self.policy, self.steps, draw)
        whole = ExtractingUpdate(core, acceleration.Runner(core, bool(self._mode), self._obstacles))
        return acceleration.Runner(whole, False, self._obstacles)

    def runner(self, job: type[Update | Rehearsal], draw: Draw, prioritized: bool = False) -> acceleration.Runner:
        key = job, draw, prioritized
        if key not in self._runners:
            check_batch_fits(self.policy, draw)
            self._runners[key] = self._new_runner(job, draw)
            if len(self._runners) > _KEPT_RUNNERS:
                self._runners.popitem(last=False)
        self._runners.move_to_end(key)
        return self._runners[key]
