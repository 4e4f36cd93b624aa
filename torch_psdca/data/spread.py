"""The centre and spread of columns, in a way that outliers and constants do not upset.

In a column of ages, −9999 is an outlier and 104 is not. An outlier lies beyond a gap that is many
times the range of the rest. That is judged among the distinct values, so a code such as −9999 is
one outlier, however many rows hold it.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.sizes import at_once

# An outlier lies beyond a gap of so many ranges. A model must still reach a target that is common,
# so that fence is wider, and only a small share of the rows may lie beyond it.
INPUT_FENCE = 4.0
TARGET_FENCE = 20.0
MOST_TARGETS_BEYOND = 0.05
TAIL = 0.1  # The share of the distinct values at each end that may be outliers.
# A column that leaves its usual value in a smaller share of rows is scaled as for this.
RARE = 0.02
# A bound lies so many times beyond the farthest ordinary value: that of a neuron on the targets,
# and that to which outliers are drawn in.
ROOM = 1.5


class Spread(NamedTuple):
    """For each column, in float64. `farthest` is the largest deviation that is no outlier."""

    centre: Tensor
    spread: Tensor
    farthest: Tensor
    has_outliers: Tensor

    @property
    def bound(self) -> Tensor:
        """Outliers are drawn in to this deviation. It is infinite where there are none."""
        return (ROOM * self.farthest).where(self.has_outliers, math.inf)


def of_inputs(values: Tensor, weights: Tensor) -> Spread:
    """Without NaN and outliers. `weights`, `[n, 1]`, are positive."""
    return _in_parts(values, weights, INPUT_FENCE)


def of_targets(values: Tensor, weights: Tensor, is_robust: bool) -> Spread:
    """A loss that is not robust must fit the outliers too."""
    plain = _in_parts(values, weights, fence=math.inf)
    if not is_robust:
        return plain
    robust = _in_parts(values, weights, TARGET_FENCE)
    is_beyond = (values - robust.centre).abs() > 2 * robust.farthest
    are_few = (weights * is_beyond).sum(0) <= MOST_TARGETS_BEYOND * weights.sum()
    return Spread(*(torch.where(are_few, *pair) for pair in zip(robust, plain, strict=True)))


def _in_parts(values: Tensor, weights: Tensor, fence: float) -> Spread:
    columns = values.T.split(at_once(8 * len(values)))  # Such parts stay in the cache.
    parts = [_measure(part.contiguous(), weights[:, 0], fence) for part in columns]
    return Spread(*map(torch.cat, zip(*parts, strict=True)))


def _measure(values: Tensor, weights: Tensor, fence: float) -> Spread:
    """`values` is `[columns, n]`."""
    median = _sorted(values).gather(1, _middle(values)).nan_to_num()
    offsets = (values - median).nan_to_num_(0, torch.inf, -torch.inf)
    rounding = 4 * torch.finfo(values.dtype).eps * median.abs()
    offsets.masked_fill_(offsets.abs() <= rounding, 0)

    lowest, highest = _ordinary_range(_sorted(offsets), fence)
    is_outlier = (offsets < lowest) | (offsets > highest)
    is_left_out = is_outlier | values.isnan()

    offsets = offsets.masked_fill_(is_outlier, 0).double()
    total = ((~is_left_out).double() @ weights).clamp(min=1e-300)
    mean = offsets @ weights / total
    unusual_share = offsets.sign().abs_() @ weights / total
    deviations = offsets.sub_(mean[:, None]).masked_fill_(is_left_out, 0).abs_()
    variance = deviations.square() @ weights / total
    return Spread(
        centre=median[:, 0] + mean,
        spread=(variance / (unusual_share / RARE).clamp(1e-12, 1)).sqrt(),
        farthest=deviations.amax(1),
        has_outliers=is_outlier.any(1),
    )


def _sorted(values: Tensor) -> Tensor:
    """Each row, with NaN last. NumPy takes a tenth of PyTorch's time."""
    return torch.from_numpy(np.sort(values.numpy()))


def _middle(values: Tensor) -> Tensor:
    """The place of each row's lower median, once it is sorted."""
    present = values.shape[1] - values.isnan().count_nonzero(1)
    return (present[:, None] - 1).clamp(min=0) // 2


def _ordinary_range(ordered: Tensor, fence: float) -> tuple[Tensor, Tensor]:
    """The lowest and highest value of each sorted row that is no outlier, or an infinity."""
    gaps = ordered.diff()
    ranks = functional.pad((gaps > 0).cumsum(1, dtype=torch.int32), (1, 0))  # Among the distinct.
    last_rank = ranks[:, -1:]
    tail = TAIL * last_rank

    def at_rank(rank: Tensor) -> Tensor:
        return ordered.gather(1, torch.searchsorted(ranks, rank.int()))

    # A value's range reaches to the start of the other tail, which may hold outliers too.
    below = ordered[:, :-1]
    ranges = below - at_rank(tail.floor())
    is_last = (below >= at_rank(last_rank - tail.ceil())) & (ranges > 0) & (gaps > fence * ranges)
    above = ordered[:, 1:]
    ranges = at_rank(last_rank - tail.floor()) - above
    is_first = (above <= at_rank(tail.ceil())) & (ranges > 0) & (gaps > fence * ranges)

    lowest = functional.pad(above.where(is_first, -torch.inf), (0, 1), value=-torch.inf)
    highest = functional.pad(below.where(is_last, torch.inf), (0, 1), value=torch.inf)
    return lowest.amax(1, keepdim=True), highest.amin(1, keepdim=True)
