"""The centre and spread of columns, in a way that outliers and constants do not upset.

In a column of ages, −9999 is an outlier and 104 is not. An outlier lies beyond a gap that is many
times the range of the rest. That is judged among the distinct values, so a code such as −9999 is
one outlier, however many rows hold it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.sizes import at_once

# An outlier lies beyond a gap of so many ranges. Drawing in a target biases the mean, so its
# fence is wider.
INPUT_FENCE = 4.0
TARGET_FENCE = 20.0
TAIL = 0.1  # The share of the distinct values at each end that may be outliers.
RARE = (
    0.02  # A column that leaves its usual value in a smaller share of rows is scaled as for this.
)


class Spread(NamedTuple):
    """For each column, in float64. `farthest` is the largest deviation that is no outlier."""

    centre: Tensor
    spread: Tensor
    farthest: Tensor
    has_outliers: Tensor


def of_inputs(values: Tensor, weights: Tensor) -> Spread:
    """Without NaN and outliers. `weights`, `[n, 1]`, are positive."""
    return _in_parts(values, weights, INPUT_FENCE)


def of_targets(values: Tensor, weights: Tensor) -> Spread:
    return _in_parts(values, weights, TARGET_FENCE)


def _in_parts(values: Tensor, weights: Tensor, fence: float) -> Spread:
    parts = [_measure(part, weights, fence) for part in values.split(at_once(len(values)), dim=1)]
    return Spread(*map(torch.cat, zip(*parts, strict=True)))


def _measure(values: Tensor, weights: Tensor, fence: float) -> Spread:
    median = values.nanmedian(0).values.nan_to_num().double()
    offsets = (values - median).nan_to_num()
    rounding = 4 * torch.finfo(values.dtype).eps * median.abs()
    offsets = offsets.where(offsets.abs() > rounding, 0)

    ordered = offsets.sort(0).values
    highest = _highest(ordered, fence)
    lowest = -_highest(-ordered.flip(0), fence)
    is_ordinary = (offsets >= lowest) & (offsets <= highest)
    counts = is_ordinary & ~values.isnan()

    shares = weights.where(counts, 0)
    shares = shares / shares.sum(0).clamp(min=1e-300)
    mean = (shares * offsets).sum(0)
    deviations = (offsets - mean).where(counts, 0)
    variance = (shares * deviations.square()).sum(0)
    unusual_share = shares.where(offsets != 0, 0).sum(0)
    variance = variance / (unusual_share / RARE).clamp(1e-12, 1)
    return Spread(
        centre=median + mean,
        spread=variance.sqrt(),
        farthest=deviations.abs().amax(0),
        has_outliers=~is_ordinary.all(0),
    )


def _highest(ordered: Tensor, fence: float) -> Tensor:
    """The highest value of each sorted column that is no outlier, or infinity if none is one."""
    gaps_above = ordered.diff(dim=0, append=ordered[-1:])
    rises = (gaps_above > 0).long()
    ranks = rises.cumsum(0) - rises  # Among the distinct values.
    tail = TAIL * ranks[-1]
    # A value's range reaches down to the start of the lower tail, which may hold outliers too.
    ranges = ordered - ordered.where(ranks >= tail.floor(), torch.inf).amin(0)
    may_be_last = ranks >= ranks[-1] - tail.ceil()
    is_last = may_be_last & (ranges > 0) & (gaps_above > fence * ranges)
    return ordered.where(is_last, torch.inf).amin(0)
