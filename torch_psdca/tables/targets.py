"""Targets that a CSV file has left as text, such as "18,5", become numbers as any cells do."""

from typing import Any

import numpy as np
from narwhals.dependencies import is_into_series

from torch_psdca.tables.cells import numbers_of
from torch_psdca.tables.frames import Column, column_of, is_frame, table_of
from torch_psdca.tables.kinds import decided


def without_text(y: Any) -> Any:
    """A series or a frame with text as an array. Anything else stays as it is."""
    if is_frame(y):
        columns = table_of(y).columns
    elif is_into_series(y):
        columns = [column_of(y, "y")]
    else:
        return y
    if all(isinstance(column.cells, np.ndarray) for column in columns):
        return y
    numbers = np.stack([_numbers(column) for column in columns], 1)
    return numbers if is_frame(y) else numbers[:, 0]


def _numbers(column: Column) -> Any:
    return numbers_of(column, decided(column).spelling._replace(gap=None, offset=0))
