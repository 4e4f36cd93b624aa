"""The cells of a column of numbers or dates as floats, however they are spelt. A gap is NaN."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from torch_psdca.tables import numerals, times
from torch_psdca.tables.frames import Array, CellError, Column
from torch_psdca.tables.numerals import Numeral

# What stands for a gap, once its case and punctuation are gone. So do "?", "--" and "#N/A".
GAPS = frozenset(
    ("", "na", "nan", "nat", "nd", "null", "none", "nil", "missing", "unknown", "notavailable")
)
SPREADSHEET_ERRORS = frozenset(("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"))
OTHER_GAPS = SPREADSHEET_ERRORS | {r"\N", "0000-00-00", "0000-00-00 00:00:00"}

Readings = Mapping[str, Any]  # What a cell means, in each style in which it can be read.


class Spelling(NamedTuple):
    """How training's rows wrote a column. Models store it.

    Attributes:
        style: A decimal point or comma, or the day or the month first, if they showed it.
        unit: One that they wrote beside their numbers.
        gap: A word of their own for a missing value.
        zone: That of their times.
        offset: It is taken off integers that a float would not tell apart.
        was_empty: Whether they had no value at all. Any text then counts as a gap.
        is_literal: Whether a text matches a level only if it is spelt the same.
    """

    style: str | None = None
    unit: str = ""
    gap: str | None = None
    zone: str | None = None
    offset: int = 0
    was_empty: bool = False
    is_literal: bool = False


def is_missing(cell: Any) -> bool:
    """None, or one of the values that do not equal themselves."""
    is_itself = cell == cell
    return cell is None or not (is_itself is True or is_itself is np.True_)


def is_gap(cell: Any) -> bool:
    if not isinstance(cell, str):
        return is_missing(cell)
    return "".join(filter(str.isalnum, cell)).casefold() in GAPS or cell.strip() in OTHER_GAPS


def as_number(cell: Any) -> Readings:
    if isinstance(cell, str):
        return numerals.readings(cell)
    if isinstance(cell, np.timedelta64):
        cell = cell / np.timedelta64(1, "s")
    elif isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, (numbers.Integral, np.bool_)):
        numeral = Numeral(int(cell))
    elif isinstance(cell, (numbers.Real, Decimal)):
        numeral = Numeral(float(cell))
    else:
        return {}
    return {numerals.POINT: numeral, numerals.COMMA: numeral}


def as_date(cell: Any) -> Readings:
    if isinstance(cell, str):
        return times.readings(cell)
    time = times.as_datetime(cell)
    return {} if time is None else {times.DAY_FIRST: time, times.MONTH_FIRST: time}


def style_of(readings: Mapping[Any, Readings]) -> str | None:
    """The one style in which all these cells can be read, if there is just one.

    Cells such as "1.234" that all have a point are decimals, as any program reads them.
    """
    styles = set.intersection(*map(set, readings.values())) if readings else set()
    if len(styles) == 1:
        return styles.pop()
    have_points = all(isinstance(cell, str) and "." in cell for cell in readings)
    return numerals.POINT if numerals.POINT in styles and have_points else None


def meanings(column: Column, readings: Mapping[Any, Readings], style: str | None) -> Iterable[Any]:
    """Of each cell in turn: in this `style`, or else in the only way that it can be read."""
    for cell, by_style in readings.items():
        if style and style in by_style:
            yield by_style[style]
        elif len(set(by_style.values())) == 1:
            yield next(iter(by_style.values()))
        else:
            first, second = by_style
            raise CellError(
                f"the column {column.label} holds {cell!r}, which could be read with the {first} "
                f"or with the {second}, and no other cell says which. Convert the column first"
            )


def numbers_of(column: Column, spelling: Spelling) -> Array:
    """A duration counts as its seconds."""
    cells = column.cells
    if isinstance(cells, np.ndarray) and not spelling.offset:
        if cells.dtype.kind in "biuf":
            return cells
        if cells.dtype.kind == "m":
            seconds: Array = cells / np.timedelta64(1, "s")
            return seconds
        if not (spelling.was_empty or np.isnat(cells).all()):
            raise CellError(f"the column {column.label} should hold numbers, but has dates")
        return np.full(len(cells), np.nan)

    def as_float(numeral: Numeral) -> float:
        if numeral.unit not in ("", spelling.unit) and not spelling.was_empty:
            raise CellError(
                f"the column {column.label} should hold numbers, but has {numeral.value} with "
                f"the unit {numeral.unit!r}, which training did not have"
            )
        try:
            return float(numeral.value - spelling.offset)
        except OverflowError as error:
            raise CellError(f"the column {column.label} has a number beyond any float") from error

    return _converted(column, spelling, "numbers", as_number, as_float)


def seconds_of(column: Column, spelling: Spelling) -> Array:
    """Since 1970, on the clocks of the column's zone."""
    if isinstance(column.cells, np.ndarray) and column.cells.dtype.kind == "M":
        return times.seconds_of_array(column.cells, column.zone, spelling.zone)

    def as_float(time: datetime) -> float:
        return times.seconds_of(time, spelling.zone)

    return _converted(column, spelling, "dates", as_date, as_float)


def _converted(
    column: Column,
    spelling: Spelling,
    kind: str,
    read: Callable[[Any], Readings],
    as_float: Callable[[Any], float],
) -> Array:
    distinct = column.distinct()
    readings = {}
    for cell in distinct.values:
        by_style = {} if is_missing(cell) else read(cell)
        if by_style:
            readings[cell] = by_style
        elif not (is_gap(cell) or cell == spelling.gap or spelling.was_empty):
            raise CellError(f"the column {column.label} should hold {kind}, but has {cell!r}")
    found = meanings(column, readings, spelling.style or style_of(readings))
    floats = dict(zip(readings, map(as_float, found), strict=True))
    converted: Array = np.array([floats.get(cell, math.nan) for cell in distinct.values])
    return converted[distinct.places]
