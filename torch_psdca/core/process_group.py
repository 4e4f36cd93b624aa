"""The collectives that sharding needs, and each rank's share of the particles."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from torch_psdca.core.randomness import branch
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.records import mapped
from torch_psdca.network.features import FeatureSet
from torch_psdca.network.neurons import Kind
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.sharded import ShardedFeatures
from torch_psdca.solvers.problem import Problem

T = TypeVar("T")
# gloo has no class for these errors.
LOST_PEER = re.compile(
    "connection|timed out|timeout|broken pipe|remote process|peer", re.IGNORECASE
)


class RowRanks(Ranks):
    """A process group in which each rank has all the particles, and rows of its own."""

    share_rows = True

    def __init__(self, group: "dist.ProcessGroup", capacity: int) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a torch.distributed group that this rank belongs to, such "
                f"as torch.distributed.group.WORLD, got {group!r}"
            )
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.total = capacity

    def sum(self, values: Tensor) -> Tensor:
        nccl = dist.get_backend(self.group) == "nccl"
        total = values.to("cuda" if nccl else values.device, copy=True).contiguous()
        with _explained():
            dist.all_reduce(total, group=self.group)
        return total.to(values.device)

    @contextmanager
    def reading(self) -> Iterator[Callable[[Tensor], Tensor] | None]:
        heard: list[str] = []

        def summed(values: Tensor) -> Tensor:
            heard.extend(filter(None, self.everyones("")))
            if heard:
                raise ValueError(heard[0])
            return self.sum(values)

        try:
            yield summed if self.share_rows else None
            summed(torch.zeros(1, device="cpu"))
        except Exception as error:
            if not heard:
                self.everyones(f"rank {self.rank} cannot take its rows: {error}")
            raise

    def broadcast(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _explained():
            dist.broadcast(flat, group=self.group, group_src=0)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return tuple(p.view(t.shape).to(t.dtype) for p, t in zip(parts, tensors, strict=True))

    def on_first(self, compute: Callable[[], T], device: torch.device | None = None) -> T:
        box: list[Any] = [None, None]
        if self.rank == 0:
            try:
                box[0] = compute()
            except Exception as error:
                box[1] = error
        own = list(box)  # The broadcast replaces rank 0's entries too, which loses a traceback.
        box[0] = mapped(box[0], lambda _, values: values.cpu())
        with _explained():
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        result, failure = own if self.rank == 0 else box
        if self.rank and device is not None:
            result = mapped(result, lambda _, values: values.to(device))
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]

    def require_same(self, values: dict[str, Any]) -> None:
        plain = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in values.items()}
        first, *others = self.everyones(plain)
        for rank, other in enumerate(others, 1):
            if names := [name for name in first if first[name] != other.get(name)]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in {', '.join(names)}. Every rank must make the "
                    "same calls with the same settings. Unless they shard the rows, each must be "
                    "given all of them, in the same order"
                )

    def everyones(self, value: T) -> list[T]:
        values = [value] * self.size
        with _explained():
            dist.all_gather_object(values, value, group=self.group)
        return values


class ParticleRanks(RowRanks):
    """One in which each has all the rows, and `capacities` particles. Building it is collective."""

    share_rows = False

    def __init__(self, group: "dist.ProcessGroup", capacity: int) -> None:
        super().__init__(group, capacity)
        self.capacities = self.everyones(capacity)
        self.total = sum(self.capacities)
        self.fewest = math.ceil(self.total / min(self.capacities))

    def shares(self, count: int) -> list[slice]:
        """Of `count` particles, in proportion to the capacities."""
        ends = [count * end // self.total for end in accumulate(self.capacities, initial=0)]
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def share(self, count: int) -> slice:
        return self.shares(count)[self.rank]

    def own_stream(self, generator: torch.Generator, use: int = 0) -> torch.Generator:
        return branch(generator, self.rank + use * self.size)

    def gather(self, own: Tensor, count: int | None = None) -> Tensor:
        shares = count and self.shares(count)
        lengths = [s.stop - s.start for s in shares] if shares else self.everyones(len(own))
        padded = own.new_zeros(max(lengths), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in lengths]
        with _explained():
            dist.all_gather(parts, padded, group=self.group)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def pooled(self, own: FeatureSet, count: int) -> FeatureSet:
        return ShardedFeatures(self, count, own)

    def take(self, problem: Problem, own: Tensor, count: int, parents: Tensor) -> Cloud:
        if torch.equal(parents, torch.arange(count, device=parents.device)):
            return problem.cloud(own)
        return problem.cloud(self.gather(own, count)[self.own(parents)])  # Features are not sent.


def sharding(neuron: Kind, particles: int, group: "dist.ProcessGroup | None", shard: str) -> Ranks:
    if shard not in ("particles", "rows"):
        raise ValueError(f'shard must be "particles" or "rows", got {shard!r}')
    if shard == "rows" and not neuron.has_output_weights:
        raise ValueError(
            'shard="rows" needs solved output weights, as neuron="relu" and Readout have. A '
            "bounded neuron needs all the rows on every rank"
        )
    if group is None:
        return Ranks(particles)
    if shard == "particles" and neuron.has_output_weights:
        raise ValueError(
            f"{neuron!r} solves for all output weights together, so its particles cannot be shared "
            'out. Pass shard="rows", and give each rank its own rows'
        )
    return (RowRanks if neuron.has_output_weights else ParticleRanks)(group, particles)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistNetworkError) and not LOST_PEER.search(str(error)):
            raise
        raise RuntimeError(
            "another rank has died, or has not made this call within the group's timeout. Start "
            f"again from the last checkpoint. torch.distributed says: {error}"
        ) from error
