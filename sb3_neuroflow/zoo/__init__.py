"""Makes ``--algo neuroflow`` work in the stock rl_zoo3.

>>> import sb3_neuroflow.zoo
>>> from rl_zoo3.train import train
>>> sb3_neuroflow.zoo.register()
>>> train()
"""

from pathlib import Path

ALGO = "neuroflow"
_PACKAGE = Path(__file__).parent
# The wheel carries a copy of the checkout's hyperparams folder.
HYPERPARAMS = (_PACKAGE if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parents[1]) / "hyperparams" / f"{ALGO}.yml"


def register(trusted: bool = False) -> None:
    """Add NeuroFlow to the zoo. Call it before a zoo script parses its arguments.

    :param trusted: let the zoo's scripts load checkpoints and buffers that hold code
    """
    from sb3_neuroflow.zoo import patches  # importing the zoo changes gymnasium's TimeLimit for the whole process

    patches.apply(trusted)
