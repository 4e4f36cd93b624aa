"""The product of a table's encoded inputs and a matrix, without building those inputs.

All the ramps of a number add up to a blend of two rows of a table: the sums up to the ramp that is
rising, without it and with it. A column's levels add up to one row.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from torch_psdca.tables.encoding import Encoding, damped
from torch_psdca.tables.levels import level_keys, places_among


class Located(NamedTuple):
    """Some rows, as the lookups of any matrix take them.

    Attributes:
        plain: The numbers, the flags and a 1.
        slots: Each row's rows of the table, and `shares` the share of each.
        is_later: Whether a date is beyond its ceiling, where its ramps no longer rise in turn.
    """

    cells: Tensor
    plain: Tensor
    slots: Tensor
    shares: Tensor
    is_later: Tensor | None

    def split(self, length: int) -> list["Located"]:
        if len(self.cells) <= length:
            return [self]
        starts = range(0, len(self.cells), length)
        return [self._rows(slice(start, start + length)) for start in starts]

    def _rows(self, rows: slice) -> "Located":
        is_later = None if self.is_later is None else self.is_later[rows]
        return Located(
            self.cells[rows], self.plain[rows], self.slots[rows], self.shares[rows], is_later
        )


class Lookups:
    """Maps extended cells to `offset` + their inputs · `matrix`, which is `[inputs, width]`."""

    def __init__(
        self, encoding: Encoding, matrix: Tensor, offset: Tensor, table_dtype: torch.dtype
    ) -> None:
        self._encoding = encoding
        self._matrix = matrix
        self._offset = offset
        kinds = encoding.factor, encoding.ramp_number, encoding.flag_column, encoding.level_code
        of_numbers, of_ramps, of_flags, of_levels = matrix.split([len(kind) for kind in kinds])
        self._of_plain = torch.cat([of_numbers, of_flags, offset[None]])

        self._ramped, counts = encoding.ramp_number.unique_consecutive(return_counts=True)
        self._first_ramps = counts.cumsum(0) - counts
        starts = encoding.ramp_start.split(counts.tolist() or [0])
        later_starts = [of_number[1:] for of_number in starts]
        self._later_starts = pad_sequence(later_starts, batch_first=True, padding_value=torch.inf)
        self._ramps_to_slots = torch.arange(len(counts), device=counts.device)
        by_number = of_ramps.split(counts.tolist()) if len(counts) else ()
        sums = [functional.pad(own.double().cumsum(0), (0, 0, 1, 0)) for own in by_number]
        self._first_level = sum(map(len, sums))

        self._text_columns = encoding.level_column.unique()
        self._level_keys, order = level_keys(encoding.level_column, encoding.level_code).sort()
        of_no_level = matrix.new_zeros(1, matrix.shape[1])
        table = torch.cat([*sums, of_levels[order], of_no_level])
        self._table = table.to(table_dtype).contiguous()

    def __call__(self, cells: Tensor) -> Tensor:
        return self.products(self.located(cells))

    def located(self, cells: Tensor) -> Located:
        ceiling = self._encoding.ceiling
        values = self._encoding.numbers(cells)
        is_later = None if ceiling is None else (values > ceiling).any(1)
        return Located(cells, self._plain(cells, values), *self._slots(cells, values), is_later)

    def products(self, rows: Located) -> Tensor:
        dtype = self._matrix.dtype
        if rows.slots.shape[1]:
            looked_up = functional.embedding_bag(
                rows.slots, self._table, mode="sum", per_sample_weights=rows.shares
            )
            products = looked_up.to(dtype).addmm_(rows.plain, self._of_plain)
        else:
            products = rows.plain @ self._of_plain
        if rows.is_later is not None and rows.is_later.any():
            inputs = self._encoding.inputs(rows.cells[rows.is_later]).to(dtype)
            products[rows.is_later] = torch.addmm(self._offset, inputs, self._matrix)
        return products

    def _plain(self, cells: Tensor, values: Tensor) -> Tensor:
        parts = [damped(values)]
        if len(self._encoding.flag_column):
            parts.append(cells.index_select(1, self._encoding.flag_column).isnan())
        return torch.cat([*parts, values.new_ones(len(values), 1)], 1).to(self._matrix.dtype)

    def _slots(self, cells: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        slots = []
        shares = []
        if self._first_level:
            ramps, rises = self._rising(values.index_select(1, self._ramped))
            before = ramps + self._ramps_to_slots  # Each number has one sum more than ramps.
            slots += [before, before + 1]
            rises = rises.to(self._table.dtype)
            shares += [1 - rises, rises]
        if len(self._text_columns):
            keys = level_keys(self._text_columns, cells.index_select(1, self._text_columns))
            slots.append(places_among(self._level_keys, keys) + self._first_level)
            shares.append(self._table.new_ones(keys.shape))
        if not slots:
            return values[:, :0], values[:, :0]
        return torch.cat(slots, 1), torch.cat(shares, 1)

    def _rising(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """For each value the last ramp that starts under it, or the first, and how far it is up."""
        by_number = values.T.contiguous()
        ramps = torch.searchsorted(self._later_starts, by_number).add_(self._first_ramps[:, None])
        flat = ramps.flatten()
        rises = by_number.flatten() - self._encoding.ramp_start.index_select(0, flat)
        rises = rises.mul_(self._encoding.ramp_slope.index_select(0, flat)).clamp_(0, 1)
        return ramps.T, rises.view_as(ramps).T
