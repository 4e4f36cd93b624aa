"""Plans a run's memory, and refuses one that cannot fit before anything of its size exists."""

import math
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from torch_psdca.core.precision import with_float64
from torch_psdca.core.sizes import NUMBERS_AT_ONCE
from torch_psdca.network.model import MeanFieldNet


@dataclass(frozen=True)
class Budget(ABC):
    """For `particles` like the model's, with the user's `memory_limit` in bytes, or None.

    Each family of neurons has its own formulas.
    """

    model: MeanFieldNet
    particles: int
    limit: float | None = None

    # Without a limit, a run takes this share of a GPU, or so many bytes on a CPU. More keep larger
    # problems at full speed.
    device_share = 0.5
    cpu_bytes = 2**31
    # A GPU works on chunks of up to so many numbers. It gains nothing from fitting them in a cache.
    gpu_chunk = 2**26
    chunk_arrays = 30  # A chunk takes so many arrays, since the allocator holds on to freed ones.
    bytes_a_dual = 200  # For the float64 vectors of a Newton step.
    working_bytes_an_input = 64  # While a row is read, encoded and standardised.

    @abstractmethod
    def estimate(self, rows: int) -> int:
        """The bytes that training takes at its peak, beyond the user's own data."""

    @abstractmethod
    def fixed_bytes(self, rows: int) -> int:
        """Those that do not depend on how the features are held."""

    def stream_length(self, rows: int) -> int | None:
        """The rows in a block if they must be streamed, or None if a copy can be kept."""
        self.require_room(rows)
        return None

    def further_advice(self) -> str:
        """The end of the message that refuses a run."""
        return ""

    def require_room(self, rows: int) -> None:
        device = workplace(self.model).device
        needed = self.estimate(rows)
        if needed > capacity(device):
            bound = f"{device} has {_size(capacity(device))}"
        elif self.limit is not None and needed > self.limit:
            bound = f"memory_limit is {self.limit:,.0f} bytes. Raise that"
        else:
            return
        raise ValueError(
            f"{rows:,} rows of {self.model.in_features:,} features with {self.particles:,} "
            f"particles need about {_size(needed)} of memory even in chunks, but {bound}. "
            f"Lower num_particles or the number of rows to need less{self.further_advice()}"
        )

    @property
    def allowed_bytes(self) -> float:
        if self.limit is not None:
            return self.limit
        device = workplace(self.model).device
        if device.type == "cuda":
            return self.device_share * capacity(device)
        return min(self.cpu_bytes, capacity(device))

    @property
    def largest_chunk(self) -> int:
        """In numbers."""
        return self.gpu_chunk if workplace(self.model).is_cuda else NUMBERS_AT_ONCE

    @property
    def particle_bytes(self) -> int:
        """Of one array with all the particles."""
        particles = self.model.particles
        return self.particles * particles.shape[1] * particles.element_size()

    @property
    def dual_bytes_a_row(self) -> int:
        return self.bytes_a_dual * self.model.out_features


def workplace(model: MeanFieldNet) -> torch.Tensor:
    """An empty tensor on the device and in the dtype of training."""
    like = model.particles
    return like.new_empty(0, device=with_float64(like.device))


def alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.device == second.device and first.dtype == second.dtype


def capacity(device: torch.device) -> float:
    """In bytes."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if os.name == "posix":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
