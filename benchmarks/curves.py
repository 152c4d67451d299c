"""The docs' pictures of learning."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks import runs, suites

COLOURS = {"NeuroFlow": "C0", "NeuroFlow, defaults": "C9", "RecurrentPPO": "C3"}
DRAWN = ("control", "memory", "discrete")
STACKED = "SAC or DQN, 4 frames"


def _title(env):
    return env.removeprefix("popgym-").rsplit("-", 1)[0]


def learning_curves():
    figure = Figure((11, 11), layout="constrained")
    tasks = [(suite, env, task) for suite in DRAWN for env, task in suites.ON_DEFAULTS[suite].items()]
    for axes, (suite, env, task) in zip(
        (figure.add_subplot(6, 4, i + 1) for i in range(len(tasks))), tasks, strict=True
    ):
        for result in runs.select(suite, "defaults", env):
            steps, _, returns = np.transpose(result["curve"])
            axes.plot(steps / 1000, returns, color="C0", linewidth=1.2, alpha=0.8)
        if not axes.lines:
            axes.text(0.5, 0.5, "not run", ha="center", transform=axes.transAxes)
            axes.set_axis_off()
        else:
            axes.axhline(task.goal, color="gray", linestyle="--", linewidth=1)
        axes.set_title(_title(env), fontsize=10)
    figure.supxlabel("thousands of steps; one line for each seed, and the goal dashed")
    figure.supylabel("return")
    return figure


def race(racers_by_env):
    figure, lines = Figure((11, 3.9), layout="constrained"), {}
    for axes, (env, racers) in zip(figure.subplots(1, 3), racers_by_env.items(), strict=True):
        for label, results in racers.items():
            curves = [np.transpose(result["curve"]) for result in results]
            seconds = np.geomspace(max(c[1, 0] for c in curves), max(c[1, -1] for c in curves), 80)
            returns = np.array([np.interp(seconds, c[1], c[2]) for c in curves])  # a finished run stays level
            label = label if label in COLOURS else STACKED
            (lines[label],) = axes.plot(seconds, np.median(returns, 0), color=COLOURS.get(label, "C1"))
            axes.fill_between(
                seconds, returns.min(0), returns.max(0), color=lines[label].get_color(), alpha=0.12, linewidth=0
            )
        axes.set(title=_title(env), xscale="log", xlabel="training seconds", xlim=(0.8, None))
        axes.xaxis.set_major_formatter("{x:g}")
    figure.supylabel("return (median and range)", fontsize=10)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
    return figure
