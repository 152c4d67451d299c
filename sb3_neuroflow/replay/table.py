"""Named columns that take memory as they fill."""

import copy
import math

import numpy as np
from numpy.typing import DTypeLike

Schema = dict[str, tuple[tuple[int, ...], DTypeLike]]  # name -> (shape of one row, dtype)


class Table:
    def __init__(self, schema: Schema, limit: int) -> None:
        self.limit, self.allocated = limit, 0
        self.columns = {name: np.zeros((0, *shape), dtype) for name, (shape, dtype) in schema.items()}
        self.row_bytes = sum(math.prod(column.shape[1:]) * column.itemsize for column in self.columns.values())

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def reserve(self, rows: int) -> None:
        """Make room for ``rows``. Sizes are halvings of the limit, so a copy never needs more than a full table."""
        if rows <= self.allocated:
            return
        size = self.limit
        while size // 2 >= max(rows, 256):
            size //= 2
        for name, column in self.columns.items():
            grown = np.zeros((size, *column.shape[1:]), column.dtype)  # untouched pages cost nothing
            grown[: len(column)] = column
            self.columns[name] = grown
        self.allocated = size

    def clear(self, name: str, shape: tuple[int, ...]) -> None:
        """Make a column anew, with zeros and another shape of row."""
        old = self.columns[name]
        self.columns[name] = np.zeros((len(old), *shape), old.dtype)
        self.row_bytes += (math.prod(shape) - math.prod(old.shape[1:])) * old.itemsize

    def select(self, rows: slice | np.ndarray, limit: int) -> Table:
        """A table of just those rows; a slice shares our memory."""
        table = copy.copy(self)
        table.limit, table.columns = limit, {name: column[rows] for name, column in self.columns.items()}
        table.allocated = len(next(iter(table.columns.values())))
        return table

    def restore(self, columns: dict[str, np.ndarray]) -> None:
        """Take over saved columns, which must have our names, shapes and types."""
        rows = len(next(iter(columns.values())))
        for name, ours in self.columns.items():
            theirs = columns.get(name)
            if theirs is None or (theirs.shape, theirs.dtype) != ((rows, *ours.shape[1:]), ours.dtype):
                raise ValueError(f"it is damaged: its column {name!r} is missing or has the wrong form.")
        self.columns, self.allocated = {name: columns[name] for name in self.columns}, rows
