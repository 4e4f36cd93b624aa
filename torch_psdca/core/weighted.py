"""Statistics of rows that have weights, `[n, 1]`. A row of a negligible one counts for nothing."""

import torch
from torch import Tensor


def effective_rows(weights: Tensor) -> float:
    """So many rows of equal weight would tell as much about a mean (Kish, 1965)."""
    return float((weights.sum().square() / weights.square().sum()).nan_to_num())


def mean(values: Tensor, weights: Tensor) -> Tensor:
    return (weights * values).sum(0) / weights.sum()


def quantile(values: Tensor, weights: Tensor, share: float) -> Tensor:
    """Of each column. With equal weights, the k-th of n values is the quantile at k/n."""
    ordered, order = values.T.sort()
    own_weights = (weights[:, 0] / weights.sum()).to(values)[order]
    up_to = own_weights.cumsum(1)
    # The mean of the values over one row's worth of weight, which ends at that share.
    width = 1 / effective_rows(weights)
    end = min(max(share, width), 1)
    overlaps = (up_to.clamp(max=end) - (up_to - own_weights).clamp(min=end - width)).clamp(min=0)
    return torch.sum(overlaps * ordered, 1) / torch.sum(overlaps, 1)
