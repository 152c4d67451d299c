"""The learning rate that a model has unless it is given one."""

import math


class FallingRate(float):
    """It is a number, as SB3's tools expect, but it falls as the updates add up.

    A large step learns quickly at first, and later keeps the policy from settling. The run's length plays no part, so
    one long call to ``learn`` equals several short ones.
    """

    FIRST, LOWEST, PACE = 2e-3, 2e-4, 10_000

    def after(self, updates: int) -> float:
        return max(self / math.sqrt(1 + updates // 100 * 100 / self.PACE), self.LOWEST)
