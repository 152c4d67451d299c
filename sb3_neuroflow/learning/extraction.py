"""An update behind feature extractors. They and the optimisers run on torch, and all between them on a tape."""

import functools
from collections.abc import Sequence

import torch as th
from stable_baselines3.common.torch_layers import NatureCNN
from torch import Tensor, nn

from sb3_neuroflow import acceleration
from sb3_neuroflow.arrays import device_of, to_numpy, to_tensor
from sb3_neuroflow.learning.update import Step, Update
from sb3_neuroflow.networks.inputs import Extract, see
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.replay.windows import Windows


def _extractors(policy: MlpLiquidPolicy) -> list[nn.Module]:
    """One, if the actor and the critic share it."""
    owned = policy.critic.features_extractor, policy.actor.features_extractor
    return [extractor for extractor in dict.fromkeys(owned) if extractor is not None]


def _at_its_quickest(extractor: nn.Module) -> Extract:
    """Convolutions are quicker with channels last. Only SB3's own network is known not to mind that layout."""
    if type(extractor) is not NatureCNN:
        return extractor
    return lambda pictures: extractor(th.empty_like(pictures, memory_format=th.channels_last).copy_(pictures))


class CoreGradients(Update):
    """The rule on features that have been extracted. It moves no weights."""

    @functools.cached_property
    def parameters(self) -> list[Tensor]:
        extracting = {id(x) for extractor in _extractors(self.policy) for x in extractor.parameters()}
        return [x for x in super().parameters if id(x) not in extracting]

    @property
    def keys(self) -> list[str]:
        """The parts that are read besides the features: the elapsed time, and what only the critic sees."""
        shown, clock = self.policy.layout.parts, self.policy.layout.clock or (None,)
        return [key for key in self.policy.full_layout.parts if key not in shown or key == clock[0]]

    def obstacle(self) -> str | None:
        return self.obstacle_in_networks()

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the gradients of each extractor's features and of the ``parameters``, then what ``judge`` reports.

        The inputs are a ``Step``, each extractor's features, and the windows with only our ``keys``.
        """
        step, rest = Step.split(inputs)
        features = {x: rows.detach().requires_grad_() for x, rows in zip(_extractors(self.policy), rest, strict=False)}
        leaves = [*features.values(), *self.parameters]
        for leaf in leaves:
            leaf.grad = None
        report = self.judge(scan, step, Windows.from_flat(rest[len(features) :], self.keys, ()), leaves, features)
        gradients = [th.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return [*gradients, *report]


class ExtractingUpdate:
    """Takes and returns what an ``Update`` does. Each frame goes through each extractor once."""

    def __init__(self, core: CoreGradients, runner: acceleration.Runner) -> None:
        self._core, self.runner = core, runner
        self.places = core.places

    def obstacle(self) -> str | None:
        return "a feature extractor"

    def _features(self, extractor: nn.Module, windows: Windows[Tensor]) -> tuple[Tensor, Tensor]:
        """Of the rows that take a loss or lead up to one, and of those after them, which need no gradient."""
        policy, cut = self._core.policy, self._core.span.burn_in + self._core.span.steps
        device = device_of(extractor)  # pictures go there as bytes, which are a quarter of the floats that they become
        statistics = {name: x.to(device) for name, x in policy.normalizer.statistics.items()}

        def of(rows: slice) -> Tensor:
            parts = {key: windows.observations[key][rows].flatten(0, 1).to(device) for key in policy.layout.parts}
            return see(policy.normalizer, statistics, _at_its_quickest(extractor), parts).features

        with th.enable_grad():
            trained = of(slice(cut))
        with th.no_grad():
            return trained, of(slice(cut, None))

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor]:
        core, (step, rest) = self._core, Step.split(inputs)
        windows = core.windows(rest)
        features = [self._features(extractor, windows) for extractor in _extractors(core.policy)]
        arrays = [to_numpy(x) for x in (*step, *map(th.cat, features), *windows.flat(core.keys, ()))]
        results = (to_tensor(x, core.policy.device) for x in self.runner.engine(arrays)(*arrays))
        for parameter in (x for optimizer in core.steps for x in optimizer.trainable):
            parameter.grad = None
        for (trained, _), gradient in zip(features, results, strict=False):
            if trained.requires_grad:
                trained.backward(gradient[: len(trained)].to(trained.device))
        for parameter, gradient in zip(core.parameters, results, strict=False):
            parameter.grad = gradient
        return core.descend(step, list(results))
