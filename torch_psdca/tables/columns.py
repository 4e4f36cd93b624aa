"""What a model knows of its table's columns, and any such table's cells as numbers.

A date becomes its seconds, a text its code, and a missing value NaN.
"""

import json
import math
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_psdca.core.sparse import FEWEST_SPARSE, SparseRows, is_sparse
from torch_psdca.tables import cells
from torch_psdca.tables.cells import Spelling
from torch_psdca.tables.frames import (
    Array,
    CellError,
    Column,
    Names,
    Table,
    column_names,
    is_frame,
    table_of,
)
from torch_psdca.tables.kinds import ColumnKind, are_exact, decided
from torch_psdca.tables.tensors import as_sparse_rows, as_tensor, require_same_columns
from torch_psdca.tables.vocabulary import LEAST_CODE, Vocabulary

FORMAT_4 = Spelling(zone="+0", is_literal=True)  # It stored none, and took times to UTC.


class _Stored(NamedTuple):
    names: Names = None
    kinds: tuple[str, ...] | None = None
    levels: tuple[tuple[str, ...], ...] = ()
    spellings: tuple[Spelling, ...] = ()


class Columns(_Stored):
    """`kinds` is None for a model that takes finite numbers only. `levels` are the known texts."""

    @staticmethod
    def of(x: Any) -> "Columns":
        if is_sparse(x) and min(x.shape) >= FEWEST_SPARSE:
            has_gaps = as_sparse_rows(x, "x").values.isnan().any()
            if not has_gaps:
                return Columns()  # An encoding would make the rows dense.
        if _holds_floats(x):
            count = math.prod(np.shape(x)[1:])
            return Columns(kinds=(ColumnKind.NUMBER,) * count, spellings=(Spelling(),) * count)
        table = table_of(x.cpu() if isinstance(x, Tensor) else x)
        if not table.columns:
            raise ValueError("x has no columns")
        kinds, spellings = zip(*map(decided, table.columns), strict=True)
        return Columns(names=table.names, kinds=kinds, spellings=spellings)._with_levels(table)

    def for_training_on(self, x: Any) -> "Columns":
        """With the names and the further levels of `x`, and its kinds where a column was empty."""
        if self.kinds is None or _holds_floats(x) or isinstance(x, Tensor):
            require_same_columns(column_names(x), self.names, "x")
            return self._replace(names=self.names or column_names(x))
        table = self._checked(table_of(x), "x")
        found = (
            decided(column) if spelling.was_empty else (kind, spelling)
            for column, kind, spelling in zip(table.columns, self.kinds, self._spelt, strict=True)
        )
        kinds, spellings = zip(*found, strict=True)
        return Columns(self.names or table.names, kinds, self.levels, spellings)._with_levels(table)

    @staticmethod
    def joined(parts: list["Columns"]) -> "Columns":
        """With the levels of all these parts of one table."""
        by_column = zip(*(part.levels for part in parts), strict=True)
        levels = (tuple(dict.fromkeys(chain(*by_part))) for by_part in by_column)
        return parts[0]._replace(levels=tuple(levels))

    @property
    def meaning(self) -> tuple[Any, ...]:
        """What two readers must agree on for a cell to become the same number."""
        return self.kinds, [(one.zone, one.offset, one.is_literal) for one in self._spelt]

    @property
    def dates(self) -> list[int]:
        return [column for column, kind in enumerate(self.kinds or ()) if kind == ColumnKind.DATE]

    def codes(self, x: Any, name: str) -> Any:
        """The cells of `x` as numbers, in `Inputs`. A tensor may hold them already."""
        if is_sparse(x) and not self._texts:
            return self._sparse_codes(x, name)
        if self.kinds is None:
            require_same_columns(column_names(x), self.names, name)
            return as_tensor(x, name)
        if is_sparse(x):
            x = as_sparse_rows(x, name).to_dense()
        if isinstance(x, Tensor):
            values = self.of_tensor(as_tensor(x, name))
        elif not (self._texts or any(self._offsets)) and _holds_floats(x):
            values = as_tensor(x, name)
        else:
            try:
                values = self._of_table(self._checked(table_of(x, with_dtypes=False), name))
            except CellError as error:
                raise CellError(f"in {name}, {error}") from error
        self._refuse_infinity(values, name)
        return values

    def of_tensor(self, values: Tensor) -> Tensor:
        """With codes for the categories that are numbers. Integers are raw, and lose any offset."""
        if values.shape[1:] != (len(self.kinds or ()),):
            return values
        if any(self._offsets) and not values.is_floating_point():
            return self._of_table(table_of(values.cpu())).to(values.device)
        if not self._texts:
            return values
        coded = values.to(torch.float64, copy=True)
        for column, vocabulary in self._texts.items():
            given = coded[:, column].detach()
            if values.dtype == torch.float32 and (given >= LEAST_CODE).any():
                raise ValueError("float32 has rounded the codes of the texts. Keep them in float64")
            coded[:, column] = vocabulary.codes_of_numbers(given)
        return coded

    def stored(self) -> Tensor:
        """The bytes of a JSON text, since a `state_dict` holds only tensors."""
        return torch.from_numpy(np.frombuffer(self._json, np.uint8).copy())

    @staticmethod
    def restored(stored: Tensor) -> "Columns":
        found = json.loads(stored.round().to("cpu", torch.uint8).numpy().tobytes())
        return Columns(
            names=None if found["names"] is None else tuple(found["names"]),
            kinds=None if found["kinds"] is None else tuple(found["kinds"]),
            levels=tuple(map(tuple, found["levels"])),
            spellings=tuple(Spelling(*fields) for fields in found.get("spellings", ())),
        )

    def __getstate__(self) -> None:
        """Its cached properties are not pickled."""

    def __deepcopy__(self, memo: Any) -> "Columns":
        return self

    @cached_property
    def _json(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @cached_property
    def _spelt(self) -> tuple[Spelling, ...]:
        return self.spellings or (FORMAT_4,) * len(self.kinds or ())

    @cached_property
    def _offsets(self) -> list[int]:
        return [spelling.offset for spelling in self._spelt]

    @cached_property
    def _texts(self) -> dict[int, Vocabulary]:
        levels = self.levels or ((),) * len(self._spelt)
        return {
            column: Vocabulary(levels[column], self._spelt[column].is_literal)
            for column, kind in enumerate(self.kinds or ())
            if kind == ColumnKind.TEXT
        }

    def _with_levels(self, table: Table) -> "Columns":
        levels = (
            self._texts[place].with_levels_of(column) if place in self._texts else ()
            for place, column in enumerate(table.columns)
        )
        return self._replace(levels=tuple(levels))

    def _checked(self, table: Table, name: str) -> Table:
        table = table.in_order(self.names)
        require_same_columns(table.names, self.names, name)
        if len(table.columns) != len(self._spelt):
            raise ValueError(
                f"{name} has {len(table.columns)} columns, but should have {len(self._spelt)}"
            )
        return table

    def _of_table(self, table: Table) -> Tensor:
        by_column = np.empty((len(table.columns), len(table.columns[0].cells)))
        for place, column in enumerate(table.columns):
            by_column[place] = self._of_column(place, column)
        return torch.from_numpy(np.ascontiguousarray(by_column.T))

    def _of_column(self, place: int, column: Column) -> Array:
        if place in self._texts:
            return self._texts[place].codes(column)
        if self.kinds and self.kinds[place] == ColumnKind.DATE:
            return cells.seconds_of(column, self._spelt[place])
        return cells.numbers_of(column, self._spelt[place])

    def _sparse_codes(self, x: Any, name: str) -> SparseRows:
        rows = as_sparse_rows(x, name)
        is_infinite = rows.values.isinf()
        if is_infinite.any():
            row = int(rows.rows[is_infinite][0])
            raise self._infinity_error(name, row, int(rows.columns[is_infinite][0]))
        return rows

    def _refuse_infinity(self, values: Tensor, name: str) -> None:
        if values.ndim < 2 or math.isfinite(values.nansum()):  # The sum is quicker than the search.
            return
        is_infinite = values.isinf()
        if is_infinite.any():
            row, column = is_infinite.flatten(1).nonzero()[0].tolist()
            raise self._infinity_error(name, row, column)

    def _infinity_error(self, name: str, row: int, column: int) -> ValueError:
        label = repr(self.names[column]) if self.names else column
        return ValueError(f"{name} has an infinity in column {label}, row {row} (counted from 0)")


def _holds_floats(x: Any) -> bool:
    """Whether it is an array, a tensor or nested lists of numbers that floats hold exactly."""
    if is_sparse(x):
        return True
    if isinstance(x, Tensor):
        return x.dtype != torch.int64 or are_exact(x.cpu().numpy())
    if is_frame(x) or np.ma.is_masked(x):
        return False
    if isinstance(x, (list, tuple)):  # A row that is a plain list is read cell by cell.
        are_plain = len(x) and isinstance(x[0], (list, tuple)) and np.array(x[0], object).ndim == 1
        return not are_plain and _holds_floats(np.ma.array(x))
    dtype = getattr(x, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biufc":
        return False
    return dtype not in (np.int64, np.uint64) or are_exact(x)
