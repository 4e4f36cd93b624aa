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

from torch_psdca.tables.tensors import Names, as_tensor, column_names, require_same_columns

NUMBER, DATE, TEXT = "number", "date", "text"
MOST_LEVELS = 64  # Of a column, the commonest. More fit rarer ones, at a cost in every step.


class Columns(NamedTuple):
    """`kinds` is None for a model that takes finite numbers only. `levels` are the common texts."""

    names: Names = None
    kinds: tuple[str, ...] | None = None
    levels: tuple[tuple[str, ...], ...] = ()

    @staticmethod
    def of(x: Any) -> "Columns":
        if not _is_table(x):
            shape = x.shape if hasattr(x, "shape") else as_tensor(x, "x").shape
            return Columns(None, (NUMBER,) * int(np.prod(shape[1:])))
        return Columns(column_names(x), tuple(map(_kind, _series(x)))).with_levels(x)

    def with_levels(self, x: Any) -> "Columns":
        if not (self.kinds and _is_table(x)):
            return self
        counts = (
            _texts(column).value_counts() if kind == TEXT else None
            for column, kind in zip(_series(x), self.kinds, strict=False)
        )
        common = (() if c is None else tuple(c.index[c > 1][:MOST_LEVELS]) for c in counts)
        return self._replace(levels=tuple(common))

    @staticmethod
    def joined(parts: list["Columns"]) -> "Columns":
        """With the levels of all these parts of one table."""
        levels = zip(*(part.levels for part in parts), strict=True)
        return Columns(*parts[0][:2], tuple(tuple(dict.fromkeys(chain(*own))) for own in levels))

    def codes(self, x: Any, name: str) -> Tensor:
        """A tensor is taken to hold them already."""
        require_same_columns(column_names(x), self.names, name)
        if self.kinds is None:
            return as_tensor(x, name)
        if hasattr(x, "toarray") or np.ma.isMaskedArray(x):
            x = x.toarray() if hasattr(x, "toarray") else x.astype(object).filled(np.nan)
        if isinstance(x, Tensor) or not (_is_table(x) or TEXT in self.kinds):
            values = as_tensor(x, name)
        elif len(columns := _series(x)) == len(self.kinds):
            cells = [_cells(*pair, name) for pair in zip(columns, self.kinds, strict=True)]
            values = torch.from_numpy(np.stack(cells, 1))
        else:
            raise ValueError(
                f"{name} has {len(columns)} columns, but should have {len(self.kinds)}"
            )
        if values.ndim > 1 and len(found := values.isinf().flatten(1).nonzero()):
            row, column = found[0].tolist()
            label = repr(self.names[int(column)]) if self.names else column
            raise ValueError(
                f"{name} has an infinity in column {label}, row {row} (counted from 0)"
            )
        return values

    def stored(self) -> Tensor:
        return torch.tensor(
            list(json.dumps(self._asdict()).encode()), dtype=torch.uint8, device="cpu"
        )

    @staticmethod
    def restored(stored: Tensor) -> "Columns":
        found = json.loads(bytes(stored.round().long().tolist()))
        names, kinds = (found[key] and tuple(found[key]) for key in ("names", "kinds"))
        return Columns(names, kinds, tuple(map(tuple, found["levels"])))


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
        return TEXT
    present = column.dropna()
    if pd.api.types.infer_dtype(present) in ("datetime64", "datetime", "date", "period"):
        return DATE
    try:
        _numbers(present)
    except (TypeError, ValueError):
        return TEXT
    return NUMBER


def _numbers(column: Any) -> Any:
    import pandas as pd

    if pd.api.types.infer_dtype(column) in ("timedelta64", "timedelta"):
        return pd.to_timedelta(column).dt.total_seconds().to_numpy(float)
    if column.dtype.kind in "cM":
        raise TypeError(f"it has {column.dtype}")
    if column.dtype.kind not in "biuf":
        column = column.astype(object).where(column.notna(), np.nan)
    return column.to_numpy(float, na_value=np.nan)


def _texts(column: Any) -> Any:
    """So that 1, 1.0 and "1" are one level."""

    def text(cell: Any) -> str:
        if isinstance(cell, (list, tuple, set, dict, np.ndarray, Tensor)):
            raise CellError(
                f"the column {column.name!r} holds a {type(cell).__name__}. Each cell of the "
                "argument must be a string, a date or a number"
            )
        whole = isinstance(cell, numbers.Real) and float(cell).is_integer()
        return str(int(cell) if whole else cell)

    return column.astype(object).map(text, na_action="ignore")


def _cells(column: Any, kind: str, name: str) -> Any:
    import pandas as pd

    if kind == TEXT:
        places, texts = pd.factorize(_texts(column))
        digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=6) for text in texts)
        return np.array([*(int.from_bytes(d.digest()) for d in digests), np.nan])[places]
    try:
        if kind == NUMBER or column.isna().all():
            return _numbers(column if kind == NUMBER else column.astype(object))
        if column.dtype.kind in "biuf":
            raise TypeError("it has numbers")
        column = column.dt.to_timestamp() if isinstance(column.dtype, pd.PeriodDtype) else column
        return _numbers(
            pd.to_datetime(column, utc=True, format="ISO8601") - pd.Timestamp(0, tz="UTC")
        )
    except (TypeError, ValueError) as error:
        _texts(column)
        raise CellError(
            f"the column {column.name!r} of {name} should hold {kind}s: {error}"
        ) from error
