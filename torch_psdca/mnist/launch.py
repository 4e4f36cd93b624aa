"""Where a command's process stands: alone, or as one of the ranks that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import distributed as dist


class Place(NamedTuple):
    device: str
    group: "dist.ProcessGroup | None" = None
    rank: int = 0
    ranks: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, particles: int) -> int:
        if particles < self.ranks:
            raise ValueError(f"{particles} particles are too few for {self.ranks} processes")
        return len(range(self.rank, particles, self.ranks))

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        if not self.leads:
            dist.barrier()
        yield
        if self.leads and self.group is not None:
            dist.barrier()


def local_ranks() -> int:
    """The processes that `torchrun` started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def joined(device: str) -> Iterator[Place]:
    """Under `torchrun`, "cuda" means each rank's own GPU."""
    if not dist.is_torchelastic_launched():
        yield Place(device)
        return
    if device != "cpu":
        gpus = torch.cuda.device_count() if device == "cuda" else 1
        if local_ranks() > gpus:
            raise ValueError(
                f"{local_ranks()} processes need a GPU each, but --device {device} gives {gpus}. "
                "Start fewer, or pass --device cpu"
            )
        device = f"cuda:{os.environ['LOCAL_RANK']}" if device == "cuda" else device
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        yield Place(device, dist.group.WORLD, rank=dist.get_rank(), ranks=dist.get_world_size())
    finally:
        dist.destroy_process_group()
