"""Sparse rows, with the few operations that training and prediction need.

PyTorch's own sparse tensors cannot take rows by their numbers, and multiply more slowly than
`embedding_bag` does. Each method here does what a `Tensor`'s of the same name does.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.sizes import divided_up

# From so many rows and columns on, sparse rows are trained on as they are. With fewer of either,
# their principal directions take no more room than the model, and train better.
FEWEST_SPARSE = 1000


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Row i has the entries from `starts[i]` to `starts[i + 1]`. Those of one column add up."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    width: int

    ndim = 2

    @staticmethod
    def of_entries(rows: Tensor, columns: Tensor, values: Tensor, shape: Any) -> "SparseRows":
        rows, order = rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(shape[0] + 1, device=rows.device))
        return SparseRows(starts, columns[order], values[order], shape[1])

    @staticmethod
    def of(matrix: Tensor) -> "SparseRows":
        """From a tensor of any layout."""
        entries = matrix.detach().to_sparse_coo().coalesce()
        rows, columns = entries.indices()
        return SparseRows.of_entries(rows, columns, entries.values(), matrix.shape)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @cached_property
    def rows(self) -> Tensor:
        """Each entry's."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.values))

    def __getitem__(self, rows: Tensor | slice) -> "SparseRows":
        return self.index_select(0, torch.arange(len(self), device=self.device)[rows])

    def index_select(self, dim: int, rows: Tensor) -> "SparseRows":
        assert dim == 0, "only rows can be selected"
        old_starts = self.starts[rows]
        lengths = self.starts[rows + 1] - old_starts
        starts = functional.pad(lengths.cumsum(0), (1, 0))
        shifts = (old_starts - starts[:-1]).repeat_interleave(lengths)
        entries = torch.arange(len(shifts), device=self.device).add_(shifts)
        columns = self.columns.index_select(0, entries)
        return SparseRows(starts, columns, self.values.index_select(0, entries), self.width)

    def split(self, length: int) -> list["SparseRows"]:
        return [self[start : start + length] for start in range(0, max(len(self), 1), length)]

    def to(self, *where: Any) -> "SparseRows":
        values = self.values.to(*where)
        starts = self.starts.to(values.device)
        return SparseRows(starts, self.columns.to(values.device), values, self.width)

    def to_dense(self) -> Tensor:
        zeros = self.values.new_zeros(self.shape)
        return zeros.index_put_((self.rows, self.columns), self.values, accumulate=True)

    def __matmul__(self, matrix: Tensor) -> Tensor:
        columns = self.columns
        if not matrix.is_contiguous():  # Only the rows that are needed are copied.
            needed, columns = columns.unique(return_inverse=True)
            matrix = matrix.T.index_select(1, needed).T.contiguous()
        return functional.embedding_bag(
            columns,
            matrix,
            self.starts,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )

    @cached_property
    def T(self) -> "SparseRows":
        return SparseRows.of_entries(self.columns, self.rows, self.values, self.shape[::-1])

    def scaled(self, factors: Tensor) -> "SparseRows":
        """Each column by its factor."""
        return replace(self, values=self.values * factors[self.columns])

    def dense_columns(self, wanted: Tensor) -> Tensor:
        """`[n, len(wanted)]`."""
        places = self.columns.new_full((self.width,), len(wanted))
        places[wanted] = torch.arange(len(wanted), device=self.device)
        narrow = replace(self, columns=places[self.columns], width=len(wanted) + 1)
        return narrow.to_dense()[:, :-1]

    def plus(self, block: Tensor, columns: Tensor) -> "SparseRows":
        """With a dense `block` added to these `columns`."""
        rows = torch.arange(len(self), device=self.device).repeat_interleave(len(columns))
        return SparseRows.of_entries(
            torch.cat([self.rows, rows]),
            torch.cat([self.columns, columns.repeat(len(self))]),
            torch.cat([self.values, block.flatten().to(self.dtype)]),
            self.shape,
        )

    def column_sums(self, by_entry: Tensor) -> Tensor:
        return by_entry.new_zeros(self.width).index_add_(0, self.columns, by_entry)


Inputs = Tensor | SparseRows


def is_sparse(matrix: Any) -> bool:
    """Whether it is SciPy's or PyTorch's sparse matrix."""
    return hasattr(matrix, "tocoo") or getattr(matrix, "layout", torch.strided) != torch.strided


def dense(rows: Inputs) -> Tensor:
    return rows.to_dense() if isinstance(rows, SparseRows) else rows


def collected(parts: Iterable[Any], rows: int) -> Any:
    """As `joined`, for parts of one kind that come one by one, and have so many rows in all.

    Each is let go at once. Kept in a list, they would pin the freed memory that lies between them.
    """
    parts = iter(parts)
    first = next(parts)
    if len(first) == rows or isinstance(first, SparseRows):
        return joined([first, *parts])
    whole = first.new_empty(rows, *first.shape[1:])
    start = 0
    for part in chain([first], parts):
        whole[start : start + len(part)] = part
        start += len(part)
    return whole


def joined(parts: list[Any]) -> Any:
    """Their rows, one after another. A single part is not copied."""
    if len(parts) == 1:
        return parts[0]
    if not any(isinstance(part, SparseRows) for part in parts):
        return torch.cat(parts)
    parts = [part if isinstance(part, SparseRows) else SparseRows.of(part) for part in parts]
    lengths = torch.cat([part.starts.diff() for part in parts])
    return SparseRows(
        starts=functional.pad(lengths.cumsum(0), (1, 0)),
        columns=torch.cat([part.columns for part in parts]),
        values=torch.cat([part.values for part in parts]),
        width=parts[0].width,
    )


def evenly_split(rows: Inputs, most: int) -> Sequence[Inputs]:
    """Into parts of about the same length, and at least one."""
    count = max(divided_up(len(rows), most), 1)
    if isinstance(rows, Tensor):
        return rows.tensor_split(count)
    return [rows] if count == 1 else rows.split(divided_up(len(rows), count))


def beside(rows: Inputs, block: Tensor) -> Inputs:
    """With these further columns."""
    if isinstance(rows, Tensor):
        return torch.cat([rows, block.to(rows)], 1)
    width = rows.width + block.shape[1]
    columns = torch.arange(rows.width, width, device=rows.device)
    return replace(rows, width=width).plus(block, columns)


def with_ones(rows: Inputs) -> Inputs:
    return beside(rows, torch.ones(len(rows), 1, dtype=rows.dtype, device=rows.device))


def moments(rows: Inputs) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance. That of a dense column which never varies is exactly 0."""
    if isinstance(rows, SparseRows):
        mean = rows.column_sums(rows.values.double()) / len(rows)
        mean_square = rows.column_sums(rows.values.double().square()) / len(rows)
        return mean, (mean_square - mean.square()).clamp(min=0)
    offsets = rows - rows[0]  # This also keeps the digits under a large offset.
    mean_offset = offsets.mean(0)
    return rows[0].double() + mean_offset, offsets.sub_(mean_offset).double().square_().mean(0)
