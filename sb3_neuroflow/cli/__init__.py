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
    "evaluate": "score checkpoints, alone and as an ensemble",
    "inspect": "describe a checkpoint, and draw what happens inside it",
    "export": "write a policy as ONNX or C",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    commands = ZOO_SCRIPTS | OWN_COMMANDS
    parser = argparse.ArgumentParser(
        prog="neuroflow",
        usage="neuroflow COMMAND [--help] ...",
        description="commands:\n" + "\n".join(f"  {name:16}{summary}" for name, summary in commands.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=commands, metavar="COMMAND", help="one of the above")
    command = parser.parse_args(argv[:1]).command
    if command in ZOO_SCRIPTS:
        importlib.import_module(f"{__name__}.zoo_scripts").run(command, argv[1:])
        return
    module = importlib.import_module(f"{__name__}.{command.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=f"neuroflow {command}", description=module.__doc__, allow_abbrev=False)
    try:
        module.run(parser, argv[1:])
    except (ValueError, OSError, ImportError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
