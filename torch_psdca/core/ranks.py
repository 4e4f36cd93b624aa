"""The processes that share a run. This is the trivial case of one process.

`process_group.py` has the cases of several, which share out either the particles or the rows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """`size` processes with room for `total` particles.

    Attributes:
        fewest: The least number of particles that leaves no rank without one.
    """

    rank = 0
    size = 1
    fewest = 1
    share_rows = False
    share_particles = False

    def __init__(self, total: int) -> None:
        self.total = total

    def share(self, count: int) -> slice:
        """This rank's part of `count` particles."""
        return slice(0, count)

    def own_count(self, count: int) -> int:
        share = self.share(count)
        return int(share.stop - share.start)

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

    def agreed(self, *scalars: Tensor) -> list[float]:
        """Rank 0's values of these, in one exchange and one wait for a GPU."""
        (values,) = self.broadcast(torch.stack(scalars))
        numbers: list[float] = values.tolist()
        return numbers

    def on_first(self, compute: Callable[[], T], device: torch.device | None = None) -> T:
        """Rank 0 computes it. All get the result, on `device` or the CPU, or raise the error."""
        return compute()

    def require_same(self, values: dict[str, Any]) -> None:
        """Raise if another rank has other values."""
