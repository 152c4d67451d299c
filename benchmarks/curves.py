"""The docs' picture of learning."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks import runs, suites
from benchmarks.tables import name_of

DRAWN = ("control", "memory", "discrete")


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
        axes.set_title(name_of(env), fontsize=10)
    figure.supxlabel("thousands of steps; one line for each seed, and the goal dashed")
    figure.supylabel("return")
    return figure
