"""The maps between a user's units and the standardised problem's, for `scale="auto"`."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_psdca.core.precision import Precise, with_float64
from torch_psdca.core.sparse import Inputs, SparseRows
from torch_psdca.network.stand_ins import WithStandIns
from torch_psdca.tables.differences import MOST_TERMS, columns_in, with_differences
from torch_psdca.tables.encoding import FLOATS, INDICES, Encoding
from torch_psdca.tables.levels import LevelMeans
from torch_psdca.tables.lookups import Lookups

BLUR = 1e-3  # Rounding by this share of a spread loses digits that count.


class Standardisation(Precise, WithStandIns):
    """It changes nothing until an optimizer has filled it.

    Attributes:
        encoding: Gives the d inputs from a table's cells, or is None if they are the inputs.
        differences: Without an encoding, the terms of those that replace some inputs, or None.
        input_centre: `[2, d]`, to be summed. Two parts hold an offset too large for one float32.
        input_bound: `[d]`. An outlier counts as this far from the centre.
        input_factor: `[d]`. It is 0 for a column that never varied.
        input_spread: `[d]`, that of the standardised inputs.
        intercept: `[K]`, of the standardised outputs. Only solved output weights have one.
        output_rest: `[K]`, a second part of `output_centre`, or None. With it outputs are float64.
        target_bound: `[K]`. Huber's loss pulls towards a standardised outlier only this far.
        output_weight: `[K]`, a factor on each output's loss.
        deviation: The prior's deviation that the model's scale suits, or 0 before it is filled.
        easing: The factor on the evidence's ridge that held-out rows chose.
        typical: Made-up rows like the training rows, or None. They are the bits of float64 cells,
            in integers, so that a change of dtype keeps their digits.
    """

    encoding: Encoding | None
    differences: Tensor | None
    input_centre: Tensor
    input_bound: Tensor
    input_factor: Tensor
    input_spread: Tensor
    intercept: Tensor
    output_centre: Tensor
    output_rest: Tensor | None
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
        self._register_format_5()

    @staticmethod
    def of(state: Mapping[str, Tensor]) -> "Standardisation":
        """From a `state_dict` of any release."""
        like = state["input_factor"]
        maps = Standardisation(len(like), len(state["output_centre"]), like)
        state = {name: values for name, values in state.items() if values.numel()}
        encoding = _own_buffers(state, "encoding")
        if encoding:
            means = _own_buffers(state, "encoding.means")
            maps.encoding = Encoding(like, LevelMeans(**means) if means else None, **encoding)
        if "typical" in state:
            maps.typical = state["typical"].clone()
        maps.load_state_dict(maps.state_dict() | state)
        return maps

    def await_encoding(self) -> None:
        """Hold an empty buffer for each that a table may bring, so that all have names."""
        nothing = self.input_factor.new_empty(0)
        self.encoding = Encoding(nothing, LevelMeans(nothing, nothing, nothing))
        for name in (*INDICES, *FLOATS, "centre", "ceiling", "recent", "differences"):
            self.encoding.register_buffer(name, nothing.clone())

    @property
    def is_filled(self) -> bool:
        return not self.deviation.is_meta and bool(self.deviation)

    @property
    def awaits_encoding(self) -> bool:
        return self.encoding is not None and self.encoding.centre.ndim == 1

    def inputs(self, rows: Inputs) -> Inputs:
        is_on_mps = self.input_factor.device.type == "mps"
        has_stayed_for_float64 = is_on_mps and rows.device.type != "mps"
        if has_stayed_for_float64:
            return copy.deepcopy(self).cpu().inputs(rows).to(self.input_factor)
        rows = rows.to(exact_dtype(rows.dtype, self.input_factor.dtype))
        if isinstance(rows, SparseRows):
            if self.keeps_sparse():
                return self._sparse_inputs(rows)
            rows = rows.to_dense()
        if self.encoding is not None:
            return self.standardised(self.encoding(rows))
        if self.differences is not None:
            rows = with_differences(rows, rows, self.differences)
        return self.standardised(rows)

    def standardised(self, encoded: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """Of these `columns` alone."""
        centre = self.input_centre[:, columns]
        bound = self.input_bound[columns]
        offsets = (encoded - centre[0]).sub_(centre[1])
        return offsets.clamp_(-bound, bound).mul_(self.input_factor[columns])

    def keeps_sparse(self) -> bool:
        """Whether most columns are only scaled."""
        is_plain = self.encoding is None and self.differences is None
        return is_plain and 2 * len(self._shifted()) < len(self.input_factor)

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
        deviations = self.output_spread * standard
        if self.output_rest is None:
            return self.output_centre + deviations
        centre = self.exact_output_centre()
        return centre + deviations.to(centre.device)

    def exact_output_centre(self) -> Tensor:
        """In float64."""
        device = with_float64(self.output_centre.device)
        coarse = self.output_centre.to(device).double()
        return coarse if self.output_rest is None else coarse + self.output_rest.to(device)

    def targets(self, raw: Tensor) -> Tensor:
        """The inverse of `outputs`. A target that never varied is only centred."""
        centre = self.output_centre if self.output_rest is None else self.exact_output_centre()
        return (raw - centre) / self.output_spread.where(self.output_spread > 0, 1).to(raw.device)

    def blurred_columns(self, dtype: torch.dtype, share: float = BLUR) -> list[int]:
        """Those whose cells this dtype would round by more than a `share` of their spread."""
        maps = self if self.input_factor.is_cpu else copy.deepcopy(self).cpu()
        encoding = maps.encoding
        if encoding is None:
            sizes = maps.input_centre[0].abs()
            spreads = maps.input_spread / maps.input_factor
        else:
            sizes = encoding.centre[0].abs()
            spreads = (1 / encoding.factor).nan_to_num(posinf=math.nan)
        limits = torch.finfo(dtype)
        is_blurred = (limits.eps * sizes > share * spreads) | (sizes + 3 * spreads > limits.max)
        columns = maps.owners()[: len(sizes)]
        blurred = set(columns[is_blurred].tolist())
        differences = maps.differences if encoding is None else encoding.differences
        if differences is not None:
            blurred |= columns_in(differences, columns)
        if maps.typical is not None:  # Cells that came in such a dtype have no more to lose.
            cells = maps.typical.view(torch.float64).nan_to_num()
            blurred &= set((cells.to(dtype) != cells).any(0).nonzero()[:, 0].tolist())
        return sorted(blurred)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "easing" not in self._buffers:
            self._register_format_4()
        if "typical" not in self._buffers:
            self._register_format_5()

    # Whatever the data was, a `state_dict` has `output_rest` and `differences`, in one size.
    # `torch.distributed.checkpoint` loads only what the receiving model has room and names for.

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._save_to_state_dict(state, prefix, *others)
        shapes = {"output_rest": self.output_centre.shape, "differences": (MOST_TERMS, 3)}
        for name, shape in shapes.items():
            padded = self.output_centre.new_full(shape, math.inf)
            if prefix + name in state:
                padded[: len(state[prefix + name])] = state[prefix + name]
            state[prefix + name] = padded

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for name in ("output_rest", "differences"):
            padded = state.pop(prefix + name, self.output_centre[:0])
            used = padded[padded.isfinite()].view(-1, *padded.shape[1:]).to(self.output_centre)
            setattr(self, name, used if len(used) else None)
            if len(used):
                state[prefix + name] = used
        super()._load_from_state_dict(state, prefix, *others)

    def _stand_ins(self) -> dict[str, Tensor]:
        names = ["output_rest", "differences"]
        if not self.is_filled:
            names.append("typical")
        absent = [name for name in names if getattr(self, name) is None]
        return {name: self.output_centre.new_empty(0) for name in absent}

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

    def _register_format_5(self) -> None:
        self.register_buffer("typical", None)
        self.register_buffer("output_rest", None)
        self.register_buffer("differences", None)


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
