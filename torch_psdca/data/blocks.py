"""Rows that come some at a time, so that they need never be in memory all at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from torch_psdca.core.sparse import Inputs, SparseRows, collected


@dataclass(frozen=True)
class Blocks:
    """`read` maps a block's number to its rows: `Inputs`, or a backbone's keyword arguments."""

    lengths: Sequence[int]
    read: Callable[[int], Any]

    @staticmethod
    def held(parts: Sequence[Any], lengths: Sequence[int] | None = None) -> "Blocks":
        return Blocks(lengths or [len(part) for part in parts], partial(_held, list(parts)))

    def __len__(self) -> int:
        return sum(self.lengths)

    def __iter__(self) -> Iterator[Any]:
        return (self.read(index) for index, length in enumerate(self.lengths) if length)

    def places(self) -> list[slice]:
        """Of each block that iterating gives, among all the rows."""
        ends = pairwise(accumulate(self.lengths, initial=0))
        return [slice(start, stop) for start, stop in ends if stop > start]

    @property
    def is_sparse(self) -> bool:
        return isinstance(next(iter(self)), SparseRows)

    def map(self, function: Callable[[Any], Any]) -> "Blocks":
        return Blocks(self.lengths, partial(_mapped, function, self.read))

    def map_with(self, function: Callable[[Any, Tensor], Any], by_row: Tensor) -> "Blocks":
        """The `function` gets each block with its share of the values `by_row`."""
        shares = by_row.split(list(self.lengths))
        return Blocks(self.lengths, partial(_mapped_with, function, shares, self.read))

    def times(self, matrix: Tensor) -> "Blocks":
        """The rows, with a last 1, times the `matrix`, on its device."""
        return self.map(partial(_affine, matrix))

    def where(self, kept: Tensor) -> "Blocks":
        lengths = [int(mask.sum()) for mask in kept.split(list(self.lengths))]
        return Blocks(lengths, self.map_with(rows_of, kept).read)

    def split(self, most: int) -> "Blocks":
        """With no block over so many rows."""
        if max(self.lengths) <= most:
            return self
        pieces = [
            (index, slice(start, min(start + most, length)))
            for index, length in enumerate(self.lengths)
            for start in range(0, length, most)
        ]
        return Blocks([rows.stop - rows.start for _, rows in pieces], _Pieces(self.read, pieces))

    def whole(self) -> Any:
        return collected(self, len(self))


def tensors_of(block: Any) -> list[Tensor]:
    if isinstance(block, SparseRows):
        return [block.starts, block.columns, block.values]
    return list(block.values()) if isinstance(block, dict) else [block]


def rows_of(block: Any, rows: Tensor | slice) -> Any:
    if isinstance(block, dict):
        return {name: values[rows] for name, values in block.items()}
    return block[rows]


# These are not closures, so that blocks can be pickled with their optimizer.


class _Pieces:
    """It keeps the last block that it has read, whose next piece is likely to be wanted."""

    def __init__(self, read: Callable[[int], Any], pieces: list[tuple[int, slice]]) -> None:
        self._read = read
        self._pieces = pieces
        self._last: tuple[int, Any] | None = None

    def __call__(self, index: int) -> Any:
        block, rows = self._pieces[index]
        if self._last is None or self._last[0] != block or rows.start == 0:
            self._last = block, self._read(block)
        return rows_of(self._last[1], rows)


def _held(parts: list[Any], index: int) -> Any:
    return parts[index]


def _mapped(function: Callable[[Any], Any], read: Callable[[int], Any], index: int) -> Any:
    return function(read(index))


def _mapped_with(
    function: Callable[[Any, Tensor], Any],
    shares: Sequence[Tensor],
    read: Callable[[int], Any],
    index: int,
) -> Any:
    return function(read(index), shares[index])


def _affine(matrix: Tensor, rows: Inputs) -> Tensor:
    return (rows.to(matrix) @ matrix[:-1]).add_(matrix[-1])
