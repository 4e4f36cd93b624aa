"""Turns arrays, frames and lists into tensors, or says why one is not a table of numbers."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_psdca.core.sparse import Inputs, SparseRows
from torch_psdca.tables.frames import Names, is_frame, table_of


def as_tensor(values: Any, name: str) -> Tensor:
    """View a tensor, array, frame or nested list of real numbers as a tensor."""
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} must be dense, but is a sparse matrix. Pass {name}.toarray()")
    if not isinstance(values, Tensor):
        require_unmasked(values, name)
        try:
            values = torch.from_numpy(_numbers(values))
        except (TypeError, ValueError, OverflowError) as error:
            cause = _bad_column(values) or str(error)
            raise ValueError(f"{name} must be a rectangular array of numbers: {cause}") from error
    if values.is_complex() or values.layout != torch.strided:
        raise ValueError(f"{name} must be dense and real, got {values.layout}, {values.dtype}")
    tensor: Tensor = values.detach()
    return tensor


def as_indices(values: list[int]) -> Tensor:
    """On the CPU, and integers even if there are none."""
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def as_sparse_rows(matrix: Any, name: str) -> SparseRows:
    """From SciPy's or PyTorch's sparse matrix."""
    if matrix.ndim != 2:
        raise ValueError(f"a sparse {name} must have rows and columns, got {list(matrix.shape)}")
    if isinstance(matrix, Tensor):
        rows = SparseRows.of(matrix)
        return replace(rows, values=as_tensor(rows.values, name))
    by_row = matrix.tocsr(copy=True)
    by_row.sum_duplicates()
    return SparseRows(
        starts=torch.from_numpy(by_row.indptr).long(),
        columns=torch.from_numpy(by_row.indices).long(),
        values=as_tensor(by_row.data, name),
        width=matrix.shape[1],
    )


def require_unmasked(values: Any, name: str) -> None:
    """A conversion would drop the mask, and keep whatever stands under it."""
    if not isinstance(values, (list, tuple)):
        if not np.ma.is_masked(values):
            return
        values = np.atleast_1d(values)
    for row, entry in enumerate(values):
        if np.ma.is_masked(entry):
            raise ValueError(
                f"{name} has a masked value in row {row} (counted from 0). Fill it, or drop the row"
            )


def require_finite(values: Inputs, name: str, dtype: torch.dtype, first_row: int = 0) -> None:
    """Even once they are cast to `dtype`."""
    if isinstance(values, SparseRows):
        bad = values.rows[~values.values.to(dtype).isfinite()]
    elif values.to(dtype).sum().isfinite():  # This takes a fifth of the time of the search.
        return
    else:
        bad = (~values.to(dtype).isfinite()).nonzero()[:, 0]
    if len(bad):
        row = first_row + int(bad[0])
        raise ValueError(f"{name} has NaN or infinity, as {dtype}, in row {row} (counted from 0)")


def require_same_columns(found: Names, trained: Names, name: str) -> None:
    if found and trained and found != trained:
        missing = [column for column in trained if column not in found]
        advice = f"It lacks {missing}" if missing else "Give the same columns in the same order"
        raise ValueError(
            f"{name} has the columns {list(found)}, but training had {list(trained)}. {advice}"
        )


def require_aligned(**arguments: Any) -> None:
    """pandas would match rows by their labels, and NumPy by their places. The two must agree."""
    indexed = [
        (name, values.index) for name, values in arguments.items() if hasattr(values, "iloc")
    ]
    for name, index in indexed[1:]:
        first, labels = indexed[0]
        if not labels.equals(index) and len(labels) == len(index) and set(labels) == set(index):
            raise ValueError(
                f"{first} and {name} have the same index in different orders. To match their rows "
                f"by label, pass {name}.loc[{first}.index]. To match them by place, pass "
                f"{name}.to_numpy()"
            )


def _numbers(values: Any) -> Any:
    array = np.asarray(values)
    # Object arrays are what data frames with mixed column types give.
    dtype = np.dtype(float) if array.dtype == object else array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["C", "W"])


def _bad_column(values: Any) -> str | None:
    for column in table_of(values).columns if is_frame(values) else ():
        try:
            torch.from_numpy(_numbers(column.cells))
        except (TypeError, ValueError, OverflowError):
            return (
                f"the column {column.label} holds text, dates or missing values. Encode or fill "
                "it, or build the model with MeanFieldNet.for_data"
            )
    return None
