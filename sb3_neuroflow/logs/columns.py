"""Reading a table's columns as numbers and as times. A missing value becomes NaN.

Words without a digit, such as "Bad", and a spreadsheet's errors count as missing.
Anything else that cannot be read is an error.
"""

import warnings

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype, is_timedelta64_dtype
from pandas.tseries.api import guess_datetime_format

_FLAGS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}


def _refuse(text: pd.Series, faulty: pd.Series, fault: str) -> None:
    if faulty.any():
        row = faulty.idxmax()
        raise ValueError(f"row {row} has {text[row]!r} in the column {text.name!r}, {fault}")


def _as_text(column: pd.Series) -> pd.Series:
    return column.dropna().astype(str).str.strip()


def read_numbers(column: pd.Series) -> np.ndarray:
    if is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    text = _as_text(column)
    with_comma = text.str.contains(",", regex=False)
    if with_comma.any() and text[with_comma].str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
        _refuse(text, with_comma, "where the comma may separate thousands. Export numbers without that.")
    plain = text.str.lower().replace(_FLAGS).str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
    numbers = pd.to_numeric(plain, errors="coerce")
    unread = text[numbers.isna()]
    faulty = unread.str.contains(r"^[^#]*\d") | numbers.isna().all()
    _refuse(text, faulty, "which is not a number. Export numbers without units and without thousands separators.")
    return numbers.reindex(column.index).to_numpy(np.float64, na_value=np.nan)


def _parse_dates(text: pd.Series) -> pd.Series:
    """Where day and month could be either way round, the reading under which time jumps least is taken."""
    dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if dates.notna().all():
        return dates
    readings = [dates]
    for day_first in (False, True):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the guess does not follow `dayfirst`
            spelling = guess_datetime_format(text.iloc[0], day_first) or "mixed"
        readings.append(pd.to_datetime(text, format=spelling, dayfirst=day_first, utc=True, errors="coerce"))
    dates = min(readings, key=lambda x: (x.isna().sum(), x.diff().dt.total_seconds().abs().sum()))
    _refuse(text, dates.isna(), "which is not a time, or is not spelled like the others. Use one spelling throughout.")
    return dates


def read_times(column: pd.Series) -> np.ndarray:
    """Numbers as they are; dates and durations in seconds."""
    if is_timedelta64_dtype(column):
        return read_numbers(column.dt.total_seconds())
    if is_datetime64_any_dtype(column):
        return read_times(column - column.min())
    if is_numeric_dtype(column):
        return read_numbers(column)
    text = _as_text(column)
    text = text[text.str.contains(r"\d")]
    if text.head(100).str.fullmatch(r"[-+]?\d+([.,]\d+)?").all():
        return read_numbers(column)
    return read_times(_parse_dates(text).reindex(column.index))
