"""A user's starts and data, in the form that the chains take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torch_psdca.arguments import count
from torch_psdca.tables.tensors import as_tensor, require_aligned, require_finite

CHAINS = 4  # By default. That is enough for R-hat.


@dataclass(frozen=True)
class Layout:
    """The `shapes` of θ's parts by name. A θ that is one tensor has one part, named None."""

    shapes: dict[Any, torch.Size]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    def shaped(self, flat: Tensor) -> Any:
        """From `[..., p]` to the user's form."""
        leading = flat.shape[:-1]
        if None in self.shapes:
            return flat.reshape((*leading, *self.shapes[None]))
        pieces = zip(self.shapes.items(), flat.split(self.sizes, dim=-1), strict=True)
        return {name: piece.reshape((*leading, *shape)) for (name, shape), piece in pieces}


def flat_starts(initial: Any, chains: int | None) -> tuple[Tensor, Layout]:
    """The starts as `[chains, p]`, and the way back to the user's form."""
    lists_starts = isinstance(initial, (list, tuple)) and not all(
        isinstance(entry, (int, float)) for entry in initial
    )
    starts = list(initial) if lists_starts else [initial]
    if chains is None:
        chains = len(starts) if lists_starts else CHAINS
    chains = count("chains", chains)
    if lists_starts and chains != len(starts):
        raise ValueError(f"initial lists {len(starts)} starts, but chains={chains}")

    given = [start if isinstance(start, Mapping) else {None: start} for start in starts]
    tensors = [{name: as_tensor(part, "initial") for name, part in one.items()} for one in given]
    layouts = [Layout({name: part.shape for name, part in one.items()}) for one in tensors]
    layout = layouts[0]
    if any(other != layout for other in layouts):
        raise ValueError("the starts in initial differ in their names or shapes")
    if not sum(layout.sizes):
        raise ValueError("initial has no parameters")

    # Python's own numbers arrive as float64, and must not decide for the tensors beside them.
    typed = [part for name, part in tensors[0].items() if hasattr(given[0][name], "dtype")]
    floats = [part.dtype for part in typed if part.is_floating_point()]
    dtype = reduce(torch.promote_types, floats or [torch.get_default_dtype()], torch.float32)
    devices = [part.device for part in tensors[0].values()]
    device = next((device for device in devices if device.type != "cpu"), devices[0])
    flat = [
        torch.cat([one[name].to(device, dtype).flatten() for name in layout.shapes])
        for one in tensors
    ]
    return torch.stack(flat).expand(chains, -1).clone(), layout


def data_columns(data: Any, like: Tensor) -> tuple[Tensor, ...]:
    """Copies on `like`'s device and in its dtype. Whole numbers stay so, as they may be indices."""
    if isinstance(data, tuple):
        named = {f"data[{index}]": values for index, values in enumerate(data)}
    else:
        named = {"data": data}
    require_aligned(**named)
    columns = tuple(_column(values, name, like) for name, values in named.items())
    lengths = [len(column) for column in columns]
    if len(set(lengths)) != 1:
        raise ValueError(f"the arrays in data differ in length: {lengths}")
    return columns


def _column(values: Any, name: str, like: Tensor) -> Tensor:
    column = as_tensor(values, name)
    if column.ndim == 0 or len(column) == 0:
        raise ValueError(f"{name} has no rows")
    dtype = like.dtype if column.is_floating_point() else column.dtype
    if like.is_cpu:  # Before the cast, since the device that it leaves may have no float64.
        column = column.cpu()
    column = column.to(like.device, dtype, copy=True)
    require_finite(column, name, dtype)
    return column
