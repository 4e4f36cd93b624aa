"""Noise of which the rows of a group share a part, as a random intercept."""

import math

import torch
from torch import Tensor

# The variance of that part over the rest's is one of these. With more, a target that never varies
# within a group would say that no column matters.
GROUP_RATIOS = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


class GroupNoise:
    """Its covariance in a group is (I + ratio·r·rᵀ)/(1 + ratio), for the rows' root weights r."""

    def __init__(self, groups: Tensor, root_weights: Tensor, ratio: float) -> None:
        distinct, self._places = groups.unique(return_inverse=True)
        self._count = len(distinct)
        self._roots = root_weights
        self._ratio = ratio
        self._sizes = self.sums(root_weights)

    def sums(self, values: Tensor) -> Tensor:
        """Of r times the `values`, `[groups, columns]`."""
        zeros = values.new_zeros(self._count, values.shape[1])
        return zeros.index_add(0, self._places, self._roots.to(values) * values)

    def whitened(self, values: Tensor) -> Tensor:
        """By taking off a part of each group's mean."""
        parts = (1 - (1 + self._ratio * self._sizes).rsqrt()) / self._sizes
        means = (parts.nan_to_num().to(values) * self.sums(values))[self._places]
        return math.sqrt(1 + self._ratio) * (values - self._roots.to(values) * means)

    @property
    def log_volume(self) -> float:
        """The log determinant of the covariance."""
        of_groups = float(torch.log1p(self._ratio * self._sizes).sum())
        return of_groups - len(self._places) * math.log1p(self._ratio)

    def design_effect(self, directions: Tensor) -> float:
        """Its mean variance along these, `[rows, columns]`, over that of independent noise."""
        shared = (self.sums(directions).square().sum() / directions.square().sum()).nan_to_num(1)
        return max((1 + self._ratio * float(shared)) / (1 + self._ratio), 1)
