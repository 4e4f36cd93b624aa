"""Plans a run's memory, and refuses one that cannot fit before anything of its size exists."""

import math
import os
from dataclasses import dataclass

import torch

from torch_psdca.data.arrays import BLOCK
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import kind_of
from torch_psdca.network.sizing import snapshots

# Arrays at an epoch's peak with MALA, which takes the most. `benchmarks/memory.py` measures them.
FEATURE_ARRAYS = 7.5  # Of n × M.
CHUNK_ARRAYS = 30  # Of one chunk. The allocator holds on to many freed ones.
KERNEL_CHUNKS, FEWEST_COLUMNS = 4, 16  # The size of the transport's preconditioner, in chunks.
PARTICLE_ARRAYS = 18  # Of M × p.
INPUT_BYTES = 16  # For each of n × d: the private copy, and its rotation.
DUAL_BYTES = 200  # For each of n × K: the float64 vectors of a Newton step.

GRAM_ARRAYS, SOLVED_PARTICLE_ARRAYS = 6, 4  # With solved output weights, of M × M and of M × p.

CPU_LIMIT = 2**31  # By default. More keep larger problems at full speed.
GPU_SHARE = 0.5  # Of its memory, by default. Solved output weights take that of any device's.
MOST_KEPT = 2**36  # For those, where the memory is not known.
CPU_CHUNK, GPU_CHUNK = 2**20, 2**26  # Numbers, at most. Fewer stay cached, in more operations.


@dataclass(frozen=True)
class Budget:
    """For `particles` like the model's, with the user's `memory_limit` in bytes, or None.

    `table` is whether the sampler stores a gradient for each row and particle, as SAGALD does.
    """

    model: MeanFieldNet
    particles: int
    limit: float | None = None
    table: bool = False

    working_bytes_an_input = 64  # While a row is read, encoded and standardised.

    def estimate(self, rows: int) -> int:
        """The bytes that training takes at its peak, beyond the user's own data."""
        if self._solved:  # What grows with the rows is a few numbers each, and is not refused.
            return self._fixed(0)
        chunk = self.chunk(rows)
        numbers = FEATURE_ARRAYS * rows * self.particles if chunk is None else CHUNK_ARRAYS * chunk
        return self._fixed(rows) + self._features(numbers)

    def chunk(self, rows: int) -> int | None:
        """The particles × rows in a chunk, or None if all the features can be kept."""
        room = self._allowed() - self._fixed(rows)
        most = CPU_CHUNK if workplace(self.model).device.type != "cuda" else GPU_CHUNK
        numbers = min(most, int(room // self._features(CHUNK_ARRAYS)))
        if self.limit is None:  # The default is a preference, and no reason to crawl.
            numbers = max(numbers, CPU_CHUNK)
        numbers, whole = max(self.particles, numbers), FEATURE_ARRAYS * rows * self.particles
        return None if self._features(whole) <= room or whole <= CHUNK_ARRAYS * numbers else numbers

    def columns(self, rows: int) -> int:
        """The widest array with an entry for every row that a run in chunks may make."""
        room = KERNEL_CHUNKS * (self.chunk(rows) or 0) // rows
        return max(FEWEST_COLUMNS, min(room, self.particles // 4))

    def plan(self, rows: int) -> int | None:
        """The rows in a block if they must be streamed, or None if a copy can be kept."""
        self.require_room(rows)
        size = 8 * self.model.in_features
        if self.limit is None or not self._solved or 3 * size * rows < self._free(rows):
            return None
        return max(
            1,
            min(
                BLOCK,
                int(
                    self._free(rows) / (self.working_bytes_an_input * self.model.particles.shape[1])
                ),
            ),
        )

    def room(self, rows: int, width: int) -> tuple[bool, int, int]:
        """Whether inputs of this width can be kept, and a `Hidden`'s `numbers` and `room`."""
        size, free = self.model.particles.element_size(), self._free(rows)
        on_gpu = (device := workplace(self.model).device).type == "cuda"
        if self.limit is None:  # Making inputs and features again would take many times as long.
            free = max(free, min(GPU_SHARE * capacity(device), MOST_KEPT))
        numbers = min(GPU_CHUNK if on_gpu else 2 * CPU_CHUNK, int(free / (3 * CHUNK_ARRAYS * size)))
        return 3 * size * rows * width < free, max(numbers, self.particles), int(free / (3 * size))

    def require_room(self, rows: int) -> None:
        model, device = self.model, workplace(self.model).device
        needed, available = self.estimate(rows), capacity(device)
        if needed > min(available, self.limit or math.inf):
            bound = f"{device} has {_size(available)}"
            if needed <= available:
                bound = f"memory_limit is {self.limit:,.0f} bytes. Raise that"
            raise ValueError(
                f"{rows:,} rows of {model.in_features:,} features with {self.particles:,} "
                f"particles need about {_size(needed)} of memory even in chunks, but {bound}. "
                "Lower num_particles or the number of rows to need less"
                + (", or use SVRGLD in place of SAGALD and its table" if self.table else "")
                + ("" if self._solved else '. With neuron="relu" the rows can stay on disk')
            )

    @property
    def _solved(self) -> bool:
        return kind_of(self.model.neuron).has_output_weights

    def _allowed(self) -> float:
        device = workplace(self.model).device
        on_cpu = device.type != "cuda"
        return self.limit or (
            min(CPU_LIMIT, capacity(device)) if on_cpu else GPU_SHARE * capacity(device)
        )

    def _free(self, rows: int) -> float:
        return max(self._allowed() - self._fixed(rows), (self._allowed() - self._fixed(0)) / 4, 1)

    def _fixed(self, rows: int) -> int:
        model = self.model
        width, size = model.particles.shape[1], self.particles * model.particles.element_size()
        if self._solved:
            automatic = model.standardisation is not None
            moving = self.particles // snapshots(
                self.particles, rows, model.out_features, automatic
            )
            gram = GRAM_ARRAYS * 8 * moving**2
            return (
                SOLVED_PARTICLE_ARRAYS * width * size
                + gram
                + rows * DUAL_BYTES * model.out_features
            )
        by_row = INPUT_BYTES * model.in_features + DUAL_BYTES * model.out_features
        if self.table:
            by_row += size * (width - model.in_features * kind_of(model.neuron).closed_form)
        return PARTICLE_ARRAYS * width * size + rows * by_row

    def _features(self, numbers: float) -> int:
        outputs = 1 if kind_of(self.model.neuron).closed_form else self.model.out_features
        return int(numbers * outputs * self.model.particles.element_size())


def workplace(model: MeanFieldNet) -> torch.Tensor:
    """An empty tensor on the device and in the dtype of training. Apple's MPS has no float64."""
    like = model.particles
    return like.new_empty(0, device="cpu" if like.device.type == "mps" else like.device)


def alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.device == second.device and first.dtype == second.dtype


def capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if os.name == "posix":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
