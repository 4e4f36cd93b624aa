"""The memory of a run with solved output weights. Its rows come in blocks, so any number fits."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from torch_psdca.data.arrays import BLOCK
from torch_psdca.data.memory import Budget, capacity, workplace
from torch_psdca.losses import RowLoss
from torch_psdca.network.sizing import snapshots


class BlockPlan(NamedTuple):
    """Whether the inputs are kept, the two sizes of a `Hidden`, and the rows made at once."""

    holds_inputs: bool
    block_size: int
    kept_size: int
    rows_at_once: int


@dataclass(frozen=True)
class SolvedBudget(Budget):
    """What is free after the fixed arrays goes in equal parts to inputs, blocks and features."""

    gram_arrays = 6  # Float64 arrays of M × M at a step's peak.
    particle_arrays = 4  # Arrays of M × p.
    uses_of_free_memory = 3
    # Bytes of inputs and features by default, whatever the device claims to have.
    most_kept = 2**36
    # However small the limit is, blocks and kept features may have so many numbers. Fewer would
    # save a megabyte or two, and take many times as long.
    least_block = 2**16
    least_kept = 2**18

    def estimate(self, rows: int) -> int:
        """What grows with the rows is a few numbers for each, which no limit refuses."""
        return self.fixed_bytes(rows=0)

    def fixed_bytes(self, rows: int) -> int:
        gram = self.gram_arrays * torch.float64.itemsize * self._moving(rows) ** 2
        return self.particle_arrays * self.particle_bytes + gram + rows * self.dual_bytes_a_row

    def require_room_for_outputs(self, loss: RowLoss) -> None:
        """Outputs that weigh apart have a Hessian each, and its factor."""
        if loss.weighs_outputs_apart:
            moving = self._moving(len(loss))
            hessians = 2 * self.model.out_features * torch.float64.itemsize * moving**2
            self.require_bytes(len(loss), of_limit=0, in_all=hessians)

    def planned_length(self, rows: int) -> int | None:
        self.require_room(rows)
        free = self._free(rows)
        copy = rows * self.model.in_features * torch.float64.itemsize
        if self.limit is None or self.uses_of_free_memory * copy < free:
            return None
        length = int(free / (self.working_bytes_an_input * self.model.particles.shape[1]))
        return max(1, min(BLOCK, length))

    def block_plan(self, rows: int, width: int) -> BlockPlan:
        """For inputs of this width."""
        device = workplace(self.model).device
        free = self._free(rows)
        if self.limit is None:  # Making inputs and features again would take many times as long.
            free = max(free, min(self.device_share * capacity(device), self.most_kept))
        numbers = int(free / (self.uses_of_free_memory * self.model.particles.element_size()))
        largest = self.largest_chunk if device.type == "cuda" else 2 * self.largest_chunk
        block_size = max(min(largest, numbers // self.chunk_arrays), self.least_block)
        kept_size = max(numbers, self.least_kept)
        return BlockPlan(
            holds_inputs=rows * width < numbers,
            block_size=max(block_size, self.particles),
            kept_size=kept_size,
            rows_at_once=max(kept_size // (2 * width), 1),
        )

    def _moving(self, rows: int) -> int:
        is_automatic = self.model.standardisation is not None
        outputs = self.model.out_features
        return self.particles // snapshots(self.particles, rows, outputs, is_automatic)

    def _free(self, rows: int) -> float:
        """However many rows there are, a quarter of what the particles leave stays free."""
        without_rows = self.allowed_bytes - self.fixed_bytes(rows=0)
        return max(self.allowed_bytes - self.fixed_bytes(rows), without_rows / 4, 1)
