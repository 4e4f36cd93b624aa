"""The processes that share a run's particles. This is the trivial case of one process.

Every rank holds the data, the duals and all the weights, but only its own share of the particles.
`sharding/ranks.py` has the case of several.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_psdca.core.cloud import Cloud
from torch_psdca.core.problem import Problem
from torch_psdca.features import FeatureSet

T = TypeVar("T")


class Ranks:
    """`size` processes with room for `total` particles. `fewest` leave none of them without one."""

    rank, size, fewest = 0, 1, 1

    def __init__(self, total: int) -> None:
        self.total = total

    def share(self, count: int) -> slice:
        """This rank's part of `count` particles."""
        return slice(0, count)

    def own(self, values: Tensor) -> Tensor:
        return values[self.share(len(values))]

    def own_stream(self, generator: torch.Generator, use: int = 0) -> torch.Generator:
        """All ranks draw alike from `generator`. A rank's own particles get one for each `use`."""
        return generator

    def sum(self, values: Tensor) -> Tensor:
        return values

    def gather(self, own: Tensor, count: int | None = None) -> Tensor:
        """An entry for each of the `count` particles, from every rank's entries for its share."""
        return own

    def broadcast(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Rank 0's tensors. Ranks on unlike processors can round differently."""
        return tensors

    def on_first(self, compute: Callable[[], T], device: torch.device | None = None) -> T:
        """Rank 0 computes it. All get the result, on `device` or the CPU, or raise the error."""
        return compute()

    def require_same(self, values: dict[str, Any]) -> None:
        """Raise if another rank has other values."""

    def pooled(self, own: FeatureSet, count: int) -> FeatureSet:
        """The features of all `count` particles, as far as products with them go."""
        return own

    def take(self, problem: Problem, own: Tensor, count: int, parents: Tensor) -> Cloud:
        """This rank's share of the `parents`, which index all `count` particles."""
        return problem.cloud(own).take(parents)
