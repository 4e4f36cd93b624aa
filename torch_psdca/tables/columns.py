"""The columns of a table, and its cells as numbers. Only frames and text need pandas.

A date becomes its seconds, a text a hash of itself, and a missing value NaN. So a cell's number
depends on nothing else in the table, and ranks or blocks of rows can be read apart.
"""

import hashlib
import json
import numbers
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_psdca.core.sparse import FEWEST_SPARSE, SparseRows, is_sparse
from torch_psdca.tables.levels import CODE_BITS
from torch_psdca.tables.tensors import (
    Names,
    as_sparse_rows,
    as_tensor,
    column_names,
    require_same_columns,
)

# So many of a column's commonest levels get an input each. More fit them better, in dearer steps.
MOST_LEVELS = 64


class ColumnKind:
    """Plain strings, since models store them."""

    NUMBER = "number"
    DATE = "date"
    TEXT = "text"


class Columns(NamedTuple):
    """`kinds` is None for a model that takes finite numbers only. `levels` are the common texts."""

    names: Names = None
    kinds: tuple[str, ...] | None = None
    levels: tuple[tuple[str, ...], ...] = ()

    @staticmethod
    def of(x: Any) -> "Columns":
        if is_sparse(x) and min(x.shape) >= FEWEST_SPARSE:
            has_gaps = as_sparse_rows(x, "x").values.isnan().any()
            if not has_gaps:
                return Columns()  # An encoding would make the rows dense.
        if not _is_table(x):
            shape = x.shape if hasattr(x, "shape") else as_tensor(x, "x").shape
            return Columns(kinds=(ColumnKind.NUMBER,) * int(np.prod(shape[1:])))
        kinds = tuple(map(_kind, _series(x)))
        return Columns(names=column_names(x), kinds=kinds).with_levels(x)

    def with_levels(self, x: Any) -> "Columns":
        if not (self.kinds and _is_table(x)):
            return self
        levels = (
            _common_texts(column) if kind == ColumnKind.TEXT else ()
            for column, kind in zip(_series(x), self.kinds, strict=False)
        )
        return self._replace(levels=tuple(levels))

    @staticmethod
    def joined(parts: list["Columns"]) -> "Columns":
        """With the levels of all these parts of one table."""
        by_column = zip(*(part.levels for part in parts), strict=True)
        levels = (tuple(dict.fromkeys(chain(*by_part))) for by_part in by_column)
        return parts[0]._replace(levels=tuple(levels))

    def codes(self, x: Any, name: str) -> Any:
        """The cells of `x` as numbers, in `Inputs`. A tensor is taken to hold them already."""
        require_same_columns(column_names(x), self.names, name)
        if is_sparse(x) and ColumnKind.TEXT not in (self.kinds or ()):
            return self._sparse_codes(x, name)
        if self.kinds is None:
            return as_tensor(x, name)
        if hasattr(x, "toarray"):
            x = x.toarray()
        elif np.ma.isMaskedArray(x):
            x = np.ma.filled(x.astype(object), np.nan)
        has_only_numbers = not (_is_table(x) or ColumnKind.TEXT in self.kinds)
        if isinstance(x, Tensor) or has_only_numbers:
            values = as_tensor(x, name)
        else:
            values = _table_cells(x, self.kinds, name)
        self._refuse_infinity(values, name)
        return values

    def stored(self) -> Tensor:
        """The bytes of a JSON text, since a `state_dict` holds only tensors."""
        text = json.dumps(self._asdict())
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    @staticmethod
    def restored(stored: Tensor) -> "Columns":
        found = json.loads(bytes(stored.round().long().tolist()))
        return Columns(
            names=None if found["names"] is None else tuple(found["names"]),
            kinds=None if found["kinds"] is None else tuple(found["kinds"]),
            levels=tuple(map(tuple, found["levels"])),
        )

    def _sparse_codes(self, x: Any, name: str) -> SparseRows:
        rows = as_sparse_rows(x, name)
        is_infinite = rows.values.isinf()
        if is_infinite.any():
            row = int(rows.rows[is_infinite][0])
            raise self._infinity_error(name, row, int(rows.columns[is_infinite][0]))
        return rows

    def _refuse_infinity(self, values: Tensor, name: str) -> None:
        if values.ndim < 2:
            return
        infinite = values.isinf().flatten(1).nonzero()
        if len(infinite):
            row, column = infinite[0].tolist()
            raise self._infinity_error(name, row, column)

    def _infinity_error(self, name: str, row: int, column: int) -> ValueError:
        label = repr(self.names[column]) if self.names else column
        return ValueError(f"{name} has an infinity in column {label}, row {row} (counted from 0)")


class CellError(ValueError, TypeError):
    """scikit-learn expects a TypeError for such a cell."""


def _is_table(x: Any) -> bool:
    if isinstance(x, Tensor) or hasattr(x, "toarray"):
        return False
    return hasattr(x, "columns") or np.asarray(x).dtype.kind not in "biufc"


def _series(x: Any) -> list[Any]:
    import pandas as pd

    frame = x if hasattr(x, "iloc") else pd.DataFrame(x, columns=getattr(x, "columns", None))
    return [frame.iloc[:, index] for index in range(frame.shape[1])]


def _kind(column: Any) -> str:
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        return ColumnKind.TEXT
    present = column.dropna()
    if pd.api.types.infer_dtype(present) in ("datetime64", "datetime", "date", "period"):
        return ColumnKind.DATE
    try:
        _numbers(present)
    except (TypeError, ValueError):
        return ColumnKind.TEXT
    return ColumnKind.NUMBER


def _numbers(column: Any) -> Any:
    import pandas as pd

    if pd.api.types.infer_dtype(column) in ("timedelta64", "timedelta"):
        return pd.to_timedelta(column).dt.total_seconds().to_numpy(float)
    if column.dtype.kind in "cM":
        raise TypeError(f"it has {column.dtype}")
    if column.dtype.kind not in "biuf":
        column = column.astype(object).where(column.notna(), np.nan)
    return column.to_numpy(float, na_value=np.nan)


def _texts(column: Any) -> tuple[Any, Any]:
    """Each cell's place among the distinct texts, or −1 if it is missing, and those texts."""
    import pandas as pd

    def text(cell: Any) -> str:
        if isinstance(cell, (list, tuple, set, dict, np.ndarray, Tensor)):
            raise CellError(
                f"the column {column.name!r} holds a {type(cell).__name__}. Each cell of the "
                "argument must be a string, a date or a number"
            )
        is_whole = isinstance(cell, numbers.Real) and float(cell).is_integer()
        return str(int(cell) if is_whole else cell)  # So 1, 1.0 and "1" are one level.

    cells = column.astype(object)
    if pd.api.types.infer_dtype(cells) != "string":
        cells = cells.map(text, na_action="ignore")
    places, texts = pd.factorize(cells)
    return places, texts.to_numpy(object)


def _common_texts(column: Any) -> tuple[str, ...]:
    places, texts = _texts(column)
    counts = np.bincount(places[places >= 0], minlength=len(texts))
    commonest = np.argsort(-counts, kind="stable")[:MOST_LEVELS]
    return tuple(map(str, texts[commonest[counts[commonest] > 1]]))


def _table_cells(x: Any, kinds: tuple[str, ...], name: str) -> Tensor:
    columns = _series(x)
    if len(columns) != len(kinds):
        raise ValueError(f"{name} has {len(columns)} columns, but should have {len(kinds)}")
    cells = [_cells(column, kind, name) for column, kind in zip(columns, kinds, strict=True)]
    return torch.from_numpy(np.stack(cells, 1))


def _cells(column: Any, kind: str, name: str) -> Any:
    if kind == ColumnKind.TEXT:
        return _hashes(column)
    try:
        return _numbers(column) if kind == ColumnKind.NUMBER else _seconds(column)
    except (TypeError, ValueError) as error:
        _texts(column)  # It raises a clearer error, if a cell holds a list or the like.
        raise CellError(
            f"the column {column.name!r} of {name} should hold {kind}s: {error}"
        ) from error


def _hashes(column: Any) -> Any:
    size = CODE_BITS // 8
    places, texts = _texts(column)
    digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=size) for text in texts)
    codes = [int.from_bytes(digest.digest()) for digest in digests]
    return np.array([*codes, np.nan])[places]  # A missing cell has the place −1.


def _seconds(column: Any) -> Any:
    """Since 1970, in UTC."""
    import pandas as pd

    if column.isna().all():
        return np.full(len(column), np.nan)
    if column.dtype.kind in "biuf":
        raise TypeError("it has numbers")
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    times = pd.to_datetime(column, utc=True, format="ISO8601")
    return _numbers(times - pd.Timestamp(0, tz="UTC"))
