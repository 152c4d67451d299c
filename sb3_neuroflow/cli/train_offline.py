"""Learn from a CSV file, a Parquet file or a Minari dataset, with no env."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_neuroflow import extras
from sb3_neuroflow.cli import options

if TYPE_CHECKING:
    import pandas as pd
    from gymnasium import spaces

_TABLE_OPTIONS = ("episode", "time", "max_gap", "terminated", "encoding")


def _action_space(args: argparse.Namespace) -> spaces.Space:
    import numpy as np
    from gymnasium import spaces

    given, entries = args.choices or args.low, len(args.actions)
    if (args.choices is None) == (args.low is None) or len(args.low or ()) != len(args.high or ()):
        raise ValueError("Say which actions are possible: either --low and --high, or --choices.")
    if len(given) not in (1, entries):
        raise ValueError(f"There are {entries} actions, so give one limit for all of them or one for each.")
    if args.choices:
        return spaces.Discrete(given[0]) if entries == 1 else spaces.MultiDiscrete(np.broadcast_to(given, entries))
    low, high = (np.broadcast_to(x, entries).astype(np.float32) for x in (args.low, args.high))
    return spaces.Box(low, high)


def _read(args: argparse.Namespace) -> tuple[Any, spaces.Space | None]:
    if args.minari:
        return extras.require("minari", "logs").load_dataset(args.log), None
    if not (args.observations and args.actions) or (args.reward is None) == (args.track is None):
        raise ValueError("Name the columns: --observations, --actions, and either --reward or --track.")
    if args.track and not {*args.track} <= {*args.observations}:
        raise ValueError("Both columns of --track must be among the --observations, or the policy could not follow.")

    from sb3_neuroflow.logs import read_episodes

    def tracking_error(table: pd.DataFrame) -> pd.Series:
        return -(table[args.track[0]].shift(-1) - table[args.track[1]]).abs()

    space, more = _action_space(args), {name: getattr(args, name) for name in _TABLE_OPTIONS}
    log = read_episodes(args.log, args.observations, args.actions, args.reward or tracking_error, **more)
    print(log.summary)
    return log, space


def run(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("log", help="a CSV or Parquet file, or with --minari the id of a dataset on this computer")
    parser.add_argument("--minari", action="store_true", help="the dataset brings its own spaces and rewards")
    table = parser.add_argument_group("tables")
    table.add_argument("--observations", nargs="+", metavar="COLUMN")
    table.add_argument("--actions", nargs="+", metavar="COLUMN")
    table.add_argument("--reward", metavar="COLUMN")
    table.add_argument(
        "--track", nargs=2, metavar=("READING", "SET_POINT"), help="reward keeping one column at another's value"
    )
    table.add_argument("--low", type=float, nargs="+", help="the least of each action")
    table.add_argument("--high", type=float, nargs="+", help="the most of each action")
    table.add_argument("--choices", type=options.positive, nargs="+", help="for discrete actions, counted from 0")
    table.add_argument("--episode", metavar="COLUMN", help="its value changes when an episode begins")
    table.add_argument("--time", metavar="COLUMN", help="a gap in it ends an episode")
    table.add_argument("--max-gap", type=float, metavar="SECONDS", help="default: 1.5 times the usual")
    table.add_argument("--terminated", metavar="COLUMN", help="true where a step led to a terminal state")
    table.add_argument("--encoding", default="utf-8", help="of a CSV file (default: utf-8)")
    parser.add_argument("-n", "--updates", type=options.positive, default=20_000, help="default: 20000")
    parser.add_argument("--smoothness", type=float, default=0.0, help="1 moves about as much as a tuned PI loop")
    parser.add_argument("--held-out", type=float, default=0.1, help="the share of steps to test on (default: 0.1)")
    parser.add_argument("--seed", type=int)
    options.add_keywords(parser, "-params", "--hyperparams", help="other arguments of NeuroFlow")
    parser.add_argument("-o", "--output", type=Path, default=Path("offline.zip"), help="default: offline.zip")
    args = parser.parse_args(argv)
    options.check_writable(args.output)
    episodes, action_space = _read(args)

    from sb3_neuroflow import NeuroFlow

    policy = "MultiInputPolicy" if hasattr(getattr(episodes, "observation_space", None), "spaces") else "MlpPolicy"
    settings = dict(policy=policy, smoothness=args.smoothness, seed=args.seed) | args.hyperparams
    model = NeuroFlow.from_episodes(episodes=episodes, action_space=action_space, held_out=args.held_out, **settings)
    model.learn_offline(args.updates, progress_bar=True).save(args.output)
    if model._held_out:
        print("On held-out steps:", ", ".join(f"{name} {value:.4f}" for name, value in model.fit_to().items()))
    print(f"Wrote {args.output if args.output.suffix else args.output.with_suffix('.zip')}")
