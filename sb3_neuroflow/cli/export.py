"""Write one deterministic step of a checkpoint, or of an ensemble of several, as ONNX or C."""

import argparse
from pathlib import Path

from sb3_neuroflow.cli import options


def run(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    options.add_members(parser)
    parser.add_argument("--format", choices=("onnx", "c"), help="default: c if the output ends in .c, else onnx")
    parser.add_argument("-o", "--output", type=Path, help="default: policy.onnx, or policy.c with policy.h")
    parser.add_argument("--hand-over", action="store_true", help="give the ONNX graph the input previous_action")
    parser.add_argument("--agent", help="of a model that serves several agents, export this one alone")
    args = parser.parse_args(argv)
    kind = args.format or ("c" if args.output and args.output.suffix == ".c" else "onnx")
    output = args.output or Path("policy")
    output = output if output.suffix else output.with_suffix(f".{kind}")
    if output.suffix != f".{kind}":
        raise ValueError(f"The output must end in .{kind}, but is {output}.")

    from sb3_neuroflow.ensemble import Ensemble
    from sb3_neuroflow.export import export_c, export_onnx

    ensemble = Ensemble.load(args.checkpoints, **options.ensemble_options(args))
    if kind == "c":
        export_c(ensemble, output, args.agent)
    else:
        export_onnx(ensemble, output, args.hand_over, args.agent)
    print(f"Wrote {output}" + f" and {output.with_suffix('.h')}" * (kind == "c"))
