"""The maps between a user's units and the standardised problem's, for `scale="auto"`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_psdca.core.sparse import Inputs, SparseRows
from torch_psdca.tables.encoding import Encoding
from torch_psdca.tables.levels import LevelMeans
from torch_psdca.tables.lookups import Lookups


class Standardisation(nn.Module):
    """It changes nothing until an optimizer has filled it.

    Attributes:
        encoding: Gives the d inputs from a table's cells, or is None if they are the inputs.
        input_centre: `[2, d]`, to be summed. Two parts hold an offset too large for one float32.
        input_bound: `[d]`. An outlier counts as this far from the centre.
        input_factor: `[d]`. It is 0 for a column that never varied.
        input_spread: `[d]`, that of the standardised inputs.
        intercept: `[K]`, of the standardised outputs. Only solved output weights have one.
        target_bound: `[K]`. Huber's loss pulls towards a standardised outlier only this far.
        output_weight: `[K]`, a factor on each output's loss.
        deviation: The prior's deviation that the model's scale suits, or 0 before it is filled.
        easing: The factor on the evidence's ridge that held-out rows chose.
        typical: Made-up rows like the training rows, or None. They are the bits of float64 cells,
            in integers, so that a change of dtype keeps their digits.
    """

    encoding: Encoding | None
    input_centre: Tensor
    input_bound: Tensor
    input_factor: Tensor
    input_spread: Tensor
    intercept: Tensor
    output_centre: Tensor
    output_spread: Tensor
    target_bound: Tensor
    output_weight: Tensor
    deviation: Tensor
    easing: Tensor
    typical: Tensor | None

    def __init__(self, in_features: int, out_features: int, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("input_centre", like.new_zeros(2, in_features))
        self.register_buffer("input_factor", like.new_ones(in_features))
        self.register_buffer("output_centre", like.new_zeros(out_features))
        self.register_buffer("output_spread", like.new_ones(out_features))
        self.register_buffer("deviation", like.new_zeros(()))
        self._register_format_4()
        self.register_buffer("typical", None)

    @staticmethod
    def of(state: Mapping[str, Tensor]) -> "Standardisation":
        """From a `state_dict` of any release."""
        like = state["input_factor"]
        maps = Standardisation(len(like), len(state["output_centre"]), like)
        encoding = _own_buffers(state, "encoding")
        means = _own_buffers(state, "encoding.means")
        if encoding:
            maps.encoding = Encoding(LevelMeans(**means) if means else None, **encoding)
        if "typical" in state:
            maps.typical = state["typical"].clone()
        maps.load_state_dict(maps.state_dict() | dict(state))
        return maps

    def inputs(self, rows: Inputs) -> Inputs:
        rows = rows.to(exact_dtype(rows.dtype, self.input_factor.dtype))
        if isinstance(rows, SparseRows):
            if self.keeps_sparse():
                return self._sparse_inputs(rows)
            rows = rows.to_dense()
        return self.standardised(rows if self.encoding is None else self.encoding(rows))

    def standardised(self, encoded: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """Of these `columns` alone."""
        centre = self.input_centre[:, columns]
        bound = self.input_bound[columns]
        offsets = (encoded - centre[0]).sub_(centre[1])
        return offsets.clamp_(-bound, bound).mul_(self.input_factor[columns])

    def keeps_sparse(self) -> bool:
        """Whether most columns are only scaled."""
        return self.encoding is None and 2 * len(self._shifted()) < len(self.input_factor)

    def lookups(self, matrix: Tensor, table_dtype: torch.dtype | None = None) -> Lookups:
        """From extended cells to their standardised inputs, with a last 1, times the `matrix`."""
        assert self.encoding is not None, "only encoded inputs are lookups. They have no bounds"
        scaled = self.input_factor[:, None].double() * matrix[:-1]
        offset = matrix[-1] - self.input_centre.double().sum(0) @ scaled
        dtype = table_dtype or matrix.dtype
        return Lookups(self.encoding, scaled.to(matrix), offset.to(matrix), dtype)

    def owners(self) -> Tensor:
        """The column that each input comes from."""
        if self.encoding is not None:
            return self.encoding.columns()
        return torch.arange(len(self.input_factor), device=self.input_factor.device)

    def outputs(self, standard: Tensor) -> Tensor:
        return self.output_centre + self.output_spread * standard

    def targets(self, raw: Tensor) -> Tensor:
        """The inverse of `outputs`. A target that never varied is only centred."""
        return (raw - self.output_centre) / self.output_spread.where(self.output_spread > 0, 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "easing" not in self._buffers:
            self._register_format_4()
        if "typical" not in self._buffers:
            self.register_buffer("typical", None)

    def _shifted(self) -> Tensor:
        """The columns that are centred or bounded."""
        return (self.input_centre.any(0) | self.input_bound.isfinite()).nonzero()[:, 0]

    def _sparse_inputs(self, rows: SparseRows) -> SparseRows:
        shifted = self._shifted()
        others = rows.scaled(self.input_factor.index_fill(0, shifted, 0))
        if not len(shifted):
            return others
        return others.plus(self.standardised(rows.dense_columns(shifted), shifted), shifted)

    def _register_format_4(self) -> None:
        """The buffers that format 3 lacked, with values that change nothing."""
        inputs = torch.ones_like(self.input_factor)
        outputs = torch.ones_like(self.output_centre)
        self.register_buffer("input_bound", math.inf * inputs)
        self.register_buffer("input_spread", 2 / math.sqrt(max(len(inputs), 1)) * inputs)
        self.register_buffer("intercept", 0 * outputs)
        self.register_buffer("target_bound", math.inf * outputs)
        self.register_buffer("output_weight", outputs)
        self.register_buffer("easing", outputs.new_ones(()))
        self.register_module("encoding", None)


def _own_buffers(state: Mapping[str, Tensor], module: str) -> dict[str, Tensor]:
    paths = {name: name.rpartition(".") for name in state}
    return {own: state[name] for name, (parent, _, own) in paths.items() if parent == module}


def two_parts(centre: Tensor) -> Tensor:
    """A float64 centre as one that float32 holds exactly, and the rest."""
    coarse = centre.float().double()
    return torch.stack([coarse, centre - coarse])


def exact_dtype(given: torch.dtype, least: torch.dtype) -> torch.dtype:
    """A float that loses none of `given`'s digits, as float32 would a timestamp's."""
    if given in (torch.int32, torch.int64, torch.uint32, torch.uint64):
        return torch.float64
    return torch.promote_types(given, least)
