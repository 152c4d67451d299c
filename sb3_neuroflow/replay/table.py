"""Named columns that take memory as they fill."""

import math
from typing import Any

import numpy as np

Schema = dict[str, tuple[tuple[int, ...], Any]]  # name -> (shape of one row, dtype)


class Table:
    def __init__(self, schema: Schema, limit: int) -> None:
        self.limit, self.allocated = limit, 0
        self.columns = {name: np.zeros((0, *shape), dtype) for name, (shape, dtype) in schema.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(column.shape[1:]) * column.itemsize for column in self.columns.values())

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

    def select(self, rows: slice | np.ndarray, limit: int) -> "Table":
        """A table of just those rows; a slice shares our memory."""
        table = Table({}, limit)
        table.columns = {name: column[rows] for name, column in self.columns.items()}
        table.allocated = len(next(iter(table.columns.values())))
        return table
