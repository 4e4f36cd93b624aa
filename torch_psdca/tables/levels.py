"""Finds a table's levels among many, and gives each the mean of its targets."""

import torch
from torch import Tensor, nn

CODE_BITS = 48  # Of a text's hash. Float64 holds them exactly.


def level_keys(slots: Tensor, codes: Tensor, code_bits: int = CODE_BITS) -> Tensor:
    """One number for a level's code and its column's slot. A missing cell gets no level's."""
    codes_a_slot = 1 << code_bits  # It is an argument, since TorchScript reads no global.
    return slots * codes_a_slot + codes.long().masked_fill(codes.isnan(), -(1 << 62))


def places_among(sorted_keys: Tensor, keys: Tensor) -> Tensor:
    """Where each key stands, or one past the end if it does not."""
    count = len(sorted_keys)
    places = _searched(sorted_keys, keys)
    return places.masked_fill(sorted_keys[places] != keys, count)


def _searched(sorted_keys: Tensor, keys: Tensor) -> Tensor:
    # TorchScript skips a branch only under this very test.
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_exporting():
            return _bisected(sorted_keys, keys)
    return torch.searchsorted(sorted_keys, keys.contiguous()).clamp(max=len(sorted_keys) - 1)


def _bisected(sorted_keys: Tensor, keys: Tensor) -> Tensor:
    """The last place that holds no larger key. ONNX has no search of its own."""
    count = len(sorted_keys)
    places = torch.zeros_like(keys)
    for bit in reversed(range(count.bit_length())):
        further = (places + 2**bit).clamp(max=count - 1)
        places = further.where(sorted_keys[further] <= keys, places)
    return places


class LevelMeans(nn.Module):
    """Maps cells to how far their levels' targets lie from the mean, `[n, T·J]`.

    Attributes:
        column: The T columns of text that it reads.
        key: Sorted, for each of the L levels.
        mean: `[L + 1, J]`, for J numbers in a target. The last row is 0, for any other level.
    """

    column: Tensor
    key: Tensor
    mean: Tensor

    def __init__(self, column: Tensor, key: Tensor, mean: Tensor) -> None:
        super().__init__()
        self.register_buffer("column", column.clone())
        self.register_buffer("key", key.clone())
        self.register_buffer("mean", mean.clone())

    def places(self, cells: Tensor) -> Tensor:
        """Each cell's row of `mean`, `[n, T]`."""
        slots = torch.arange(len(self.column), device=cells.device)
        return places_among(self.key, level_keys(slots, cells[:, self.column]))

    def forward(self, cells: Tensor) -> Tensor:
        return self.mean[self.places(cells)].flatten(1)

    def columns(self) -> Tensor:
        """The table's column for each output."""
        return self.column.repeat_interleave(self.mean.shape[1])
