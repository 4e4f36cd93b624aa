"""The centre and spread of columns, in a way that outliers and constants do not upset.

An outlier lies beyond a gap that is many times the range of the rest. That is judged among the
distinct values, so a code such as −9999 is one outlier, however many rows hold it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

TAIL = 0.1  # The share of the distinct values at each end that may be outliers.
RARE = 0.02  # A column that differs from its usual value in fewer rows is scaled as if in so many.
NUMBERS_AT_ONCE = 2**19  # Fewer take less memory, in more operations.


class Spread(NamedTuple):
    """For each column, in float64. `farthest` is the largest deviation that is no outlier."""

    centre: Tensor
    spread: Tensor
    farthest: Tensor
    has_outliers: Tensor


def measure(values: Tensor, weights: Tensor, fence: float) -> Spread:
    """Without NaN, and beyond no gap of `fence` ranges. `weights`, `[n, 1]`, are positive."""
    parts = values.split(max(1, NUMBERS_AT_ONCE // len(values)), dim=1)
    measured = zip(*(_measure(part, weights, fence) for part in parts), strict=True)
    return Spread(*map(torch.cat, measured))


def _measure(values: Tensor, weights: Tensor, fence: float) -> Spread:
    rounding, present = 4 * torch.finfo(values.dtype).eps, ~values.isnan()
    median = values.nanmedian(0).values.nan_to_num().double()
    offsets = (values - median).nan_to_num()
    offsets = offsets * (offsets.abs() > rounding * median.abs())
    ordered = offsets.sort(0).values
    kept = (offsets <= _highest(ordered, fence)) & (-offsets <= _highest(-ordered.flip(0), fence))
    shares = weights * (kept & present)
    shares = shares / shares.sum(0).clamp(min=1e-300)
    mean = (shares * offsets).sum(0)
    deviations = (offsets - mean) * (kept & present)
    variance = (shares * deviations.square()).sum(0)
    variance = variance / (shares * (offsets != 0)).sum(0).div(RARE).clamp(1e-12, 1)
    return Spread(median + mean, variance.sqrt(), deviations.abs().amax(0), ~kept.all(0))


def _highest(ordered: Tensor, fence: float) -> Tensor:
    """The highest value of each sorted column that is no outlier."""
    gaps = ordered.diff(dim=0, append=ordered[-1:])
    ranks = (gaps > 0).cumsum(0) - (gaps > 0).long()
    tail = TAIL * ranks[-1]
    ranges = ordered - ordered.where(ranks >= tail.floor(), torch.inf).amin(0)
    cuts = (ranks >= ranks[-1] - tail.ceil()) & (ranges > 0) & (gaps > fence * ranges)
    return ordered.where(cuts, torch.inf).amin(0)
