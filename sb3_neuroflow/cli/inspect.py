"""Describe a checkpoint. With --env, also play an episode and draw what happens inside the policy."""

import argparse
from pathlib import Path

from sb3_neuroflow import extras
from sb3_neuroflow.cli import options


def run(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("checkpoint", help="a file or a zoo run folder")
    options.add_trusted(parser)
    options.add_env(parser, required=False)
    parser.add_argument("--steps", type=options.positive, default=200, help="the most steps to play")
    parser.add_argument("-o", "--output", type=Path, default=Path("inspection"), help="the folder for the pictures")
    args = parser.parse_args(argv)

    from sb3_neuroflow import NeuroFlow, inspection
    from sb3_neuroflow.ensemble.sources import find_checkpoints

    paths = find_checkpoints(args.checkpoint)
    if len(paths) != 1:
        raise ValueError(f"{args.checkpoint} names {len(paths)} checkpoints. Inspect one at a time.")
    model = NeuroFlow.load(paths[0], device="cpu", trusted=args.trusted)
    print(inspection.summary(model))
    if args.env is None:
        return
    options.check_writable(args.output / "wiring.png")
    for module in ("matplotlib", "xarray"):
        extras.require(module, "plots")

    from sb3_neuroflow.inspection import pictures
    from sb3_neuroflow.zoo.envs import check_spaces, make_env

    env = make_env(args.env, paths, 1, args.gym_packages, args.trusted, args.env_kwargs)
    check_spaces(env, model)
    episode = inspection.episode(model, env, args.seed, args.steps)
    env.close()
    figures = dict(
        wiring=pictures.wiring(inspection.wiring(model)),
        activity=pictures.activity(episode),
        influence=pictures.influence(episode),
    )
    for name, figure in figures.items():
        figure.savefig(args.output / f"{name}.png", dpi=110)
        print(f"Wrote {args.output / name}.png")
