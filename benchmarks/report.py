"""Turn saved results into the docs' tables. In a page, ``<!-- NAME -->`` and ``<!-- end -->`` enclose each."""

import importlib
import json
import re
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import curves, runs, suites
from benchmarks.race import standings
from benchmarks.tables import name_of, table

DOCS = Path(__file__).parents[1] / "docs"


def _number(value):
    return f"{value:.0f}" if abs(value) >= 30 else f"{value:.1f}" if abs(value) >= 12 else f"{value:.2f}"


def _each(results, key="return"):
    return ", ".join(_number(result[key]) for result in results)


def _against(results, goal):
    """Steps, the goal, the median, whether that meets the goal, and each seed."""
    if not results:
        return ["", goal, "not run", "", ""]
    middle = median(result["return"] for result in results)
    steps = f"{results[0]['steps'] / 1000:.0f}k"
    return [steps, f"{goal:g}", f"**{_number(middle)}**", "yes" if middle >= goal else "**no**", _each(results)]


def _scores(suite, label, tasks):
    rows = [
        [name_of(env), *_against(runs.select(suite, label, env), task.goal), task.published]
        for env, task in tasks.items()
    ]
    columns = 6 + any(task.published for task in tasks.values())
    header = ["Task", "Steps", "Goal", "Median", "Met", "Each seed", "Published"]
    return table(header[:columns], [row[:columns] for row in rows])


def cells():
    rows = [
        [name_of(env), *(_each(runs.select("memory", label, env)) or "not run" for label in suites.CELLS)]
        for env in suites.MEMORY
    ]
    return table(["Task", *suites.CELLS.values()], [row for row in rows if row[2:] != ["not run"] * 2])


def features():
    rows = []
    for label, env in dict.fromkeys((run.label, run.env) for run in suites.features()):
        if results := runs.select("features", label, env):
            steps, _, middle, _, each = _against(results, 0)
            costs = [_each(results, key) if key in results[0] else "" for key in ("cost", "sampled_cost")]
            rows.append([env, label, steps, middle, each, *costs])
    return table(["Task", "Setting", "Steps", "Median", "Each seed", "Cost", "Cost, sampling"], rows)


def ensembles():
    rows = []
    for result in runs.load("ensembles"):
        members = result["members"]
        scores = map(_number, (result["ensemble"], median(members), max(members)))
        rows.append([result["env"], result["noise"] or "none", *scores, ", ".join(map(_number, members))])
    return table(["Task", "Noise", "Ensemble", "Median member", "Best member", "Each member"], rows)


def ablations():
    rows = [
        [x, *(_each(runs.select("ablations", x, env)) or "not run" for env in suites.ABLATED)] for x in suites.ABLATIONS
    ]
    return table(["Setting", *(f"{env}, {steps // 1000}k" for env, steps in suites.ABLATED.items())], rows)


def _by_key(suite, goal):
    """A row for each task and label."""
    keys = sorted(dict.fromkeys(key[:2] for key in suites.calls(suite)), key=lambda key: key[1])
    rows = [[env, label, *_against(runs.select(suite, label, env), goal)] for label, env in keys]
    return table(["Task", "Setting", "Steps", "Goal", "Median", "Met", "Each seed"], rows)


def _steps_until(goal, result):
    steps = next((steps for steps, _, score in result["curve"] if score >= goal), None)
    return f"{steps / 1000:.3g}k" if steps else f"over {result['steps'] // 1000}k"


def critic_view():
    rows = []
    for env, task in suites.HALF_BLIND.items():
        for label in suites.VIEWS:
            results = runs.select("critic_view", label, env)
            reached = ", ".join(_steps_until(task.goal, result) for result in results)
            rows.append([f"{env} ({task.goal})", label, reached or "not run", _each(results)])
    return table(["Task (return)", "Setting", "Steps until that return", "Final return"], rows)


def sac_entries():
    results = runs.load("sac_entries")
    trained = ", ".join(dict.fromkeys(result["env"] for result in results))
    car = _each(runs.select("sac_entries", "sac.yml", "MountainCarContinuous-v0"))
    return f"These entries trained: {trained}. MountainCarContinuous-v0 scored {car}."


_PLANT = {
    "offline": ("Error after learning from the tuned loop's logs, over the loop's", 1.05),
    "sluggish": ("The same for a sluggish, noisy loop", 0.8),
    "offline_offset": ("Steady offset after learning from the tuned loop's logs, in degrees", None),
    "worst_episode": ("The worst episode while going live, over the loop's error on it", 1.5),
    "live": ("Error after 30k live steps, over the loop's", 0.92),
    "movement": ("The heater's movement then, over the loop's", 2),
    "offset": ("Steady offset then, in degrees", 0.1),
    "worst_offset": ("The same on the worst of the 30 tanks", None),
    "false_alarms": ("Share of healthy episodes with an alarm", 0.05),
    "stuck_sensor": ("Share of stuck sensors that raise one", None),
    "weak_heater": ("Share of heaters at half their gain that raise one", None),
}


def plant():
    results, rows = runs.select("plant", "", "Tank"), []
    for key, (name, most) in _PLANT.items():
        middle = median(result[key] for result in results)
        met = "" if most is None else "yes" if middle <= most else "**no**"
        rows.append([name, most or "", f"**{middle:.2f}**", met, _each(results, key)])
    return table(["Measure", "At most", "Median", "Met", "Each seed"], rows)


def offline():
    envs, keys = dict.fromkeys(x["env"] for x in runs.load("offline")), ("sampled", "logged", "ours", "peer", "seconds")
    rows = [[env, *(_each(runs.select("offline", "", env), key) for key in keys)] for env in envs]
    return table(["Task", "The log", "Its policy, deterministic", "NeuroFlow", "d3rlpy", "Seconds"], rows)


def _ratio(row):
    if "noise" not in row:
        return f"{row['ratio']:.2f}, noise not measured"
    ratio = f"{row['ratio']:.2f} ± {row['ratio'] * row['noise']:.2f}"
    return ratio + (", within the noise" if abs(row["ratio"] - 1) <= row["ratio"] * row["noise"] else "")


def speed():
    rows = []
    for row in (row for section in json.loads((runs.RESULTS / "speed.json").read_text()).values() for row in section):
        peer = [row["peer"], f"{_number(row['theirs'])} {row['unit']}", _ratio(row)] if "peer" in row else [""] * 3
        rows.append([row["measure"], f"{_number(row['ours'])} {row['unit']}", *peer])
    return table(["Measure", "NeuroFlow", "Beside", "Its figure", "Its time / ours"], rows)


TABLES = {name: {name: partial(_scores, name, "defaults", tasks)} for name, tasks in suites.ON_DEFAULTS.items()}
TABLES["memory"]["cells"] = cells
TABLES["zoo"] = {"zoo": partial(_scores, "zoo", "NeuroFlow", suites.ZOO)}
TABLES["race"] = {make.__name__: make for make in (standings.race, standings.headline, standings.start_up)}
TABLES |= {
    make.__name__: {make.__name__: make}
    for make in (features, ensembles, speed, ablations, critic_view, sac_entries, plant, offline)
}
TABLES |= {name: {name: partial(_by_key, name, goal)} for name, goal in (("goals", 0.9), ("agents", -12))}


def publish(suite):
    """Print a suite's tables, and write them and its pictures into the docs."""
    for name, make in TABLES[suite].items():
        made = make()
        print(made, end="\n\n")
        slot = re.compile(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)")
        for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
            if slot.search(text := page.read_text()):
                page.write_text(slot.sub(lambda match, made=made: f"{match[1]}\n{made}\n\n{match[2]}", text))
    if suite in curves.DRAWN:
        curves.learning_curves().savefig(DOCS / "images" / "learning_curves.png", dpi=100)
    if suite == "plant":
        importlib.import_module("benchmarks.plant").picture().savefig(DOCS / "images" / "plant.png", dpi=100)
    if suite == "race":
        standings.picture().savefig(DOCS / "images" / "race.png", dpi=100)
