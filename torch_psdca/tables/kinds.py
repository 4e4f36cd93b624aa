"""Decides from all of a column's cells whether it holds numbers, dates or text."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torch_psdca.core.sizes import at_once
from torch_psdca.tables import cells, times
from torch_psdca.tables.cells import Readings, Spelling
from torch_psdca.tables.frames import CellError, Column, Distinct
from torch_psdca.tables.vocabulary import MOST_LEVELS

EXACT_UP_TO = 2**53  # A float holds every integer up to this.
MOST_STRAYS = 0.1  # Where more of the cells are neither numbers nor gaps, a column is text.
MOST_MERGED = 0.01  # Where floats merge more of its distinct integers, they are identifiers.


class ColumnKind:
    """Plain strings, since models store them."""

    NUMBER = "number"
    DATE = "date"
    TEXT = "text"


class Decided(NamedTuple):
    kind: str
    spelling: Spelling = Spelling()


class _Parsed(NamedTuple):
    """The distinct cells that are no gaps: those with `readings`, and the `strays` without."""

    readings: dict[Any, Readings]
    strays: list[Any]

    @property
    def has_gap_word(self) -> bool:
        """Whether the strays are one word with no digit, such as "withheld"."""
        return len(self.strays) == 1 and not _has_digit(self.strays[0])


LEVELS = Decided(ColumnKind.TEXT)
EMPTY = Decided(ColumnKind.NUMBER, Spelling(was_empty=True))


def decided(column: Column) -> Decided:
    if column.is_categorical:
        return LEVELS
    if isinstance(column.cells, np.ndarray):
        return _of_array(column)
    distinct = column.distinct()
    if all(map(cells.is_missing, distinct.values)):
        return EMPTY
    as_numbers = _parsed(distinct, cells.as_number)
    if as_numbers is not None:
        return _of_numerals(column, as_numbers)
    as_dates = _parsed(distinct, cells.as_date)
    if as_dates is None or (as_dates.strays and _are_few(as_dates, column)):
        return LEVELS
    spelling = _spelling(column, as_dates, "dates")
    found = cells.meanings(column, as_dates.readings, spelling.style)
    zone = times.zone_name(time.tzinfo for time in found)
    return Decided(ColumnKind.DATE, spelling._replace(zone=zone))


def are_exact(integers: Any) -> bool:
    """Whether floats hold them all. An array on disk is read a little at a time."""
    if not integers.shape:
        return are_exact(np.reshape(integers, 1))
    length = at_once(math.prod(integers.shape[1:]))
    parts = (integers[start : start + length] for start in range(0, integers.shape[0], length))
    ends = (int(end) for part in parts for end in (part.min(initial=0), part.max(initial=0)))
    return all(abs(end) < EXACT_UP_TO for end in ends)


def _of_array(column: Column) -> Decided:
    values = np.asarray(column.cells)
    if values.dtype.kind == "M":
        return Decided(ColumnKind.DATE, Spelling(zone=times.zone_name([column.zone])))
    if values.dtype.kind == "f" and np.isnan(values).all():
        return EMPTY
    if values.dtype.kind in "iu" and not are_exact(values):
        return _of_integers(np.unique(values).tolist(), Spelling())
    return Decided(ColumnKind.NUMBER)


def _parsed(distinct: Distinct, read: Callable[[Any], Readings]) -> _Parsed | None:
    """None if the cells are plainly of another kind."""
    parsed = _Parsed(readings={}, strays=[])
    counted = zip(distinct.values, distinct.counts, strict=True)
    present = {cell: count for cell, count in counted if not cells.is_gap(cell)}
    strays_left = MOST_STRAYS * sum(present.values())
    for cell, count in present.items():
        by_style = read(cell)
        if by_style:
            parsed.readings[cell] = by_style
            continue
        parsed.strays.append(cell)
        strays_left -= count
        if strays_left < 0 and not parsed.has_gap_word:
            return None
    return parsed if parsed.readings else None


def _of_numerals(column: Column, parsed: _Parsed) -> Decided:
    numerals = {cell: next(iter(by_style.values())) for cell, by_style in parsed.readings.items()}
    are_whole = all(isinstance(numeral.value, int) for numeral in numerals.values())
    units = Counter(numeral.unit for numeral in numerals.values())
    ((unit, _),) = units.most_common(1)
    # In "2A" or "5k", among plain numbers, the letter is no unit that could be dropped.
    others = [cell for cell, numeral in numerals.items() if numeral.unit not in ("", unit)]
    strays = parsed.strays + others
    readings = dict(parsed.readings)
    for cell in others:
        del readings[cell]
    parsed = _Parsed(readings, strays)
    if sum(map(_has_digit, strays)) > MOST_STRAYS * len(readings):
        return LEVELS
    if are_whole and _are_codes(parsed, column, has_letters=unit.isalpha()):
        return LEVELS
    spelling = _spelling(column, parsed, "numbers")._replace(unit=unit)
    values = [numeral.value for numeral in cells.meanings(column, readings, spelling.style)]
    return _of_integers(values, spelling) if are_whole else Decided(ColumnKind.NUMBER, spelling)


def _are_codes(parsed: _Parsed, column: Column, has_letters: bool) -> bool:
    """Whether whole numbers are names: too long to count anything, or beside such as "2A"."""
    lengths = {len(str(cell).strip()) for cell in parsed.readings}
    if not (parsed.strays or has_letters):
        are_texts = all(isinstance(cell, str) for cell in parsed.readings)
        return are_texts and min(lengths) > len(str(EXACT_UP_TO))
    have_one_length = len(lengths) == 1 and any(map(_has_digit, parsed.strays))
    return have_one_length or _are_few(parsed, column)


def _are_few(parsed: _Parsed, column: Column) -> bool:
    """Whether its values are few and repeat, so that as levels they lose nothing."""
    return len(parsed.readings) <= min(MOST_LEVELS, len(column.cells) / 2)


def _of_integers(values: list[int], spelling: Spelling) -> Decided:
    """They stay distinct: as they are, or less the smallest, or else as levels."""
    distinct = set(values)
    if max(map(abs, distinct)) > np.finfo(float).max.item():
        return LEVELS
    for offset in (0, min(distinct)):
        if len({float(value - offset) for value in distinct}) == len(distinct):
            return Decided(ColumnKind.NUMBER, spelling._replace(offset=offset))
    merged = 1 - len(set(map(float, distinct))) / len(distinct)
    return LEVELS if merged > MOST_MERGED else Decided(ColumnKind.NUMBER, spelling)


def _spelling(column: Column, parsed: _Parsed, kind: str) -> Spelling:
    if parsed.strays and not parsed.has_gap_word:
        raise CellError(
            f"the column {column.label} holds {kind}, but also {parsed.strays[0]!r}. Correct that "
            "cell or leave it empty. To make levels of the column, give it a categorical dtype"
        )
    return Spelling(style=cells.style_of(parsed.readings), gap=next(iter(parsed.strays), None))


def _has_digit(cell: Any) -> bool:
    return not isinstance(cell, str) or any(map(str.isdigit, cell))
