"""Reading logs."""

from pathlib import Path

import pandas as pd
import pytest

from sb3_neuroflow.logs import read_episodes

# Two runs, ten minutes apart. The day is the 3rd of April, which can be misread as the 4th of March.
ROWS = [
    ("2026-04-03 23:59:40", 20.5, 50, 80.25),
    ("2026-04-03 23:59:50", 21.5, 50, 70),
    ("2026-04-04 00:00:00", 23.25, 50, 60),
    ("2026-04-04 00:10:00", 40, 45, 10),
    ("2026-04-04 00:10:10", 41.5, 45, 0),
]
TABLE = pd.DataFrame(ROWS, columns=["time", "temp °C", "set point", "heater"])
CLEAN = TABLE.to_csv(index=False, lineterminator="\n")
SEMICOLONS = TABLE.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")


def read(source, **options):
    if isinstance(source, str | bytes):
        Path("log.csv").write_bytes(source.encode() if isinstance(source, str) else source)
        source = "log.csv"
    given = dict(time="time", reward=lambda t: t["temp °C"].shift(-1) - t["set point"]) | options
    return read_episodes(source, ["temp °C", "set point"], "heater", **given)


def spelled(spelling):
    return TABLE.assign(time=pd.to_datetime(TABLE["time"]).dt.strftime(spelling)).to_csv(index=False)


def parquet():
    TABLE.assign(time=pd.to_datetime(TABLE["time"])).set_index("time").to_parquet("log.PARQUET")
    return Path("log.PARQUET")


EXPORTS = {
    "clean": lambda: CLEAN,
    "semicolons and decimal commas": lambda: SEMICOLONS,
    "quoted decimal commas": lambda: TABLE.to_csv(index=False, decimal=","),
    "tabs": lambda: CLEAN.replace(",", "\t"),
    "byte-order mark": lambda: "\ufeff" + CLEAN,
    "Windows": lambda: "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", ";\r\n"),
    "old Mac": lambda: CLEAN.replace("\n", "\r"),
    "title": lambda: 'Boiler 2, the 3" line\n\nexported at; noon\n' + CLEAN,
    "blank rows": lambda: CLEAN.replace("70.0\n", "70.0\n\n,,,\n  \n") + "\n\n",
    "units row": lambda: CLEAN.replace("heater\n", "heater\n-,°C,°C,%\n"),
    "case and spaces": lambda: CLEAN.replace("time,temp °C,set point,heater", "TIME, Temp °C ,Set  Point,HEATER"),
    "day first": lambda: spelled("%d.%m.%Y %H:%M:%S"),
    "day first, with slashes": lambda: spelled("%d/%m/%Y %H:%M:%S"),
    "month first": lambda: spelled("%m/%d/%Y %I:%M:%S %p"),
    "short year": lambda: spelled("%d-%b-%y %H:%M:%S"),
    "zone": lambda: spelled("%Y-%m-%dT%H:%M:%S+02:00"),
    "seconds": lambda: TABLE.assign(time=[0, 10, 20, 620, 630]).to_csv(index=False),
    "newest first": lambda: TABLE[::-1].to_csv(index=False),
    "other columns": lambda: TABLE.assign(note="a, b").to_csv(),
    "a DataFrame": lambda: TABLE,
    "Parquet": parquet,
}


@pytest.mark.parametrize("export", EXPORTS)
def test_a_file_as_people_export_it_gives_the_same_episodes(export):
    first, second = log = read(EXPORTS[export]())
    assert first["observations"].tolist() == [[20.5, 50], [21.5, 50], [23.25, 50]]
    assert (first["actions"].tolist(), first["rewards"].tolist()) == ([[80.25], [70]], [-28.5, -26.75])
    assert (first["terminations"].tolist(), first["truncations"].tolist()) == ([False, False], [False, True])
    assert (second["observations"].tolist(), second["rewards"].tolist()) == ([[40, 45], [41.5, 45]], [-3.5])
    assert (first["observation_names"], log.summary.gaps) == (["temp °C", "set point"], 1)
    assert list(TABLE.columns) == ["time", "temp °C", "set point", "heater"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        (CLEAN.replace("heater", "power"), r"no column 'heater'.*'power'"),
        (CLEAN.encode("cp1252"), "not utf-8 text.*cp1252"),
        (CLEAN.encode("utf-16"), "not utf-8 text.*utf-16"),
        (CLEAN.replace("21.5", "21.5 C"), r"row 3 has '21.5 C' in the column 'temp °C'"),
        (SEMICOLONS.replace("21,5", "1.021,5"), r"row 3 has '1.021,5'"),
        (CLEAN.replace("21.5", '"1,021"'), "may separate thousands"),
        (SEMICOLONS.replace(";", ","), "commas serve both"),
        (CLEAN.replace("2026-04-04 00:10:00", "99 o'clock"), "row 5 has .* not a time"),
        (TABLE.assign(time="2026-04-03 23:59").to_csv(), "same time as the row before"),
        (TABLE.assign(HEATER=1, Heater=2).drop(columns="heater").to_csv(), "2 columns called 'heater'"),
        (CLEAN.partition("\n")[0], "no step to read"),
    ],
    ids=range(12),
)
def test_a_file_that_cannot_be_read_says_why(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_another_encoding_can_be_named():
    assert read(CLEAN.encode("cp1252"), encoding="cp1252").summary.steps == 3


def test_a_missing_value_breaks_an_episode_and_is_counted():
    log = read(
        "temp °C,set point,heater,r\n1,0,1,1\n2,0,2,2\nBad,0,3,3\n4,0,4,4\n5,0,,5\n6,0,6,6\n7,0,,\n",
        time=None,
        reward="r",
    )
    assert [episode["observations"][:, 0].tolist() for episode in log] == [[1, 2], [4, 5], [6, 7]]
    assert [episode["rows"].tolist() for episode in log] == [[2], [5], [7]]
    assert log.summary.missing == {"temp °C": 1, "heater": 1}
    assert str(log.summary).startswith("7 rows gave 3 episodes with 3 steps")


def test_units_that_log_side_by_side_are_told_apart_and_a_terminal_step_is_kept():
    table = pd.DataFrame(dict(unit=list("ababab"), t=[0, 0, 1, 1, 2, 2], x=range(6), over=["no"] * 5 + ["TRUE"]))
    a, b = read_episodes(table, dict(seen="x"), "x", "x", episode="unit", time="t", terminated="over", cost="t")
    assert (a["observations"]["seen"].ravel().tolist(), a["costs"].tolist()) == ([0, 2, 4], [0, 1])
    assert (b["rewards"].tolist(), b["terminations"].tolist()) == ([1, 3, 5], [False, False, True])


def test_a_faulty_reward_function_is_explained():
    with pytest.raises(ValueError, match=r"asks for 'price'.*'heater'"):
        read(CLEAN, reward=lambda table: table["price"])
    with pytest.raises(ValueError, match="whole table"):
        read(CLEAN, reward=lambda row: 1 if row["heater"] > 3 else 0)
