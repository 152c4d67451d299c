"""Options that several subcommands share."""

import argparse
import os
from pathlib import Path
from typing import Any


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but got {text!r}")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 0, but got {text!r}")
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
    add_keywords(parser, "--env-kwargs", help="for the env, over those that it was trained with")
    parser.add_argument("--seed", type=natural, default=0, help="of the first episode")


def ensemble_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("method", "weights", "trusted") if getattr(args, name) is not None}


class _Keywords(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, pairs: Any, *_: object) -> None:
        from rl_zoo3.utils import StoreDict  # slow to import

        try:
            StoreDict(self.option_strings, self.dest)(parser, args, pairs)
        except Exception as error:  # the zoo evaluates each value as Python
            parser.error(f"cannot read {' '.join(pairs)}: {error}. Write NAME:VALUE, and quote text: name:\"'text'\"")


def add_keywords(parser: argparse.ArgumentParser, *names: str, help: str) -> None:
    """An option in the zoo's form, NAME:VALUE."""
    parser.add_argument(*names, nargs="+", action=_Keywords, default={}, metavar="NAME:VALUE", help=help)


def check_writable(path: Path) -> None:
    """Find out before long work that its result could not be written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: it is a folder, or its folder is read-only. Choose another place.")
