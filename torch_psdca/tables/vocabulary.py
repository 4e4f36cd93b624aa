"""The levels of a column of text, and the code of each cell.

A code is a hash of the level's text. So it depends on nothing else in the table, and ranks or
blocks of rows can be read apart.
"""

import hashlib
import math
import numbers
import unicodedata
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from torch_psdca.tables import numerals
from torch_psdca.tables.cells import is_missing
from torch_psdca.tables.frames import Array, Column
from torch_psdca.tables.levels import CODE_BITS

# So many of a column's commonest levels get an input each. More fit them better, in dearer steps.
MOST_LEVELS = 64
LEAST_CODE = 2**32  # Hardly any hash is smaller, and few categories are larger.


class Vocabulary:
    """A cell is the level with its very text, or else the first that differs only in form.

    Form is padding, case, a full stop, Unicode's composition, and a number's spelling, as in "01".
    """

    def __init__(self, levels: tuple[str, ...], is_literal: bool = False) -> None:
        self._is_literal = is_literal
        self._levels = levels
        self._known = frozenset(levels)

    def codes(self, column: Column) -> Array:
        distinct = column.distinct()
        levels = [self._level(column, cell) for cell in distinct.values]
        codes: Array = np.array([math.nan if text is None else _code(text) for text in levels])
        return codes[distinct.places]

    def codes_of_numbers(self, values: Tensor) -> Tensor:
        """Each of these float64 values is a code already, or a category that is a number."""
        distinct, places = values.nan_to_num().unique(return_inverse=True)
        codes = values.new_tensor([self._code_of_number(value) for value in distinct.tolist()])
        return codes[places].masked_fill(values.isnan(), math.nan)

    def with_levels_of(self, column: Column) -> tuple[str, ...]:
        """The new ones come commonest first. Identifiers, which mostly occur once, are left out.

        So is a text that occurs once, where another form of it is repeated.
        """
        distinct = column.distinct()
        counts: Counter[str] = Counter()
        for cell, count in zip(distinct.values, distinct.counts, strict=True):
            text = self._level(column, cell)
            if text is not None:
                counts[text] += count
        repeated = [text for text, count in counts.most_common() if count > 1]
        singles = [text for text, count in counts.items() if count == 1]
        if len(singles) > max(counts.total() / 2, MOST_LEVELS):
            singles = []
        forms = set(map(_without_form, repeated)) if singles else set()
        singles = [text for text in singles if _without_form(text) not in forms]
        return self._levels + tuple(text for text in repeated + singles if text not in self._known)

    def _level(self, column: Column, cell: Any) -> str | None:
        if not isinstance(cell, str):
            if isinstance(cell, (Collection, Tensor)) and not isinstance(cell, bytes):
                raise column.holds(cell)
            if is_missing(cell):
                return None
        return self._matched(_text(cell))

    def _matched(self, text: str) -> str:
        if text in self._known or self._is_literal or not self._levels:
            return text
        return self._by_form.get(_without_form(text), text)

    def _code_of_number(self, value: float) -> float:
        text = self._matched(_text(value))
        if text in self._known:
            return _code(text)
        return value if value >= LEAST_CODE or value in self._codes else _code(text)

    @cached_property
    def _by_form(self) -> dict[str, str]:
        return {_without_form(text): text for text in reversed(self._levels)}

    @cached_property
    def _codes(self) -> frozenset[int]:
        return frozenset(map(_code, self._levels))


def _text(cell: Any) -> str:
    """So that 1, 1.0 and "1" are one level."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, (numbers.Integral, np.bool_)):
        return str(int(cell))
    is_whole = isinstance(cell, numbers.Real) and float(cell).is_integer()
    return str(int(cell) if is_whole else cell)


def _without_form(text: str) -> str:
    numeral = numerals.readings(text).get(numerals.POINT)
    if numeral is not None and not numeral.unit:
        return _text(numeral.value)
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def _code(text: str) -> int:
    encoded = text.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=CODE_BITS // 8).digest())
