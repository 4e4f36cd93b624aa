"""The small difference between nearly equal columns, such as an ask and a bid, as a number.

It is a table of terms, `[T, 3]`. Each has the place of a number, a column, and the weight with
which that column's cell is taken off the number.
"""

from torch import Tensor

MOST_TERMS = 32


def with_differences(numbers: Tensor, cells: Tensor, terms: Tensor) -> Tensor:
    """A difference is missing if any of its cells is."""
    places = terms[:, 0].long().expand(numbers.shape[0], -1)
    parts = cells.index_select(1, terms[:, 1].long()) * terms[:, 2]
    return numbers.scatter_add(1, places, -parts.to(numbers.dtype))


def columns_in(terms: Tensor, owners: Tensor) -> set[int]:
    """All that take part. `owners` has each number's own column."""
    return {*owners[terms[:, 0].long()].tolist(), *terms[:, 1].long().tolist()}
