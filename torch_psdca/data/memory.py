"""Plans a run's memory, and refuses one that cannot fit before anything of its size exists."""

import math
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from torch_psdca.core.precision import with_float64
from torch_psdca.core.sizes import NUMBERS_AT_ONCE
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.sizing import require_few_outputs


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
    working_bytes_an_input = 64  # While a row is read and standardised.
    least_read = 2**14  # Inputs in a block. Fewer would save a megabyte, and be far slower.
    bytes_an_encoded_input = 24  # While settings are chosen on a table's rows.

    @abstractmethod
    def estimate(self, rows: int) -> int:
        """The bytes that training takes at its peak, beyond the user's own data."""

    @abstractmethod
    def fixed_bytes(self, rows: int) -> int:
        """Those that do not depend on how the features are held."""

    def stream_length(self, rows: int) -> int | None:
        """The rows in a block if they must be streamed, or None if a copy can be kept."""
        length = self.planned_length(rows)
        return length and max(length, self.least_read // self.model.in_features)

    def planned_length(self, rows: int) -> int | None:
        """The same by the limit alone. Runs of format 4 drew their rows in such blocks."""
        self.require_room(rows)
        return None

    def further_advice(self) -> str:
        """The end of the message that refuses a run."""
        return ""

    def require_room(self, rows: int) -> None:
        require_few_outputs(self.model.out_features)
        needed = self.estimate(rows)
        self.require_bytes(rows, of_limit=needed, in_all=max(needed, self.fixed_bytes(rows)))

    def require_bytes(self, rows: int, *, of_limit: int, in_all: int) -> None:
        """The device must hold them all, and some must be within the user's limit."""
        device = workplace(self.model).device
        if in_all > capacity(device):
            needed = in_all
            bound = f"{device} has {_size(capacity(device))}"
        elif self.limit is not None and of_limit > self.limit:
            needed = of_limit
            bound = f"memory_limit is {self.limit:,.0f} bytes. Raise that"
        else:
            return
        model = self.model
        raise ValueError(
            f"{rows:,} rows of {model.in_features:,} features and {model.out_features:,} outputs "
            f"with {self.particles:,} particles need about {_size(needed)} of memory even in "
            f"chunks, but {bound}. Lower num_particles or the number of rows to need "
            f"less{self.further_advice()}"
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
