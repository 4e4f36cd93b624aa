"""The columns of a table, whatever holds it: a data frame, an array, or a list of rows or dicts."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_pandas_dataframe
from numpy.typing import NDArray

Array = NDArray[Any]
Names = tuple[str, ...] | None

FEW_ROWS = 16  # Up to so many, taking a frame's rows costs less than taking its columns.


class CellError(ValueError, TypeError):
    """scikit-learn expects a TypeError for such a cell."""


class Distinct(NamedTuple):
    """A column's distinct `values`, and each cell's place among them."""

    values: list[Any]
    places: Array

    @property
    def counts(self) -> list[int]:
        counts: list[int] = np.bincount(self.places, minlength=len(self.values)).tolist()
        return counts


class Column(NamedTuple):
    """`cells` is an array of numbers, times or durations, or else a list of any objects.

    Attributes:
        label: Its name, or its place, for an error message.
        zone: That of an array of times, which are then in UTC.
    """

    label: str
    cells: Array | list[Any]
    is_categorical: bool = False
    zone: tzinfo | None = None

    def distinct(self) -> Distinct:
        if isinstance(self.cells, np.ndarray):
            values, places = np.unique(self.cells, return_inverse=True)
            return Distinct(values.tolist(), places)
        try:
            numbers = {value: number for number, value in enumerate(dict.fromkeys(self.cells))}
        except TypeError as error:
            held = next(cell for cell in self.cells if type(cell).__hash__ is None)
            raise self.holds(held) from error
        places = np.fromiter(map(numbers.__getitem__, self.cells), np.intp, len(self.cells))
        return Distinct(list(numbers), places)

    def holds(self, collection: Any) -> CellError:
        return CellError(
            f"the column {self.label} holds a {type(collection).__name__}. Each cell of the "
            "argument must be a string, a date or a number"
        )


class Table(NamedTuple):
    """Dicts name their cells in any order, and are `keyed`."""

    names: Names
    columns: list[Column]
    is_keyed: bool = False

    def in_order(self, names: Names) -> "Table":
        """If it is keyed by just these."""
        if not (self.is_keyed and names and self.names and set(names) == set(self.names)):
            return self
        by_name = dict(zip(self.names, self.columns, strict=True))
        return Table(names, [by_name[name] for name in names], is_keyed=True)


def is_frame(x: Any) -> bool:
    return is_pandas_dataframe(x) or is_into_dataframe(x)


def column_names(x: Any) -> Names:
    """Those of a data frame."""
    if is_pandas_dataframe(x):  # Wrapping it would take a tenth of a row's prediction.
        return _names(x.columns.tolist())
    return _names(_frame(x).columns) if is_frame(x) else None


def row_count(x: Any) -> int:
    if isinstance(x, Mapping):
        return max(map(len, x.values()), default=0)
    return int(x.shape[0]) if hasattr(x, "shape") else len(x)


def sliced(x: Any, rows: slice) -> Any:
    """Of a frame or an array, by their places."""
    return _frame(x)[rows].to_native() if is_frame(x) else x[rows]


def table_of(x: Any, with_dtypes: bool = True) -> Table:
    """Without dtypes a few rows are read faster, but no column says that it is categorical."""
    if is_frame(x):
        if with_dtypes or not 0 < len(x) <= FEW_ROWS:
            return Table(column_names(x), [_of_series(one) for one in _frame(x).iter_columns()])
        # On the way to its rows, narwhals would have pandas make a Series of each column.
        rows = x.to_numpy(object).tolist() if is_pandas_dataframe(x) else _frame(x).rows()
        return _of_rows(rows, column_names(x))
    if isinstance(x, Mapping):
        return _of_columns(_names(x), list(x.values()))._replace(is_keyed=True)
    if isinstance(x, Sequence) and len(x) and isinstance(x[0], Mapping):
        keys = list(dict.fromkeys(key for row in x for key in row))
        rows = [[row.get(key) for key in keys] for row in x]
        return _of_rows(rows, _names(keys))._replace(is_keyed=True)
    if isinstance(x, (list, tuple)):
        return _of_rows(x, names=None)
    return _of_array(x)


def column_of(values: Any, label: str) -> Column:
    """From a series of any library, an array, a tensor or a list."""
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return _of_series(series)._replace(label=label)
    if isinstance(values, (list, tuple, range)):
        return _of_objects(list(values), label)
    array = np.asanyarray(values)
    if array.ndim != 1:
        raise ValueError(f"the column {label} needs one value a row, got shape {list(array.shape)}")
    if np.ma.is_masked(array) or array.dtype.kind not in "biufMm":
        return _of_objects(array.tolist(), label)
    return Column(label, np.asarray(array))


def _frame(x: Any) -> nw.DataFrame[Any]:
    frame: nw.DataFrame[Any] = nw.from_native(x, eager_only=True)
    return frame


def _names(keys: Any) -> tuple[str, ...]:
    return tuple(map(str, keys))


def _of_series(series: nw.Series[Any]) -> Column:
    label = repr(series.name)
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        in_utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        zones = [time.tzinfo for time in series.drop_nulls().head(1).to_list()]
        return Column(label, in_utc.to_numpy(), zone=next(iter(zones), None))
    if isinstance(dtype, (nw.Categorical, nw.Enum)):
        return Column(label, series.to_list(), is_categorical=True)
    # Beside a missing value, NumPy would round integers to floats.
    is_whole = (dtype.is_integer() or dtype == nw.Boolean) and not series.null_count()
    if is_whole or dtype.is_float() or isinstance(dtype, (nw.Datetime, nw.Date, nw.Duration)):
        return column_of(series.to_numpy(), label)
    return _of_objects(series.to_list(), label)


def _of_objects(cells: list[Any], label: str) -> Column:
    types = set(map(type, cells))
    if types <= {float, type(None)}:
        return Column(label, np.array(cells, float))
    if types == {int} and max(map(abs, cells)) < 2**63:
        return Column(label, np.array(cells, np.int64))
    return Column(label, cells)


def _of_rows(rows: Sequence[Any], names: Names) -> Table:
    if any(isinstance(row, (str, bytes)) or not hasattr(row, "__len__") for row in rows):
        raise ValueError("a table must be a list of rows, each with a cell for every column")
    widths = set(map(len, rows))
    if len(widths) > 1:
        raise ValueError(f"the rows differ in width, from {min(widths)} to {max(widths)} cells")
    labels = map(repr, names or range(max(widths, default=0)))
    by_column = map(list, zip(*rows, strict=True))
    return Table(names, list(map(_of_objects, by_column, labels)))


def _of_columns(names: Names, by_column: Sequence[Any]) -> Table:
    labels = map(repr, names or range(len(by_column)))
    columns = list(map(column_of, by_column, labels))
    if len({len(column.cells) for column in columns}) > 1:
        raise ValueError("the columns differ in length")
    return Table(names, columns)


def _of_array(x: Any) -> Table:
    if hasattr(x, "collect"):
        raise ValueError(f"a {type(x).__name__} has no rows yet. Call its collect() first")
    array = np.asanyarray(x)
    names = array.dtype.names
    if names:
        return _of_columns(names, [array[name] for name in names])
    if not array.ndim:
        raise ValueError(f"a table needs rows and columns, got a {type(x).__name__}")
    return _of_columns(None, list(array.reshape(len(array), int(np.prod(array.shape[1:]))).T))
