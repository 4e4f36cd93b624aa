"""Checks the user's arrays, and brings them to one form."""

import math
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_psdca.data.blocks import Blocks
from torch_psdca.network.model import MeanFieldNet, columns_of
from torch_psdca.network.standardisation import exact_dtype
from torch_psdca.tables.tensors import as_tensor, require_finite

BLOCK = 8192  # Rows that are standardised at once. Fewer take less memory, in more operations.


def checked_labels(y: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """A CPU copy, `[n, columns]` in float64."""
    if rows != len(y):
        raise ValueError(f"x has {rows} rows, but y has {len(y)}")
    if rows == 0:
        raise ValueError("the data has no rows")
    labels = y.to("cpu").to(torch.float64, copy=True).reshape(len(y), -1).contiguous()
    require_finite(labels, "y", dtype)
    return labels


def checked_inputs(x: Blocks, model: MeanFieldNet | None, streamed: bool = False) -> Blocks:
    """CPU copies, `[rows, d]`. With no model, x keeps its form. `streamed` rows are not kept."""
    starts = [place.start for place in x.places()]
    parts = map(partial(_checked, model), x, starts)
    if streamed:
        return Blocks(x.lengths, partial(_reread, x, model, starts, list(map(_checksum, parts))))
    held = list(parts)
    if any(isinstance(part, dict) or part.shape[1:] != held[0].shape[1:] for part in held):
        return Blocks.held(held, x.lengths)  # Each batch is padded to a length of its own.
    whole = held[0] if len(held) == 1 else torch.cat(held)
    return Blocks.held(whole.split(BLOCK))


def _checked(model: MeanFieldNet | None, x: Any, first: int) -> Any:
    if isinstance(x, dict):
        return {name: _checked(None, values, first) for name, values in x.items()}
    if model is None:
        require_finite(x, "x", torch.float32, first)
        return x.to("cpu", copy=True)
    if math.prod(x.shape[1:]) != model.in_features:
        raise ValueError(
            f"x has shape {list(x.shape)}, which is {math.prod(x.shape[1:])} features a row, "
            f"but the model has in_features={model.in_features}. If layers come before the model, "
            "pass them as backbone. The rows must not differ in width"
        )
    kept = exact_dtype(x.dtype, model.particles.dtype)  # It may be made double, or take an offset.
    inputs = (
        x.to("cpu").to(kept, copy=True, memory_format=torch.contiguous_format).reshape(len(x), -1)
    )
    missing = columns_of(model).kinds is not None
    require_finite(
        inputs.nan_to_num(0, math.inf, math.inf) if missing else inputs,
        "x",
        model.particles.dtype,
        first,
    )
    return inputs


def _checksum(part: Any) -> int:
    tensors = part.values() if isinstance(part, dict) else [part]
    return sum(zlib.crc32(t.contiguous().flatten().view(torch.uint8).numpy().data) for t in tensors)


def _reread(
    x: Blocks, model: MeanFieldNet | None, starts: list[int], checksums: list[int], index: int
) -> Any:
    rows = f"rows {starts[index]:,} to {starts[index] + x.lengths[index] - 1:,}"
    kept = "The model and optimizer keep their last good state"
    try:
        part = _checked(model, x.read(index), starts[index])
    except Exception as error:
        raise RuntimeError(f"reading {rows} of the data failed: {error!r}. {kept}") from error
    if _checksum(part) != checksums[index]:
        raise RuntimeError(f"{rows} of the data have changed since they were first read. {kept}")
    return part


def sample_weights(values: Any, rows: int) -> Tensor:
    """Check `sample_weight`. The result is float64, `[n]`."""
    weights = as_tensor(values, "sample_weight").cpu().to(torch.float64, copy=True)
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"sample_weight has shape {list(weights.shape)}, but the data has {rows} rows"
        )
    require_finite(weights, "sample_weight", torch.float64)
    if len(negative := (weights < 0).nonzero()):
        raise ValueError(f"sample_weight is negative in row {int(negative[0, 0])} (counted from 0)")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row")
    return weights.flatten()


def row_indices(indices: Any, rows: int) -> Tensor:
    """Check `step(indices=...)`."""
    values = as_tensor(indices, "indices").flatten().cpu()
    if len(values) and (values.is_floating_point() or values.dtype == torch.bool):
        raise ValueError(f"indices must be integers, got {values.dtype}")
    values = values.long()
    outside = values[(values < 0) | (values >= rows)]
    if len(outside):
        raise ValueError(f"index {int(outside[0])} is out of range: the rows are 0 to {rows - 1}")
    return values
