"""Rows that come some at a time, so that they need never be in memory all at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Blocks:
    """`read` maps a block's number to its rows: a tensor, or a backbone's keyword arguments."""

    lengths: Sequence[int]
    read: Callable[[int], Any]

    @staticmethod
    def held(parts: Sequence[Any], lengths: Sequence[int] | None = None) -> "Blocks":
        return Blocks(lengths or [len(part) for part in parts], list(parts).__getitem__)

    def __len__(self) -> int:
        return sum(self.lengths)

    def __iter__(self) -> Iterator[Any]:
        return (self.read(index) for index, length in enumerate(self.lengths) if length)

    def places(self) -> list[slice]:
        """Of each block that iterating gives, among all the rows."""
        ends = pairwise(accumulate(self.lengths, initial=0))
        return [slice(start, stop) for start, stop in ends if stop > start]

    def map(self, function: Callable[[Any], Any]) -> "Blocks":
        return Blocks(self.lengths, partial(_mapped, function, self.read))

    def where(self, kept: Tensor) -> "Blocks":
        masks = kept.split(list(self.lengths))
        return Blocks([int(mask.sum()) for mask in masks], partial(_masked, masks, self.read))

    def whole(self) -> Tensor:
        parts = list(self)
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def tensors_of(block: Any) -> list[Tensor]:
    return list(block.values()) if isinstance(block, dict) else [block]


def rows_of(block: Any, rows: Tensor | slice) -> Any:
    if isinstance(block, dict):
        return {name: values[rows] for name, values in block.items()}
    return block[rows]


# These two are not closures, so that blocks can be pickled with their optimizer.


def _mapped(function: Callable[[Any], Any], read: Callable[[int], Any], index: int) -> Any:
    return function(read(index))


def _masked(masks: Sequence[Tensor], read: Callable[[int], Any], index: int) -> Any:
    return rows_of(read(index), masks[index])
