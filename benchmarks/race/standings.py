"""The race's tables and picture."""

from math import inf
from statistics import median

import numpy as np
from matplotlib.figure import Figure

from benchmarks import runs
from benchmarks.race.courses import COURSES
from benchmarks.race.entrants import DEFAULTS, ENTRANTS, TUNED
from benchmarks.race.heat import HOLD
from benchmarks.tables import name_of, table


def _field(name):
    """The results of each entrant that has any."""
    return {label: results for label in ENTRANTS if (results := runs.select("race", label, name))}


def _median_seconds(results):
    return median(result["seconds"] or inf for result in results)


def _seconds(seconds, cut_off):
    return f"{seconds:.1f}" if seconds < inf else f"over {cut_off}"


def _steps(results):
    steps = median(result["curve"][-HOLD][0] if result["seconds"] else inf for result in results)
    return f"{steps / 1000:.1f}k" if steps < inf else ""


def _over_defaults(results, field):
    theirs, ours = _median_seconds(results), _median_seconds(field[DEFAULTS]) if DEFAULTS in field else inf
    if inf == ours or results is field[DEFAULTS]:
        return ""
    return f"{theirs / ours:.2g}" if theirs < inf else f"over {results[0]['cut_off'] / ours:.1f}"


def race():
    rows = []
    for name, course in COURSES.items():
        field = _field(name)
        for place, (label, results) in enumerate(sorted(field.items(), key=lambda item: _median_seconds(item[1]))):
            task, cut_off = "" if place else f"**{name_of(name)}** ({course.goal})", results[0]["cut_off"]
            each = ", ".join(_seconds(result["seconds"] or inf, cut_off) for result in results)
            middle, shown = _seconds(_median_seconds(results), cut_off), f"**{label}**" if label == DEFAULTS else label
            rows.append([task, shown, middle, _over_defaults(results, field), _steps(results), each])
    header = ["Task (return)", "Entrant", "Median seconds", "Its time / our defaults'", "Median steps", "Each seed"]
    return table(header, rows)


def headline():
    rows = []
    for name, course in COURSES.items():
        field = _field(name)
        peers = {label: results for label, results in field.items() if label not in (DEFAULTS, TUNED)}
        if DEFAULTS in field and peers:
            best = min(peers, key=lambda label: _median_seconds(peers[label]))
            ours, theirs = (
                ", ".join(filter(None, (_seconds(_median_seconds(x), course.cut_off) + " s", _steps(x))))
                for x in (field[DEFAULTS], peers[best])
            )
            rows.append([name_of(name), ours, theirs, best if _median_seconds(peers[best]) < inf else "all of them"])
    return table(["Task", "NeuroFlow's defaults", "The quickest tuned peer", "Which"], rows)


def start_up():
    """On the small tasks. The first run in each process has paid for the imports."""
    small = [x for x in runs.load("race") if not (COURSES[x["env"]].large or COURSES[x["env"]].pictures)]
    firsts = {label: [x["start_up"] for x in small if (x["label"], x["seed"]) == (label, 0)] for label in ENTRANTS}
    return table(["Entrant", "Seconds of start-up"], [[x, f"{median(each):.1f}"] for x, each in firsts.items() if each])


def picture():
    names = [name for name in COURSES if _field(name)]
    figure = Figure((11, 2.6 * -(-len(names) // 3)), layout="constrained")
    for i, name in enumerate(names):
        axes, field = figure.add_subplot(-(-len(names) // 3), 3, i + 1), _field(name)
        cut_off, labels = COURSES[name].cut_off, sorted(field, key=lambda label: -_median_seconds(field[label]))
        for row, label in enumerate(labels):
            colour = "C0" if label in (DEFAULTS, TUNED) else "gray"
            axes.barh(label, min(_median_seconds(field[label]), cut_off), color=colour, alpha=0.5)
            seconds = np.minimum([result["seconds"] or inf for result in field[label]], cut_off)
            axes.plot(seconds, [row] * len(seconds), ".", color=colour)
        axes.axvline(cut_off, color="black", linestyle="--", linewidth=1)
        axes.set_title(name_of(name), fontsize=10)
        axes.tick_params(labelsize=8)
    figure.supxlabel("training seconds until solved: the median, each seed, and the cut-off dashed", fontsize=10)
    return figure
