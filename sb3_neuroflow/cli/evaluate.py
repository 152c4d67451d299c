"""Score each checkpoint, and their ensemble, on the same seeded episodes."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_neuroflow import extras
from sb3_neuroflow.cli import options

if TYPE_CHECKING:
    from sb3_neuroflow.evaluation import Score

_MOST_ENVS = 20


def _row(name: str, score: Score) -> dict[str, Any]:
    episodes = len(score.returns)
    means = dict(mean_return=score.mean, ci95=score.margin, mean_length=sum(score.lengths) / episodes)
    return {
        "name": name,
        **means,
        "mean_cost": score.costs and sum(score.costs) / episodes,
        **dataclasses.asdict(score),
    }


def _print_table(rows: list[dict[str, Any]]) -> None:
    columns = {"mean_return": "return", "ci95": "± 95%", "mean_length": "length", "mean_cost": "cost"}
    columns = {key: title for key, title in columns.items() if rows[0][key] is not None}
    width = max(len(row["name"]) for row in rows)
    print(" " * width + "".join(f"{title:>11}" for title in columns.values()))
    for row in rows:
        print(row["name"].ljust(width) + "".join(f"{row[key] or 0:11.2f}" for key in columns))


def _draw(rows: list[dict[str, Any]], env_id: str, path: Path) -> None:
    figure = extras.require("matplotlib.figure", "plots").Figure((8, 1.4 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        axes.errorbar(
            row["mean_return"],
            y,
            xerr=row["ci95"],
            fmt="o",
            capsize=4,
            color="C1" if row["name"] == "ensemble" else "C0",
        )
    labels = [row["name"] if len(row["name"]) <= 45 else "…" + row["name"][-44:] for row in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set(
        ylim=(len(rows) - 0.5, -0.5), xlabel=f"mean return over {len(rows[0]['returns'])} episodes, with 95% interval"
    )
    axes.set_title(env_id, parse_math=False)
    figure.savefig(path, dpi=120)


def run(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    options.add_members(parser)
    options.add_env(parser, required=True)
    parser.add_argument("-n", "--episodes", type=options.positive, default=20)
    parser.add_argument("--stochastic", action="store_true", help="sample actions")
    parser.add_argument("--vec-normalize", nargs="+", metavar="PKL", help="for each member, its statistics or 'none'")
    parser.add_argument("--json", type=Path, help="write every episode's result here")
    parser.add_argument("--plot", type=Path, help="write a picture here")
    args = parser.parse_args(argv)
    if args.plot:
        extras.require("matplotlib", "plots")
    for path in filter(None, (args.json, args.plot)):
        options.check_writable(path)

    from tqdm import tqdm

    from sb3_neuroflow.ensemble import Ensemble, sources
    from sb3_neuroflow.evaluation import score
    from sb3_neuroflow.zoo.envs import check_spaces, make_env

    statistics = args.vec_normalize and [None if path == "none" else path for path in args.vec_normalize]
    ensemble = Ensemble.load(args.checkpoints, statistics, seed=args.seed, **options.ensemble_options(args))
    agents = [(member.name, Ensemble([member], seed=args.seed)) for member in ensemble.members]
    agents += [("ensemble", ensemble)] * (len(ensemble) > 1)
    env = make_env(
        args.env,
        sources.find_checkpoints(args.checkpoints),
        min(args.episodes, _MOST_ENVS),
        args.gym_packages,
        args.trusted,
        args.env_kwargs,
    )
    check_spaces(env, ensemble)
    with tqdm(total=len(agents) * args.episodes, unit="episode", leave=False, delay=2) as bar:
        rows = [
            _row(name, score(agent, env, args.episodes, args.seed, not args.stochastic, bar.update))
            for name, agent in agents
        ]
    env.close()
    _print_table(rows)
    if args.json:
        report = dict(
            env=args.env, seed=args.seed, method=ensemble.method, deterministic=not args.stochastic, results=rows
        )
        args.json.write_text(json.dumps(report, indent=1))
    if args.plot:
        _draw(rows, args.env, args.plot)
