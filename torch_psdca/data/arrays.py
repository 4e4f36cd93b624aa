"""Checks the user's arrays, and brings them to one form."""

import math
import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_psdca.core.sizes import at_once
from torch_psdca.core.sparse import FEWEST_SPARSE, Inputs, SparseRows, dense, joined
from torch_psdca.data.blocks import Blocks, tensors_of
from torch_psdca.network.model import MeanFieldNet, columns_of
from torch_psdca.network.neurons import kind_of
from torch_psdca.network.standardisation import exact_dtype
from torch_psdca.tables.frames import column_of, is_frame, table_of
from torch_psdca.tables.tensors import as_tensor, require_finite
from torch_psdca.tables.vocabulary import Vocabulary

BLOCK = 8192  # So many rows are standardised at once. Fewer take less memory, in more operations.


def checked_labels(y: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """A CPU copy, `[n, columns]` in float64."""
    if rows != len(y):
        raise ValueError(f"x has {rows} rows, but y has {len(y)}")
    if rows == 0:
        raise ValueError("the data has no rows")
    labels = y.to("cpu").to(torch.float64, copy=True).reshape(len(y), -1).contiguous()
    require_finite(labels, "y", dtype)
    return labels


def checked_inputs(x: Blocks, model: MeanFieldNet | None, is_streamed: bool = False) -> Blocks:
    """CPU copies, `[rows, d]`. With no model, x keeps its form. Streamed rows are not kept."""
    if not is_streamed and x.is_sparse:
        return _checked_sparse(x.whole(), model)
    starts = [place.start for place in x.places()]
    parts = map(partial(_checked, model), x, starts)
    if is_streamed:
        checksums = [_checksum(part) for part in parts]
        return Blocks(x.lengths, partial(_reread, x, model, starts, checksums))
    held = list(parts)
    if any(isinstance(part, dict) or part.shape[1:] != held[0].shape[1:] for part in held):
        return Blocks.held(held, x.lengths)  # Each batch is padded to a length of its own.
    return Blocks.held(joined(held).split(BLOCK))


def _checked(model: MeanFieldNet | None, x: Any, first: int) -> Any:
    if isinstance(x, dict):
        return {name: _checked(None, values, first) for name, values in x.items()}
    if model is None:
        require_finite(x, "x", torch.float32, first)
        return x.to("cpu", copy=True)
    _require_width(x, model)
    # The model may be made double later, or take off an offset, so no digit is dropped yet.
    dtype = exact_dtype(x.dtype, model.particles.dtype)
    copy = x.to("cpu").to(dtype, copy=True, memory_format=torch.contiguous_format)
    inputs = copy.reshape(len(x), -1)
    may_be_missing = columns_of(model).kinds is not None
    present = inputs.nan_to_num(0, math.inf, math.inf) if may_be_missing else inputs
    require_finite(present, "x", model.particles.dtype, first)
    return inputs


def _checked_sparse(x: SparseRows, model: MeanFieldNet | None) -> Blocks:
    """They are kept sparse. Where training needs them dense, a block is made so as it is read."""
    x = x.to("cpu")
    if model is None:
        require_finite(x, "x", torch.float32)
        return Blocks.held(x.split(at_once(x.width))).map(dense)
    _require_width(x, model)
    x = replace(x, values=x.values.to(exact_dtype(x.dtype, model.particles.dtype), copy=True))
    is_encoded = columns_of(model).kinds is not None
    present = replace(x, values=x.values.nan_to_num(0, math.inf, math.inf)) if is_encoded else x
    require_finite(present, "x", model.particles.dtype)
    neuron = kind_of(model.neuron)
    takes_sparse = neuron.closed_form and neuron.has_output_weights and not is_encoded
    if takes_sparse and min(x.shape) >= FEWEST_SPARSE:
        return Blocks.held([x])
    return Blocks.held(x.split(min(BLOCK, at_once(x.width)))).map(dense)


def _require_width(x: Inputs, model: MeanFieldNet) -> None:
    if math.prod(x.shape[1:]) != model.in_features:
        raise ValueError(
            f"x has shape {list(x.shape)}, which is {math.prod(x.shape[1:])} features a row, "
            f"but the model has in_features={model.in_features}. If layers come before the model, "
            "pass them as backbone. The rows must not differ in width"
        )


def _checksum(block: Any) -> int:
    as_bytes = (values.contiguous().flatten().view(torch.uint8) for values in tensors_of(block))
    return sum(zlib.crc32(values.numpy().data) for values in as_bytes)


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
    negative = (weights < 0).nonzero()
    if len(negative):
        raise ValueError(f"sample_weight is negative in row {int(negative[0, 0])} (counted from 0)")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row")
    return weights.flatten()


def group_keys(values: Any, rows: int) -> Tensor:
    """Check `groups`. The result is an int64 for each row, which only its label decides."""
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise ValueError(f"groups needs a label for each row, such as a column, got {values!r}")
    if len(values) != rows:
        raise ValueError(f"groups has {len(values)} labels, but the data has {rows} rows")
    if isinstance(values, Tensor):
        values = values.cpu()
    if is_frame(values) or getattr(values, "ndim", 1) == 2:
        column, *others = table_of(values).columns
        if others:
            raise ValueError(f"groups needs one label a row, but has {1 + len(others)} columns")
    else:
        column = column_of(values, "groups")
    codes = torch.from_numpy(Vocabulary(levels=()).codes(column))
    missing = codes.isnan().nonzero()
    if len(missing):
        raise ValueError(f"groups has no label in row {int(missing[0])} (counted from 0)")
    return codes.long()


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
