"""The ``neuroflow`` command. Each subcommand imports what it needs only when it runs."""

import argparse
import importlib
import sys
from collections.abc import Sequence

ZOO_SCRIPTS = {
    "train": "train or tune a model (rl_zoo3)",
    "enjoy": "watch a trained model (rl_zoo3)",
    "record_video": "record a trained model (rl_zoo3)",
    "plot_train": "plot training curves (rl_zoo3)",
    "all_plots": "gather and plot evaluation curves (rl_zoo3)",
    "plot_from_file": "plot what all_plots gathered (rl_zoo3)",
}
OWN_COMMANDS = {
    "train-ensemble": "train several seeds in parallel",
    "train-offline": "learn from a log, with no env",
    "evaluate": "score checkpoints, alone and as an ensemble",
    "inspect": "describe a checkpoint, and draw what happens inside it",
    "export": "write a policy as ONNX or C",
}
_TRACEBACK = "--traceback"


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    commands = ZOO_SCRIPTS | OWN_COMMANDS
    parser = argparse.ArgumentParser(
        prog="neuroflow",
        usage="neuroflow COMMAND [--help] ...",
        description="commands:\n" + "\n".join(f"  {name:16}{summary}" for name, summary in commands.items()),
        epilog=f"An error is one line long. Add {_TRACEBACK} to any command to see where it arose.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=commands, metavar="COMMAND", help="one of the above")
    command = parser.parse_args(argv[:1]).command
    try:
        _run(command, [word for word in argv[1:] if word != _TRACEBACK])
    except Exception as error:
        if _TRACEBACK in argv:
            raise
        cause = " ".join(str(error).split())
        if not isinstance(error, ValueError | OSError | ImportError):  # not one of our own messages
            cause = f"{type(error).__name__}: {cause} (Add {_TRACEBACK} to see where.)"
        parser.exit(1, f"neuroflow {command}: error: {cause}\n")


def _run(command: str, arguments: list[str]) -> None:
    if command in ZOO_SCRIPTS:
        importlib.import_module(f"{__name__}.zoo_scripts").run(command, arguments)
        return
    module = importlib.import_module(f"{__name__}.{command.replace('-', '_')}")
    module.run(
        argparse.ArgumentParser(f"neuroflow {command}", description=module.__doc__, allow_abbrev=False), arguments
    )
