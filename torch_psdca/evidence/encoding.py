"""Chooses the encoding of a table's columns from some of its rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.sizes import Proportional
from torch_psdca.data import spread
from torch_psdca.network.standardisation import two_parts
from torch_psdca.tables.columns import MOST_LEVELS, ColumnKind
from torch_psdca.tables.encoding import Encoding

WIDE = 64  # A row of so many numbers may be pixels or an embedding, and gets no ramps.
RAMPS = Proportional(1, least=4, most=48)  # For a number, by √rows. More see finer thresholds.
PERIODS = (86_400, 7 * 86_400, 31_556_952)  # A day, a week and a year, in seconds.


class _Ramps(NamedTuple):
    """For each ramp: the index of its number, and its ends in standardised units."""

    number: Tensor
    start: Tensor
    stop: Tensor


def encoding_for(cells: Tensor, shares: Tensor, kinds: tuple[str, ...]) -> Encoding:
    """`cells` is in float64, and `shares` are the rows' weights."""
    # A number is a column itself, with a period of 0, or a date's place in a period.
    numbers = [(column, 0) for column, kind in enumerate(kinds) if kind != ColumnKind.TEXT]
    dates = [column for column, kind in enumerate(kinds) if kind == ColumnKind.DATE]
    numbers += [(column, period) for column in dates for period in PERIODS]
    columns = _indices([column for column, _ in numbers])
    periods = _indices([period for _, period in numbers])
    values = cells[:, columns].where(periods == 0, cells[:, columns] % periods.clamp(min=1))

    centre = factor = cells.new_empty(0)
    if numbers:
        found = spread.of_inputs(values, shares)
        centre = found.centre
        factor = found.spread.reciprocal().where(found.spread > 0, 0)
    ramps = _ramps((values - centre) * factor)
    level_columns, level_codes = _levels(cells, kinds)
    return Encoding(
        number_column=columns,
        period=periods if dates else periods[:0],
        centre=two_parts(centre),
        factor=factor,
        ramp_number=ramps.number,
        ramp_start=ramps.start,
        ramp_slope=1 / (ramps.stop - ramps.start),
        flag_column=cells.isnan().any(0).nonzero()[:, 0],
        level_column=level_columns,
        level_code=level_codes,
    )


def _ramps(standardised: Tensor) -> _Ramps:
    """Between a number's quantiles, or between its values if it has few. Two values need none."""
    rows, numbers = standardised.shape
    count = RAMPS.count(math.isqrt(rows))
    quantiles = torch.linspace(0, 1, count + 1, dtype=torch.float64, device="cpu")
    owners: list[int] = []
    ends = [standardised.new_empty(0, 2)]
    if numbers < WIDE:
        for index, values in enumerate(standardised.T):
            edges = values[~values.isnan()].float().unique()
            if len(edges) > count:
                edges = values.nanquantile(quantiles, interpolation="nearest").float().unique()
            if len(edges) > 2:
                owners += [index] * (len(edges) - 1)
                ends.append(edges.unfold(0, 2, 1))
    start, stop = torch.cat(ends).T
    return _Ramps(number=_indices(owners), start=start, stop=stop)


def _levels(cells: Tensor, kinds: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    """The column and the code of each text column's commonest levels."""
    columns: list[int] = []
    codes: list[int] = []
    for column, kind in enumerate(kinds):
        if kind != ColumnKind.TEXT:
            continue
        values = cells[:, column]
        found, counts = values[~values.isnan()].unique(return_counts=True)
        commonest = counts.argsort(descending=True, stable=True)[:MOST_LEVELS]
        repeated = commonest[counts[commonest] > 1]  # One row teaches nothing.
        codes += found[repeated].long().tolist()
        columns += [column] * len(repeated)
    return _indices(columns), _indices(codes)


def _indices(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")
