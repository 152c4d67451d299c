"""Turn saved results into the docs' tables. In a page, ``<!-- NAME -->`` and ``<!-- end -->`` enclose each."""

import json
import re
from functools import partial
from math import inf
from pathlib import Path
from statistics import median

from benchmarks import runs, suites

DOCS = Path(__file__).parents[1] / "docs"


def _number(value):
    return f"{value:.0f}" if abs(value) >= 30 else f"{value:.1f}" if abs(value) >= 12 else f"{value:.2f}"


def _each(results, key="return"):
    return ", ".join(_number(result[key]) for result in results)


def _name(env):
    return env.removeprefix("popgym-")


def _table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def _against(results, goal):
    """Steps, the goal, the median, whether that meets the goal, and each seed."""
    if not results:
        return ["", goal, "not run", "", ""]
    middle = median(result["return"] for result in results)
    steps = f"{results[0]['steps'] / 1000:.0f}k"
    return [steps, f"{goal:g}", f"**{_number(middle)}**", "yes" if middle >= goal else "**no**", _each(results)]


def _scores(suite, label, tasks):
    rows = [
        [_name(env), *_against(runs.select(suite, label, env), task.goal), task.published]
        for env, task in tasks.items()
    ]
    columns = 6 + any(task.published for task in tasks.values())
    header = ["Task", "Steps", "Goal", "Median", "Met", "Each seed", "Published"]
    return _table(header[:columns], [row[:columns] for row in rows])


def cells():
    rows = [
        [_name(env), *(_each(runs.select("memory", label, env)) or "not run" for label in suites.CELLS)]
        for env in suites.MEMORY
    ]
    return _table(["Task", *suites.CELLS.values()], [row for row in rows if row[2:] != ["not run"] * 2])


def racers(env):
    """Each label's results on one env."""
    labels = dict.fromkeys(run.label for run in suites.zoo() if run.env == env)
    found = {label: runs.select("zoo", label, env) for label in labels}
    found["NeuroFlow, defaults"] = runs.select("core", "defaults", env)
    return {label: results for label, results in found.items() if results and results[0]["curve"]}


def race():
    rows = []
    for env, (goal, _) in suites.RACE.items():
        times = {}
        for label, results in racers(env).items():
            held = [runs.seconds_until_held(result["curve"], goal) for result in results]
            each = [f"{s:.1f}" if s else f"not in {r['seconds']:.0f}" for s, r in zip(held, results, strict=True)]
            times[label] = median(s or inf for s in held), each
        rival = min((seconds for label, (seconds, _) in times.items() if "NeuroFlow" not in label), default=inf)
        for label, (seconds, each) in times.items():
            sooner = f"**{rival / seconds:.1f}x**" if "NeuroFlow" in label and max(rival, seconds) < inf else ""
            middle = f"{seconds:.1f}" if seconds < inf else "never"
            rows.append([f"{_name(env)} ({goal})", label, middle, sooner, ", ".join(each)])
    return _table(["Task (return)", "Algorithm", "Median seconds", "Sooner than the best rival", "Each seed"], rows)


def features():
    rows = []
    for label, env in dict.fromkeys((run.label, run.env) for run in suites.features()):
        if results := runs.select("features", label, env):
            steps, _, middle, _, each = _against(results, 0)
            costs = [_each(results, key) if key in results[0] else "" for key in ("cost", "sampled_cost")]
            rows.append([env, label, steps, middle, each, *costs])
    return _table(["Task", "Setting", "Steps", "Median", "Each seed", "Cost", "Cost, sampling"], rows)


def ensembles():
    rows = []
    for result in runs.load("ensembles"):
        members = result["members"]
        scores = map(_number, (result["ensemble"], median(members), max(members)))
        rows.append([result["env"], result["noise"] or "none", *scores, ", ".join(map(_number, members))])
    return _table(["Task", "Noise", "Ensemble", "Median member", "Best member", "Each member"], rows)


def speed():
    rows = []
    for row in (row for section in json.loads((runs.RESULTS / "speed.json").read_text()).values() for row in section):
        peer = (
            [row["peer"], f"{_number(row['theirs'])} {row['unit']}", f"{row['ratio']:.2f}"]
            if "peer" in row
            else [""] * 3
        )
        rows.append([row["measure"], f"{_number(row['ours'])} {row['unit']}", *peer])
    return _table(["Measure", "NeuroFlow", "Beside", "Its figure", "Its time / ours"], rows)


TABLES = {name: {name: partial(_scores, name, "defaults", tasks)} for name, tasks in suites.ON_DEFAULTS.items()}
TABLES["core"]["race"], TABLES["memory"]["cells"] = race, cells
TABLES["zoo"] = {"zoo": partial(_scores, "zoo", "NeuroFlow", suites.ZOO), "race": race}
TABLES |= {make.__name__: {make.__name__: make} for make in (features, ensembles, speed)}


def publish(suite):
    """Print a suite's tables, and write them and its pictures into the docs."""
    from benchmarks import curves

    for name, make in TABLES[suite].items():
        table = make()
        print(table, end="\n\n")
        slot = re.compile(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)")
        for page in DOCS.glob("*.md"):
            if slot.search(text := page.read_text()):
                page.write_text(slot.sub(lambda match, table=table: f"{match[1]}\n{table}\n\n{match[2]}", text))
    if suite in curves.DRAWN:
        curves.learning_curves().savefig(DOCS / "images" / "learning_curves.png", dpi=100)
    if "race" in TABLES[suite]:
        curves.race({env: racers(env) for env in suites.MEMORY_TASKS}).savefig(DOCS / "images" / "race.png", dpi=100)
