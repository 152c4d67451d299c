"""Markdown tables."""


def name_of(env):
    return env.removeprefix("popgym-").rsplit("-v", 1)[0]


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])
