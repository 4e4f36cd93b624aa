"""The processes that share a run. This is the trivial case of one process.

`sharding/ranks.py` has the cases of several, which share either the particles or the rows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.problem import Problem

T = TypeVar("T")


class Ranks:
    """`size` processes with room for `total` particles. `fewest` leave none of them without one."""

    rank, size, fewest, share_rows = 0, 1, 1, False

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

    def sum_over_rows(self, values: Tensor) -> Tensor:
        return self.sum(values) if self.share_rows else values

    @contextmanager
    def reading(self) -> Iterator[Callable[[Tensor], Tensor] | None]:
        """Gives ranks with rows of their own a `sum`. An error in one rank stops them all."""
        yield None

    def everyones(self, value: T) -> list[T]:
        return [value]

    def row_holders(self, value: T) -> list[T]:
        """The value of each rank that has rows of its own."""
        return self.everyones(value) if self.share_rows else [value]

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
