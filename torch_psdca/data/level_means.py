"""The mean target of each level, for columns with more levels than get inputs of their own.

A mean is shrunk as a random effect is. A training row gets its level's mean over the other folds,
or the model would learn to read the row's own target from it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.ranks import Ranks
from torch_psdca.data import origins
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.tables.kinds import ColumnKind
from torch_psdca.tables.levels import LevelMeans, level_keys
from torch_psdca.tables.vocabulary import MOST_LEVELS

FOLDS = 10  # More leave fewer rows out of a training row's mean, and tell more of those.


class CrossFit(NamedTuple):
    """The `means` for new rows, and `by_fold`, `[L + 1, FOLDS, J]`, those without each fold."""

    means: LevelMeans
    by_fold: Tensor

    def extended(self, rows: TrainingSet) -> Blocks:
        """The cells of these training rows, with their means at the end."""
        return rows.inputs.map_with(self._extended, origins.folds(rows, self.by_fold.shape[1]))

    def _extended(self, cells: Tensor, folds: Tensor) -> Tensor:
        means = self.by_fold[self.means.places(cells), folds[:, None]]
        return torch.cat([cells, means.flatten(1).to(cells.dtype)], 1)


def crowded_columns(rows: TrainingSet, kinds: tuple[str, ...], ranks: Ranks) -> Tensor:
    """Those with too many repeated levels for each to get an input."""
    text = [column for column, kind in enumerate(kinds) if kind == ColumnKind.TEXT]
    columns = torch.tensor(text, dtype=torch.int64, device="cpu")
    if not text:
        return columns
    counts = [len(_repeated(codes, ranks)) for codes in _codes(rows, columns)]
    return columns[torch.tensor(counts, device="cpu") > MOST_LEVELS]


def cross_fit(rows: TrainingSet, columns: Tensor, ranks: Ranks, dtype: torch.dtype) -> CrossFit:
    """Of these columns, on the rows of all ranks."""
    weights = rows.shares
    targets = rows.loss.targets.reshape(len(rows), -1)
    total_weight = ranks.sum_over_rows(weights.sum())
    deviations = targets - ranks.sum_over_rows((weights * targets).sum(0)) / total_weight
    variance = ranks.sum_over_rows((weights * deviations.square()).sum()) / total_weight
    # A row's terms are its weight, and its weighted deviations.
    terms = weights * functional.pad(deviations, (1, 0), value=1.0)
    folds = origins.folds(rows, FOLDS)

    keys = []
    means = []
    by_fold = []
    for slot, codes in zip(
        torch.arange(len(columns), device="cpu"), _codes(rows, columns), strict=True
    ):
        levels = _repeated(codes, ranks)
        sums = ranks.sum_over_rows(_sums_by_level_and_fold(levels, codes, folds, terms))
        totals = sums.sum(1, keepdim=True)
        prior_weight = _prior_weight(totals[:, 0], variance)
        keys.append(level_keys(slot, levels))
        means.append(_shrunk(totals[:, 0], prior_weight))
        by_fold.append(_shrunk(totals - sums, prior_weight))
    # No level's key is negative. With this one, rows that repeat no level still have a table.
    keys.insert(0, columns.new_full((1,), -1))
    table = functional.pad(torch.cat(means), (0, 0, 1, 1))
    fold_table = functional.pad(torch.cat(by_fold), (0, 0, 0, 0, 1, 1))
    return CrossFit(LevelMeans(columns, torch.cat(keys), table.to(dtype)), fold_table.to(dtype))


def _codes(rows: TrainingSet, columns: Tensor) -> Tensor:
    """`[columns, n]`."""
    return torch.cat([cells[:, columns] for cells in rows.inputs]).T.contiguous()


def _repeated(codes: Tensor, ranks: Ranks) -> Tensor:
    """The sorted codes that occur twice or more, on all ranks together."""
    own = codes[~codes.isnan()].long().unique(return_counts=True)
    levels, counts = map(torch.cat, zip(*ranks.row_holders(own), strict=True))
    distinct, places = levels.unique(return_inverse=True)
    repeated: Tensor = distinct[torch.zeros_like(distinct).index_add(0, places, counts) > 1]
    return repeated


def _sums_by_level_and_fold(levels: Tensor, codes: Tensor, folds: Tensor, terms: Tensor) -> Tensor:
    codes = codes.nan_to_num(-1).long()
    places = torch.searchsorted(levels, codes)
    is_known = functional.pad(levels, (0, 1), value=-2)[places] == codes
    cells = (places * FOLDS + folds)[is_known]
    sums = terms.new_zeros(len(levels) * FOLDS, terms.shape[1]).index_add(0, cells, terms[is_known])
    return sums.view(len(levels), FOLDS, terms.shape[1])


def _prior_weight(totals: Tensor, variance: Tensor) -> Tensor:
    """The variance within the levels over that between them, by the method of moments."""
    weights, sums = totals.tensor_split([1], 1)
    explained = (sums.square() / weights).sum()
    levels = len(totals)
    between = (explained - levels * variance) / (weights.sum() - levels).clamp(min=1)
    least = 1e-3 * variance
    return ((variance - between).maximum(least) / between.maximum(least)).nan_to_num(1)


def _shrunk(sums: Tensor, prior_weight: Tensor) -> Tensor:
    weights, deviations = sums.tensor_split([1], -1)
    return deviations / (weights + prior_weight)
