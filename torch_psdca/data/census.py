"""Counts the levels of a table on all its rows, and says how each column's are to be learnt."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.precision import ROUNDING
from torch_psdca.core.ranks import Ranks
from torch_psdca.data import origins
from torch_psdca.data.copies import Distinct
from torch_psdca.data.level_means import CrossFit, codes_of, cross_fit
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.tables.kinds import ColumnKind
from torch_psdca.tables.tensors import as_indices
from torch_psdca.tables.vocabulary import MOST_LEVELS

# Beside its mean, a level gets an input of its own from so many rows on. With fewer, the two
# together give away the targets of a row's fold.
FEWEST_BESIDE_MEAN = 50


class Census(NamedTuple):
    """The `columns` and `codes` of the levels that get inputs, and the crowded columns' `means`.

    Attributes:
        has_a_row_a_level: Whether a column's levels have inputs, and each a single origin.
    """

    columns: Tensor
    codes: Tensor
    means: CrossFit | None
    has_a_row_a_level: bool


class _Tally(NamedTuple):
    """For each level, in the order of their first rows: its weight, and its extreme origins."""

    codes: Tensor
    rows: Tensor
    weights: Tensor
    first_origins: Tensor
    last_origins: Tensor

    def combined(self) -> "_Tally":
        """With one entry for each code."""
        firsts, places = Distinct.among(self.codes)

        def reduced(values: Tensor, how: str) -> Tensor:
            return values[firsts].scatter_reduce(0, places, values, how, include_self=False)

        return _Tally(
            codes=self.codes[firsts],
            rows=reduced(self.rows, "sum"),
            weights=reduced(self.weights, "sum"),
            first_origins=reduced(self.first_origins, "amin"),
            last_origins=reduced(self.last_origins, "amax"),
        )


def census(rows: TrainingSet, kinds: tuple[str, ...], ranks: Ranks, dtype: torch.dtype) -> Census:
    texts = as_indices([column for column, kind in enumerate(kinds) if kind == ColumnKind.TEXT])
    columns: list[int] = []
    codes: list[int] = []
    crowded = []
    has_a_row_a_level = False
    by_column = codes_of(rows, texts) if len(texts) else ()
    for column, cells in zip(texts.tolist(), by_column, strict=True):
        tally = _tally(rows, cells, ranks)
        # One row teaches nothing about new ones, and nor does one group.
        is_shared = tally.first_origins < tally.last_origins
        has_input = is_shared
        if len(tally.codes) <= MOST_LEVELS and rows.groups is None:  # They are no identifiers.
            has_input = (tally.rows >= 2) | (tally.weights > 2 - ROUNDING)
            if has_input.any() and not is_shared.any():
                has_a_row_a_level |= int(has_input.sum()) == origins.count(rows.origins, ranks)
        elif is_shared.sum() > MOST_LEVELS:
            crowded.append(column)
            has_input = is_shared & (tally.rows >= FEWEST_BESIDE_MEAN)
        commonest = tally.weights[has_input].argsort(descending=True, stable=True)[:MOST_LEVELS]
        codes += tally.codes[has_input][commonest].tolist()
        columns += [column] * len(commonest)
    means = cross_fit(rows, as_indices(crowded), ranks, dtype) if crowded else None
    return Census(as_indices(columns), as_indices(codes), means, has_a_row_a_level)


def _tally(rows: TrainingSet, cells: Tensor, ranks: Ranks) -> _Tally:
    is_present = ~cells.isnan()
    of_rows = rows.origins[is_present]
    weights = rows.weight_unit * rows.shares[is_present, 0]
    by_row = _Tally(cells[is_present].long(), torch.ones_like(of_rows), weights, of_rows, of_rows)
    by_rank = ranks.row_holders(by_row.combined())
    return _Tally(*map(torch.cat, zip(*by_rank, strict=True))).combined()
