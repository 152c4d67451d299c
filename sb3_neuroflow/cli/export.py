"""Write one deterministic step of a checkpoint, or of an ensemble of several, as ONNX or C."""

import argparse
from pathlib import Path

from sb3_neuroflow.cli import options


def run(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    options.add_members(parser)
    parser.add_argument("--format", choices=("onnx", "c"), help="default: c if the output ends in .c, else onnx")
    parser.add_argument("-o", "--output", type=Path, help="default: policy.onnx, or policy.c with policy.h")
    args = parser.parse_args(argv)
    kind = args.format or ("c" if args.output and args.output.suffix == ".c" else "onnx")
    output = args.output or Path("policy")
    output = output if output.suffix else output.with_suffix(f".{kind}")
    if output.suffix != f".{kind}":
        raise ValueError(f"The output must end in .{kind}, but is {output}.")

    from sb3_neuroflow.ensemble import Ensemble
    from sb3_neuroflow.export import export_c, export_onnx

    (export_c if kind == "c" else export_onnx)(
        Ensemble.load(args.checkpoints, **options.ensemble_options(args)), output
    )
    print(f"Wrote {output}" + f" and {output.with_suffix('.h')}" * (kind == "c"))
