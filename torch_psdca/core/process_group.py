"""Ranks in a `torch.distributed` process group, which share out the rows or the particles."""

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
from torch_psdca.core.records import members

T = TypeVar("T")

# gloo has no class for these errors.
LOST_PEER = re.compile(
    "connection|timed out|timeout|broken pipe|remote process|peer", re.IGNORECASE
)


class GroupRanks(Ranks):
    """The exchanges among the ranks of a group, whatever they share out."""

    def __init__(self, group: "dist.ProcessGroup", total: int) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a torch.distributed group that this rank belongs to, such "
                f"as torch.distributed.group.WORLD, got {group!r}"
            )
        super().__init__(total)
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        # The backend's own name may be "undefined". This reads "cpu:gloo,cuda:nccl", or a part.
        pairs = dist.get_backend_config(group).split(",")
        self._device_types = [pair.partition(":")[0] for pair in pairs]

    def _wire(self, values: Tensor) -> torch.device:
        """The device from which the group can send them."""
        if values.device.type in self._device_types:
            return values.device
        return torch.device(self._device_types[0])

    def sum(self, values: Tensor) -> Tensor:
        total = values.to(self._wire(values), copy=True).contiguous()
        with _lost_peers_explained():
            dist.all_reduce(total, group=self.group)
        return total.to(values.device)

    @contextmanager
    def reading(self) -> Iterator[Callable[[Tensor], Tensor] | None]:
        """Before each sum the ranks exchange a complaint, which is empty unless one has failed."""
        complaints: list[str] = []

        def stop_at_complaints() -> None:
            complaints.extend(filter(None, self.everyones("")))
            if complaints:
                raise ValueError(complaints[0])

        def summed(values: Tensor) -> Tensor:
            stop_at_complaints()
            return self.sum(values)

        try:
            yield summed if self.share_rows else None
            stop_at_complaints()
        except Exception as error:
            if not complaints:
                self.everyones(f"rank {self.rank} cannot take its rows: {error}")
            raise

    def broadcast(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        flat = flat.to(self._wire(flat))
        with _lost_peers_explained():
            dist.broadcast(flat, group=self.group, group_src=0)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return tuple(
            part.view(tensor.shape).to(tensor) for part, tensor in zip(parts, tensors, strict=True)
        )

    def on_first(self, compute: Callable[[], T], device: torch.device | None = None) -> T:
        if self.rank == 0:
            try:
                result = compute()
            except Exception as error:
                self._from_first(error)
                raise
            self._from_first(_placed(result, torch.device("cpu")))
            return result
        received = self._from_first(None)
        if isinstance(received, Exception):
            raise received
        placed: T = received if device is None else _placed(received, device)
        return placed

    def require_same(self, values: dict[str, Any]) -> None:
        plain = {
            name: value.tolist() if isinstance(value, Tensor) else value
            for name, value in values.items()
        }
        first, *others = self.everyones(plain)
        for rank, other in enumerate(others, 1):
            names = [name for name in first if first[name] != other.get(name)]
            if names:
                raise ValueError(
                    f"ranks 0 and {rank} differ in {', '.join(names)}. Every rank must make the "
                    "same calls with the same settings. Unless they shard the rows, each must be "
                    "given all of them, in the same order"
                )

    def everyones(self, value: T) -> list[T]:
        values = [value] * self.size
        with _lost_peers_explained():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def _from_first(self, value: Any) -> Any:
        box = [value]
        with _lost_peers_explained():
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]


class RowRanks(GroupRanks):
    """Each rank has all the particles, and rows of its own."""

    share_rows = True


class ParticleRanks(GroupRanks):
    """Each rank has all the rows, and room for `capacity` particles. Building it is collective."""

    share_particles = True

    def __init__(self, group: "dist.ProcessGroup", capacity: int) -> None:
        super().__init__(group, capacity)
        self.capacities = self.everyones(capacity)
        self.total = sum(self.capacities)
        self.fewest = math.ceil(self.total / min(self.capacities))

    def shares(self, count: int) -> list[slice]:
        """Each rank's part of `count` particles, in proportion to the capacities."""
        ends = [count * end // self.total for end in accumulate(self.capacities, initial=0)]
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def share(self, count: int) -> slice:
        return self.shares(count)[self.rank]

    def own_stream(self, generator: torch.Generator, use: int = 0) -> torch.Generator:
        return branch(generator, self.rank + use * self.size)

    def gather(self, own: Tensor, count: int | None = None) -> Tensor:
        if count:
            lengths = [share.stop - share.start for share in self.shares(count)]
        else:
            lengths = self.everyones(len(own))
        padded = own.new_zeros(max(lengths), *own.shape[1:], device=self._wire(own))
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in lengths]
        with _lost_peers_explained():
            dist.all_gather(parts, padded, group=self.group)
        shares = [part[:length] for part, length in zip(parts, lengths, strict=True)]
        return torch.cat(shares).to(own.device)


def _placed(value: Any, device: torch.device) -> Any:
    """With every tensor in it, or in its records and tuples, on this device."""
    if isinstance(value, Tensor):
        return value.to(device)
    found = members(value)
    if found is not None:
        return type(value)(**{name: _placed(part, device) for name, part in found.items()})
    if isinstance(value, tuple):
        return tuple(_placed(part, device) for part in value)
    return value


@contextmanager
def _lost_peers_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistNetworkError) and not LOST_PEER.search(str(error)):
            raise
        raise RuntimeError(
            "another rank has died, or has not made this call within the group's timeout. Start "
            f"again from the last checkpoint. torch.distributed says: {error}"
        ) from error
