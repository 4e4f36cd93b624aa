"""Chooses the encoding of a table's columns from some of its rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.sizes import Proportional
from torch_psdca.data import spread
from torch_psdca.data.census import Census
from torch_psdca.evidence.differences import Difference, terms_of
from torch_psdca.network.standardisation import two_parts
from torch_psdca.tables.differences import with_differences
from torch_psdca.tables.encoding import MOST_RAMPS, PERIODS, WIDE, Encoding
from torch_psdca.tables.kinds import ColumnKind
from torch_psdca.tables.tensors import as_indices

RAMPS = Proportional(1, least=4, most=MOST_RAMPS)  # For a number, by √rows.
FEWEST_CYCLES = 1.0


class _Ramps(NamedTuple):
    """For each ramp: the index of its number, and its ends in standardised units."""

    number: Tensor
    start: Tensor
    stop: Tensor


def encoding_for(
    cells: Tensor,
    shares: Tensor,
    kinds: tuple[str, ...],
    levels: Census,
    differences: list[Difference],
) -> Encoding:
    """`cells` is in float64 and extended by any means. `shares` are the rows' weights."""
    # A number is a column itself, with a period of 0, or a date's place in a period.
    numbers = [(column, 0) for column, kind in enumerate(kinds) if kind != ColumnKind.TEXT]
    dates = [column for column, kind in enumerate(kinds) if kind == ColumnKind.DATE]
    numbers += [(column, period) for column in dates for period in _periods(cells[:, column])]
    terms = terms_of(differences, list(range(len(numbers), len(numbers) + len(differences))))
    numbers += [(difference.column, 0) for difference in differences]
    may_have_ramps = len(numbers)  # A level's mean is too rough for a threshold.
    numbers += [(column, 0) for column in range(len(kinds), cells.shape[1])]
    columns = as_indices([column for column, _ in numbers])
    periods = as_indices([period for _, period in numbers])
    values = cells[:, columns].where(periods == 0, cells[:, columns] % periods.clamp(min=1))
    if terms is not None:
        values = with_differences(values, cells, terms)

    centre = factor = cells.new_empty(0)
    if numbers:
        found = spread.of_inputs(values, shares)
        centre = found.centre
        factor = found.spread.reciprocal().where(found.spread > 0, 0)
    ramps = _ramps(((values - centre) * factor)[:, :may_have_ramps])
    is_flagged = cells.isnan().any(0)
    if not (numbers or len(levels.codes)):  # A model of identifiers alone is a constant.
        is_flagged[0] = True
    encoding = Encoding(
        like=cells,
        means=levels.means and levels.means.means,
        number_column=columns,
        period=periods if periods.any() else periods[:0],
        centre=two_parts(centre),
        factor=factor,
        ramp_number=ramps.number,
        ramp_start=ramps.start,
        ramp_slope=1 / (ramps.stop - ramps.start),
        flag_column=is_flagged.nonzero()[:, 0],
        level_column=levels.columns,
        level_code=levels.codes,
    )
    encoding.differences = terms
    return encoding


def _periods(seconds: Tensor) -> list[int]:
    """Those that have come round often enough."""
    present = seconds[~seconds.isnan()]
    if not len(present):
        return []
    first, last = present.quantile(present.new_tensor([0.05, 0.95])).tolist()
    return [period for period in PERIODS if last - first > FEWEST_CYCLES * period]


def _ramps(standardised: Tensor) -> _Ramps:
    """Between a number's quantiles, or between its values if it has few. Two values need none."""
    rows, numbers = standardised.shape
    count = RAMPS.count(math.isqrt(rows))
    owners: list[int] = []
    ends = [standardised.new_empty(0, 2)]
    if numbers < WIDE:
        for index, values in enumerate(standardised.T):
            edges = _edges(values[~values.isnan()].float(), count)
            if len(edges) > 2:
                owners += [index] * (len(edges) - 1)
                ends.append(edges.unfold(0, 2, 1))
    start, stop = torch.cat(ends).T
    return _Ramps(number=as_indices(owners), start=start, stop=stop)


def _edges(values: Tensor, ramps: int) -> Tensor:
    """A common value, such as a rainfall of 0, counts for no more rows than one ramp has."""
    distinct: Tensor
    distinct, counts = values.unique(return_counts=True)
    if len(distinct) <= ramps:
        return distinct
    rows_up_to = counts.clamp(max=len(values) // ramps).cumsum(0)
    wanted = rows_up_to[-1] * torch.arange(ramps + 1, device="cpu") // ramps
    edges: Tensor = distinct[torch.searchsorted(rows_up_to, wanted)].unique()
    return edges
