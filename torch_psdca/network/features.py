"""The features h_i(θ_m) of all particles on all rows, and the two products taken with them."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torch_psdca.core.sizes import at_once


class FeatureSet(Protocol):
    """Features that are held as `Features` holds them, or in chunks, or across processes."""

    def take(self, parents: Tensor) -> "FeatureSet":
        """Those of these particles."""

    @property
    def num_rows(self) -> int: ...

    def blocks(self) -> Iterator[tuple[slice, "Features"]]:
        """This process's features, some rows at a time."""

    def combine(self, coefficients: Tensor) -> Tensor: ...

    def pair(self, duals: Tensor) -> Tensor: ...

    def mean_square(self, weights: Tensor) -> Tensor: ...

    def rows(self, indices: Tensor | slice) -> "FeatureSet": ...

    def dense(self) -> Tensor: ...


class Features(NamedTuple):
    """h[m, i, k] = activations[m, i, k]·gates[m, k], with the model's scale in the gates.

    `activations` is `[M, n, K]`, or `[M, n, 1]` when the outputs share it. The built-in neurons
    do, so their features take M·n numbers however many outputs there are. The products run in the
    features' dtype, and return their argument's.
    """

    activations: Tensor
    gates: Tensor

    @property
    def is_shared(self) -> bool:
        """Whether all outputs have the same activations."""
        return self.activations.shape[2] == 1

    def take(self, parents: Tensor) -> "Features":
        return Features(*(values.index_select(0, parents) for values in self))

    @property
    def num_rows(self) -> int:
        return self.activations.shape[1]

    def blocks(self) -> Iterator[tuple[slice, "Features"]]:
        yield slice(None), self

    def combine(self, coefficients: Tensor) -> Tensor:
        """Σ_m c_m·h(θ_m), from `[M]` to `[n, K]`. With weights, these are the predictions."""
        gates = coefficients.to(self.gates.dtype)[:, None] * self.gates
        if self.is_shared:
            combined = (gates.T @ self.activations[:, :, 0]).T
        else:
            combined = torch.einsum("mik,mk->ik", self.activations, gates)
        return combined.to(coefficients.dtype)

    def pair(self, duals: Tensor) -> Tensor:
        """Σ_i g_i·h_i(θ_m), from `[n, K]` to `[M]`."""
        narrow = duals.to(self.gates.dtype)
        if self.is_shared:
            by_output = self.activations[:, :, 0] @ narrow
        else:
            by_output = torch.einsum("mik,ik->mk", self.activations, narrow)
        return (by_output * self.gates).sum(1).to(duals.dtype)

    def mean_square(self, weights: Tensor) -> Tensor:
        """Σ_m r_m·h(θ_m)², `[n, K]`. It goes by parts, to spare a copy of the features."""
        length = at_once(self.activations[0].numel())
        parts = (slice(start, start + length) for start in range(0, len(weights), length))
        squares = (
            Features(self.activations[part] ** 2, self.gates[part] ** 2).combine(weights[part])
            for part in parts
        )
        return reduce(torch.add, squares)

    def rows(self, indices: Tensor | slice) -> "Features":
        return Features(self.activations[:, indices], self.gates)

    def dense(self) -> Tensor:
        """h, `[M, n, K]`."""
        return self.activations * self.gates[:, None]


def probe(features: FeatureSet, rows: int = 32) -> Tensor:
    """A copy of the features on up to so many evenly spaced rows, `[M, rows·K]`."""
    stride = math.ceil(features.num_rows / rows)
    return features.rows(slice(None, None, stride)).dense().flatten(1)
