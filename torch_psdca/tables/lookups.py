"""The product of a table's encoded inputs and a matrix, without building those inputs.

All the ramps of a number add up to two rows of a table: the sum over the ramps that are fully
risen, and a share of the one that is rising. A column's levels add up to one row.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from torch_psdca.tables.encoding import Encoding, damped
from torch_psdca.tables.levels import level_keys, places_among


class Lookups:
    """Maps extended cells to `offset` + their inputs · `matrix`, which is `[inputs, width]`."""

    def __init__(self, encoding: Encoding, matrix: Tensor, offset: Tensor) -> None:
        self._encoding = encoding
        self._matrix = matrix
        self._offset = offset
        kinds = encoding.factor, encoding.ramp_number, encoding.flag_column, encoding.level_code
        of_numbers, of_ramps, of_flags, of_levels = matrix.split([len(kind) for kind in kinds])
        self._of_numbers_and_flags = torch.cat([of_numbers, of_flags])

        self._ramped, counts = encoding.ramp_number.unique_consecutive(return_counts=True)
        self._first_ramps = counts.cumsum(0) - counts
        starts = encoding.ramp_start.split(counts.tolist() or [0])
        self._starts = pad_sequence(list(starts), batch_first=True, padding_value=torch.inf)
        sums_before = of_ramps.double().cumsum(0) - of_ramps
        of_risen = sums_before - sums_before[self._first_ramps.repeat_interleave(counts)]

        self._text_columns = encoding.level_column.unique()
        self._level_keys, order = level_keys(encoding.level_column, encoding.level_code).sort()
        of_no_level = matrix.new_zeros(1, matrix.shape[1])
        self._table = torch.cat([of_risen.to(matrix), of_ramps, of_levels[order], of_no_level])

    def __call__(self, cells: Tensor) -> Tensor:
        encoding = self._encoding
        values = encoding.numbers(cells)
        products = self._looked_up(cells, values)
        if encoding.ceiling is not None:  # Beyond it a date's ramps no longer rise in turn.
            later = (values > encoding.ceiling).any(1).nonzero()[:, 0]
            inputs = encoding.inputs(cells[later]).to(self._matrix)
            products[later] = torch.addmm(self._offset, inputs, self._matrix)
        return products

    def _looked_up(self, cells: Tensor, values: Tensor) -> Tensor:
        encoding = self._encoding
        flags = cells[:, encoding.flag_column].isnan().to(values.dtype)
        plain = torch.cat([damped(values), flags], 1).to(self._table)
        products = torch.addmm(self._offset, plain, self._of_numbers_and_flags)

        slots = []
        shares = []
        ramp_count = len(encoding.ramp_number)
        if ramp_count:
            ramps, rises = self._rising(values[:, self._ramped])
            slots += [ramps, ramp_count + ramps]
            shares += [torch.ones_like(rises), rises]
        if len(self._text_columns):
            keys = level_keys(self._text_columns, cells[:, self._text_columns])
            slots.append(2 * ramp_count + places_among(self._level_keys, keys))
            shares.append(values.new_ones(keys.shape))
        if not slots:
            return products
        weights = torch.cat(shares, 1).to(self._table)
        looked_up = functional.embedding_bag(
            torch.cat(slots, 1), self._table, mode="sum", per_sample_weights=weights
        )
        return products.add_(looked_up)

    def _rising(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """For each value the last ramp that starts under it, or the first, and how far it is up."""
        started = torch.searchsorted(self._starts, values.T.contiguous()).T
        ramps = self._first_ramps + (started - 1).clamp(min=0)
        rises = (values - self._encoding.ramp_start[ramps]) * self._encoding.ramp_slope[ramps]
        return ramps, rises.clamp(0, 1)
