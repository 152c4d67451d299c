"""From a file, as people export it, to a table whose index holds the file's own row numbers."""

import csv
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from sb3_neuroflow import extras

type Source = str | os.PathLike[str] | pd.DataFrame

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 1000  # for the header, and for a decimal comma


def _folded(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def _missing(names: Iterable[str], columns: Iterable[object]) -> list[str]:
    present = set(map(_folded, columns))
    return [name for name in names if _folded(name) not in present]


def _no_such_columns(names: Sequence[str], columns: Sequence[object]) -> ValueError:
    shown = [str(column).strip() for column in columns[:40]]
    return ValueError(f"it has no column {_missing(names, columns)[0]!r}. Its columns are {shown}.")


def _find_header(lines: list[str], names: Sequence[str]) -> tuple[int, str, list[str]]:
    """The index of the first line that holds all the names, its delimiter and its fields."""
    candidates = (
        (i, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for i, line in enumerate(lines)
        for delimiter in _DELIMITERS
    )
    best = min(candidates, key=lambda found: (len(_missing(names, found[2])), -len(found[2])), default=None)
    if best is None:
        raise ValueError("it is empty.")
    if _missing(names, best[2]):
        raise _no_such_columns(names, best[2])
    return best


def _read_csv(path: Path, names: Sequence[str], encoding: str) -> pd.DataFrame:
    with path.open(encoding=encoding) as file:
        lines = [line.removeprefix("\ufeff") for line in itertools.islice(file, _LINES_SEARCHED)]
        skipped, delimiter, header = _find_header(lines, names)
        decimal_commas = delimiter != "," and any(re.search(r"\d,\d", line) for line in lines[skipped + 1 :])
        file.seek(0)
        for _ in range(skipped + 1):  # pandas would read a quote in a title as the start of a field
            file.readline()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # columns with stray text are converted later
            warnings.simplefilter("error", pd.errors.ParserWarning)
            try:
                table = pd.read_csv(
                    file,
                    sep=delimiter,
                    decimal="," if decimal_commas else ".",
                    names=range(len(header)),
                    index_col=False,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                )
            except (pd.errors.ParserWarning, pd.errors.ParserError) as error:
                raise ValueError(
                    f"its rows do not fit its header of {len(header)} fields, as when commas serve both as delimiters "
                    f"and as decimal marks. Export it with semicolons. Counting from the header, pandas says: {error}"
                ) from error
    table.columns, table.index = pd.Index(header), table.index + skipped + 2
    return table


def read_table(source: Source, names: Sequence[str], encoding: str) -> pd.DataFrame:
    """The rows that are not blank. Columns that match ``names``, but for case and spacing, get those names."""
    if not isinstance(source, pd.DataFrame) and Path(source).suffix.lower() not in (".parquet", ".pq"):
        try:
            table = _read_csv(Path(source), names, encoding)
        except UnicodeError as error:
            raise ValueError(
                f"it is not {encoding} text. Export it as 'CSV UTF-8', or name its encoding: Excel's other CSV "
                "files are often 'cp1252', and its 'Unicode text' is 'utf-16'."
            ) from error
    else:
        if not isinstance(source, pd.DataFrame):
            extras.require("pyarrow", "logs")
            source = pd.read_parquet(source)
        table = source.reset_index(drop=not any(source.index.names) or source.index.name in source.columns)
        table.index += 1
    if _missing(names, table.columns):
        raise _no_such_columns(names, list(table.columns))
    columns = [str(column).strip() for column in table.columns]
    for name in names:
        matches = [i for i, x in enumerate(columns) if x == name] or [
            i for i, x in enumerate(columns) if _folded(x) == _folded(name)
        ]
        if len(matches) > 1:
            raise ValueError(f"it has {len(matches)} columns called {name!r}. Rename all but one of them.")
        columns[matches[0]] = name
    table.columns = pd.Index(columns)
    filled = table.notna().any(axis=1)
    return table if filled.all() else table[filled].copy()
