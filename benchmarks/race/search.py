"""The search that every entrant gets: change two settings at a time, and keep a change that is quicker on two seeds."""

import random
from math import inf

from benchmarks import runs
from benchmarks.race import heat
from benchmarks.race.courses import COURSES
from benchmarks.race.entrants import ENTRANTS

SUITE, SEEDS = "race_search", (100, 101)
TRIALS, TRIALS_IF_LARGE = 8, 2


def _cost(label, name, settings, to_beat):
    """(the mean seconds, or infinity; minus the best return), so that lower is better. Hopeless trials end early."""
    seconds = []
    for seed in SEEDS[: 1 if COURSES[name].large else None]:
        result = next(
            (x for x in runs.select(SUITE, label, name) if (x["settings"], x["seed"]) == (settings, seed)), None
        )
        if result is None:
            result = heat.run(label, name, settings, seed, min(COURSES[name].cut_off, round(1.2 * to_beat, 2)))
            result["best"] = max(point[2] for point in result.pop("curve"))
            runs.append(SUITE, result)
        if result["seconds"] is None:
            return inf, -len(seconds), -result["best"]
        seconds.append(result["seconds"])
    return (sum(seconds) / len(seconds),)


def tuned_settings(label, name):
    """Trials that are on record are not run again."""
    entrant, course, rng = ENTRANTS[label], COURSES[name], random.Random(0)
    if entrant.space is None:
        return {}
    space = entrant.space(course)
    best, free = {key: values[0] for key, values in space.items()}, [key for key in space if len(space[key]) > 1]
    lowest = _cost(label, name, best, inf)
    for _ in range((TRIALS_IF_LARGE if course.large else TRIALS) - 1):
        trial = best | {key: rng.choice([x for x in space[key] if x != best[key]]) for key in rng.sample(free, 2)}
        if (cost := _cost(label, name, trial, lowest[0])) < lowest:
            best, lowest = trial, cost
    return best
