"""Options that several subcommands share."""

import argparse
from typing import Any


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but got {text!r}")
    return int(text)


def add_trusted(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trusted", action="store_true", help="allow files that hold code, and so let them run anything"
    )


def add_members(parser: argparse.ArgumentParser) -> None:
    add_trusted(parser)
    parser.add_argument(
        "checkpoints", nargs="+", metavar="CHECKPOINT", help="files, globs, zoo runs or a saved ensemble"
    )
    parser.add_argument("--method", help="vote or probabilities for discrete actions; mean or median for a Box")
    parser.add_argument("--weights", type=float, nargs="+", help="one for each member")


def add_env(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--env", required=required, help="an env id that the zoo knows")
    parser.add_argument("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules that register envs")
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")


def ensemble_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("method", "weights", "trusted") if getattr(args, name) is not None}
