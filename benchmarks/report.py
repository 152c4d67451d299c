"""Turn saved results into the docs' tables. In a page, ``<!-- NAME -->`` and ``<!-- end -->`` enclose each."""

import json
import re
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
    return [steps, goal, f"**{_number(middle)}**", "yes" if middle >= goal else "**no**", _each(results)]


_AGAINST = ["Task", "Steps", "Goal", "Median", "Met", "Each seed"]


def core():
    rows = [
        [_name(env), *_against(runs.select("core", "defaults", env), goal)] for env, (goal, _) in suites.CORE.items()
    ]
    return _table(_AGAINST, rows)


def zoo():
    rows = []
    for env, (goal, _, published) in suites.ZOO.items():
        results = runs.select("zoo", "NeuroFlow", env)
        seconds = _number(median(result["seconds"] for result in results)) if results else ""
        rows.append([_name(env), *_against(results, goal), seconds, published])
    return _table([*_AGAINST, "Seconds", "Published"], rows)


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


TABLES = {"core": [core], "zoo": [zoo, race], "features": [features], "ensembles": [ensembles], "speed": [speed]}


def publish(suite):
    """Print a suite's tables, and write them and its pictures into the docs."""
    for make in TABLES[suite]:
        table = make()
        print(table, end="\n\n")
        slot = re.compile(f"(?s)(<!-- {make.__name__} -->\n).*?(<!-- end -->)")
        for page in DOCS.glob("*.md"):
            if slot.search(text := page.read_text()):
                page.write_text(slot.sub(lambda match, table=table: f"{match[1]}\n{table}\n\n{match[2]}", text))
    if suite == "zoo":
        from benchmarks import curves

        curves.learning_curves().savefig(DOCS / "images" / "learning_curves.png", dpi=100)
        curves.race({env: racers(env) for env in suites.MEMORY_TASKS}).savefig(DOCS / "images" / "race.png", dpi=100)
