"""What the model knows of its rewards, and the scale between their units and those that the critic learns in."""

import math

import numpy as np
import torch as th
from torch import Tensor, nn

# A typical reward is 1 / VALUE_SCALE inside, which keeps values within reach of freshly drawn weights.
VALUE_SCALE = 5.0
INITIAL_TEMPERATURE = 0.3  # in typical rewards
BELIEVED_AFTER = 3  # times that a signal must reach a size before that size counts in full
LIMIT = 30.0  # times the largest size that counts
CENTRING = 0.01  # how far the centre moves towards the mean target in an update
_STEADY = 0.7
_SMALLEST_SCALE = 1e-30
_LARGEST_SHIFT = 10.0  # of the scale in one fit, beyond which a learned temperature says nothing about the new rewards


class Units(nn.Module):
    """One scale per signal (reward, then cost), and the learned temperature in the reward's scale.

    The scale follows the root mean square. Nothing is centred, since shifting rewards changes an episodic task.
    """

    scale: Tensor
    limit: Tensor  # signals are cut off here, so that one glitch does not outweigh all other steps
    largest: Tensor  # the few largest sizes, in rising order
    square_sum: Tensor  # of all others
    count: Tensor
    total: Tensor  # of the rewards
    terminals: Tensor  # steps that led to a terminal state
    events: Tensor  # those, and steps whose reward differed from the one before
    pessimism: Tensor  # from 0 to 1, as far as staying alive is what pays
    centres: Tensor  # the mean value, which the critics' heads need not hold; then the same for the target critics
    centring: Tensor  # how quickly that follows the targets
    optimizer: th.optim.Optimizer

    def __init__(self, signals: int, centred: bool) -> None:
        super().__init__()
        self.signals = signals
        self.log_temperature = nn.Parameter(th.full((1,), math.log(INITIAL_TEMPERATURE / VALUE_SCALE)))
        self.register_buffer("scale", th.ones(signals))
        self.register_buffer("limit", th.full((signals,), th.finfo(th.float32).max))
        self.register_buffer("largest", th.zeros(BELIEVED_AFTER, signals, dtype=th.float64))
        self.register_buffer("square_sum", th.zeros(signals, dtype=th.float64))
        self.register_buffer("pessimism", th.zeros(1))
        self.register_buffer("centres", th.zeros(2, signals))
        self.register_buffer("centring", th.full((1,), CENTRING * centred))
        for name in ("total", "terminals", "events", "count"):
            self.register_buffer(name, th.zeros((), dtype=th.float64))

    @property
    def reward_scale(self) -> float:
        return self.scale.tolist()[0]

    @property
    def temperature(self) -> float:
        """The temperature, in the env's reward units."""
        return math.exp(self.log_temperature.item()) * self.reward_scale

    @th.no_grad()
    def set_temperature(self, value: float) -> None:
        self.log_temperature.fill_(math.log(max(value, 1e-20) / self.reward_scale))

    def scaled(self, signals: Tensor) -> Tensor:
        """From the env's units, (..., signals), to ours."""
        return th.clamp(signals, -self.limit, self.limit) / self.scale

    @th.no_grad()
    def fit(self, signals: np.ndarray, terminals: np.ndarray, temperature_has_units: bool) -> Tensor:
        """Add (rows, signals) to the statistics. Returns the factors that keep learned values true.

        Until a signal has been non-zero, its values have no units to keep, unless a temperature
        that the user gave in the env's units has already entered them.
        """
        has_units = self.largest[-1] > 0
        has_units[0] |= temperature_has_units and bool(self.count > 0)
        self.terminals += int(terminals.sum())
        self.events += int(terminals.sum() + np.count_nonzero(np.diff(signals[:, 0])))
        sizes = th.cat((self.largest, th.from_numpy(np.abs(signals)).to(self.largest))).sort(0).values
        self.largest.copy_(sizes[-BELIEVED_AFTER:])
        self.square_sum += sizes[:-BELIEVED_AFTER].square().sum(0)
        self.count += len(signals)
        believed = self.largest.masked_fill(self.largest == 0, math.inf).amin(0)
        self.limit.copy_((LIMIT * believed).clamp(max=th.finfo(th.float32).max))
        mean_square = (self.square_sum + self.largest.clamp(max=self.limit).square().sum(0)) / self.count
        fitted = (VALUE_SCALE * mean_square.sqrt()).clamp(min=_SMALLEST_SCALE).float()
        scale = th.where(mean_square > 0, fitted, self.scale)
        self.total += np.clip(signals[:, 0], -self.limit[0].item(), self.limit[0].item()).sum(dtype=np.float64)
        steadiness = self.total / self.count * VALUE_SCALE / scale[0]  # the rewards' mean over their root mean square
        self.pessimism.copy_((steadiness / _STEADY).clamp(0, 1) * (self.terminals > 0))
        factors = self.scale / scale
        if temperature_has_units or (has_units[0] and factors[0] > 1 / _LARGEST_SHIFT):
            self.log_temperature.add_(factors[0].log())
        self.scale.copy_(scale)
        factors = th.where(has_units, factors, 1.0)
        self.centres.mul_(factors)
        return factors
