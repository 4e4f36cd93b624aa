"""The collectives that sharding needs, and each rank's share of the particles."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")


class Ranks:
    """A process group whose models have `capacities` particles each. Building it is collective."""

    def __init__(self, group: "dist.ProcessGroup", capacity: int) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a torch.distributed group that this rank belongs to, such "
                f"as torch.distributed.group.WORLD, got {group!r}"
            )
        self.group, self.rank = group, dist.get_rank(group)
        self.capacities = self._everyones(capacity)
        self.total = sum(self.capacities)
        self.fewest = math.ceil(
            self.total / min(self.capacities)
        )  # That leave no rank without one.

    def shares(self, count: int) -> list[slice]:
        """Of `count` particles, in proportion to the capacities."""
        ends = [count * end // self.total for end in accumulate(self.capacities, initial=0)]
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def share(self, count: int) -> slice:
        return self.shares(count)[self.rank]

    def sum(self, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        with _explained():
            dist.all_reduce(total, group=self.group)
        return total

    def gather(self, own: Tensor, count: int) -> Tensor:
        """An entry for each of `count` particles, from every rank's entries for its share."""
        lengths = [share.stop - share.start for share in self.shares(count)]
        padded = own.new_zeros(max(lengths), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in lengths]
        with _explained():
            dist.all_gather(parts, padded, group=self.group)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def firsts(self, values: Tensor) -> Tensor:
        """Rank 0's values."""
        copy = values.clone(memory_format=torch.contiguous_format)
        with _explained():
            dist.broadcast(copy, group=self.group, group_src=0)
        return copy

    def on_first(self, compute: Callable[[], T]) -> T:
        """Rank 0 computes it. Every rank gets the result, which is pickled, or raises the error."""
        box: list[Any] = [None, None]
        if self.rank == 0:
            try:
                box[0] = compute()
            except Exception as error:
                box[1] = error
        own = list(box)  # The broadcast replaces rank 0's entries too, which loses a traceback.
        with _explained():
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        result, failure = own if self.rank == 0 else box
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]

    def require_same(self, values: dict[str, Any]) -> None:
        first, *others = self._everyones(values)
        for rank, other in enumerate(others, 1):
            if names := [name for name in first if first[name] != other.get(name)]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in {', '.join(names)}. Every rank must be given "
                    "all the same rows in the same order, and make the same calls with the same "
                    "settings"
                )

    def _everyones(self, value: T) -> list[T]:
        values = [value] * dist.get_world_size(self.group)
        with _explained():
            dist.all_gather_object(values, value, group=self.group)
        return values


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "another rank has died, or has not made this call within the group's timeout. Start "
            f"again from the last checkpoint. torch.distributed says: {error}"
        ) from error
