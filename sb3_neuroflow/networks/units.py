"""The scale between the env's reward units and those that the critic learns in."""

import math

import numpy as np
import torch as th
from torch import nn

# A typical reward is 1 / VALUE_SCALE inside, which keeps values within reach of freshly drawn weights.
VALUE_SCALE = 5.0
INITIAL_TEMPERATURE = 0.3  # in typical rewards


class Units(nn.Module):
    """One scale per signal (reward, then cost), and the learned temperature in the reward's scale.

    The scale follows the root mean square. Nothing is centred, since shifting rewards changes an episodic task.
    """

    scale: th.Tensor
    square_sum: th.Tensor
    count: th.Tensor
    optimizer: th.optim.Optimizer

    def __init__(self, signals: int) -> None:
        super().__init__()
        self.signals = signals
        self.log_temperature = nn.Parameter(th.full((1,), math.log(INITIAL_TEMPERATURE / VALUE_SCALE)))
        self.register_buffer("scale", th.ones(signals))
        self.register_buffer("square_sum", th.zeros(signals, dtype=th.float64))
        self.register_buffer("count", th.zeros((), dtype=th.float64))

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

    @th.no_grad()
    def fit(self, signals: np.ndarray, temperature_has_units: bool) -> th.Tensor:
        """Add (rows, signals) to the statistics. Returns the factors that keep learned values true.

        Until a signal has been non-zero, its values have no units to keep, unless a temperature
        that the user gave in the env's units has already entered them.
        """
        has_units = self.square_sum > 0
        has_units[0] |= temperature_has_units and bool(self.count > 0)
        self.square_sum += th.from_numpy(np.square(signals, dtype=np.float64).sum(0)).to(self.square_sum)
        self.count += len(signals)
        fitted = VALUE_SCALE * (self.square_sum / self.count).sqrt().float()
        scale = th.where(self.square_sum > 0, fitted, self.scale)
        factors = self.scale / scale
        if has_units[0] or temperature_has_units:
            self.log_temperature.add_(factors[0].log())
        self.scale.copy_(scale)
        return th.where(has_units, factors, 1.0)
