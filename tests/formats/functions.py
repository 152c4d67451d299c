"""Functions as users save them. Run as a script, with any Python, this writes their pickles beside itself."""

import math
import pickle
import sys
from pathlib import Path

import cloudpickle


def linear(first, last=1e-5):
    def schedule(left):
        """As in SB3's manual."""
        return last + left * (first - last)

    return schedule


def warming_up(left, share=0.1):
    done = 1 - left
    if done < share:
        return done / share
    done -= share
    return max(math.cos(math.pi * done) ** 2, 0.05) if done <= 0.5 and left != 0.75 else -(2.0**-left) // 0.1 % 3


SIMPLE = {
    "lambda": lambda left: 1e-3 * left,
    "closure": linear(1e-3),
    "branches": warming_up,
    "a choice within a sum": lambda left: 1 + (2 if left > 0.5 or left == 0.25 else -3) * left,
    "a table and keywords": lambda left: round(min((0.123, 0.456, 1e999)[int(2 * left)], 1), ndigits=2),
}
INTRICATE = {"a generator": lambda left: sum(left**power for power in range(3))}

if __name__ == "__main__":
    pickles = {name: cloudpickle.dumps(function) for name, function in (SIMPLE | INTRICATE).items()}
    Path(__file__).with_name("functions_{}.{}.pkl".format(*sys.version_info)).write_bytes(pickle.dumps(pickles))
