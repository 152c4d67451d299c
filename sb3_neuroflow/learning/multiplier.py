"""The Lagrange multiplier that keeps episode cost within a limit."""

from collections import deque
from dataclasses import dataclass, field

MARGIN = 0.05  # aims this share below the limit, since the cost hovers around its aim
MAX_ERROR = 2.0  # so that wild early episodes do not wind the integral up
SMOOTHING = 0.2
MAX_MULTIPLIER = 100.0
UPDATES_PER_CONTROL_STEP = 200


@dataclass
class Multiplier:
    """PID control of the multiplier by the episodes' cost (Stooke, Achiam and Abbeel, 2020).

    The error is a share of the limit, and the multiplier weighs values that are each in their own
    scale, so one set of gains serves any units.
    """

    value: float = 0.0
    integral: float = 0.0
    error: float = 0.0  # smoothed
    recent_costs: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    updates_seen: int = 0

    def rescale(self, factor: float) -> None:
        """Keep the price of a unit of cost as it is while the scales of reward and cost move."""
        self.value, self.integral = self.value * factor, self.integral * factor

    def control(self, episode_costs: list[float], limit: float, gains: tuple[float, ...], updates: int) -> None:
        """Take in episodes that have just ended. The policy can only answer through updates, so they are the clock."""
        weight = (updates - self.updates_seen) / UPDATES_PER_CONTROL_STEP / len(episode_costs)
        self.updates_seen = updates
        for cost in episode_costs:
            self.observe(cost, limit, gains, weight)

    def observe(self, episode_cost: float, limit: float, gains: tuple[float, ...], weight: float) -> None:
        """:param weight: how much of one control step this episode is worth"""
        proportional, integral, derivative = gains
        self.recent_costs.append(episode_cost)
        unit = max(limit, 0.25 * sum(self.recent_costs) / len(self.recent_costs), 1e-30)
        error = min((episode_cost - (1 - MARGIN) * limit) / unit, MAX_ERROR)
        change = min(SMOOTHING * weight, 1.0) * (error - self.error)
        self.error += change
        self.integral = min(max(self.integral + integral * weight * error, 0.0), MAX_MULTIPLIER)
        rising = max(change / weight, 0.0) if weight else 0.0
        self.value = min(max(proportional * self.error + self.integral + derivative * rising, 0.0), MAX_MULTIPLIER)
