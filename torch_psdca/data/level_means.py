"""What each level adds to the target, for columns with more levels than get inputs of their own.

These means are crossed random effects: each is shrunk, and allows for those of the other columns. A
training row gets them from the other folds, or the model would learn to read its target from them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.ranks import Ranks
from torch_psdca.data import origins
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.sample import sampled
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.tables.levels import LevelMeans, level_keys

FOLDS = 10  # More leave fewer rows out of a training row's mean, and tell more of those.
SWEEPS = 3  # Over the columns, for each fit. More tell apart columns whose levels go together.
ROUNDS = 6  # Of MacKay's update, for how far to shrink.
FIRST_PRIOR_WEIGHT = 3.0  # The rows that a level's prior is worth, before that update.
PRIOR_WEIGHTS = (1e-3, 1e3)  # The least and the most after it.
# The other columns are cut into up to so many bins, on so many rows. What those add to the target
# would be noise in the means. With over so many columns, taking it out costs more than it gains.
BINS = 32
BINNED_ROWS = 2000
MOST_BINNED = 64


class CrossFit(NamedTuple):
    """The `means` for new rows, and `by_fold`, `[L + 1, FOLDS, J]`, those without each fold."""

    means: LevelMeans
    by_fold: Tensor

    def extended(self, rows: TrainingSet) -> Blocks:
        """The cells of these training rows, with their means at the end."""
        folds = origins.folds(rows.origins, self.by_fold.shape[1])
        return rows.inputs.map_with(self._extended, folds)

    def _extended(self, cells: Tensor, folds: Tensor) -> Tensor:
        means = self.by_fold[self.means.places(cells), folds[:, None]]
        return torch.cat([cells, means.flatten(1).to(cells.dtype)], 1)


class _Factor(NamedTuple):
    """A column's sorted `levels` on all ranks, and the `places` of this rank's rows among them."""

    levels: Tensor
    places: Tensor

    @staticmethod
    def of(codes: Tensor, ranks: Ranks) -> "_Factor":
        """A missing cell counts as a level, with the code −1."""
        own, places = codes.nan_to_num(-1).long().unique(return_inverse=True)
        levels = torch.cat(ranks.row_holders(own)).unique()
        return _Factor(levels, torch.searchsorted(levels, own)[places])

    def by_row(self, effects: Tensor) -> Tensor:
        return effects.gather(1, self.places.long().expand(len(effects), -1))

    def sums(self, values: Tensor, ranks: Ranks) -> Tensor:
        """From `[J, n]` to `[J, levels]`."""
        zeros = values.new_zeros(len(values), len(self.levels))
        return ranks.sum_over_rows(
            zeros.scatter_add_(1, self.places.long().expand_as(values), values)
        )


class _Backfit:
    """Gauss–Seidel on the effects, `[J, levels]` for each factor, from effects of 0."""

    def __init__(
        self, factors: list[_Factor], deviations: Tensor, weights: Tensor, ranks: Ranks
    ) -> None:
        self._factors = factors
        self._weights = weights
        self._ranks = ranks
        self._residuals = deviations.clone()
        self._totals = [factor.sums(weights, ranks) for factor in factors]
        self.effects = [deviations.new_zeros(len(deviations), len(one.levels)) for one in factors]

    def sweep(self, prior_weights: Tensor) -> None:
        parts = zip(self._factors, self.effects, self._totals, prior_weights, strict=True)
        for factor, effects, totals, prior_weight in parts:
            pulls = factor.sums(self._weights * self._residuals, self._ranks)
            change = (pulls - prior_weight * effects) / (totals + prior_weight)
            effects += change
            self._residuals -= factor.by_row(change)

    def likelier(self, prior_weights: Tensor) -> Tensor:
        """For each factor the noise's variance over its effects', in effective dimensions."""
        pairs = zip(self._totals, prior_weights, strict=True)
        dimensions = torch.stack([(totals / (totals + weight)).sum() for totals, weight in pairs])
        variances = torch.stack([effects.square().sum() for effects in self.effects]) / dimensions
        misfit = self._ranks.sum_over_rows((self._weights * self._residuals.square()).sum())
        noise = misfit / (self._totals[0].sum() - dimensions.sum()).clamp(min=1)
        return (noise / variances).nan_to_num(1).clamp(*PRIOR_WEIGHTS)


def cross_fit(rows: TrainingSet, columns: Tensor, ranks: Ranks, dtype: torch.dtype) -> CrossFit:
    """Of these columns, on the rows of all ranks."""
    factors = [_Factor.of(codes, ranks) for codes in codes_of(rows, columns)]
    weights = rows.shares.T
    total_weight = ranks.sum_over_rows(weights.sum())
    targets = rows.loss.base.observed(rows.loss.targets).T.contiguous()
    mean = ranks.sum_over_rows((weights * targets).sum(1, keepdim=True)) / total_weight
    deviations = targets - mean
    if rows.originals is not None:  # A row's copies tell no more than it does.
        weights = weights * (origins.count(rows.originals, ranks) / total_weight)

    others = _binned_others(rows, columns, ranks)
    prior_weights = weights.new_full((len(others) + len(factors),), FIRST_PRIOR_WEIGHT)
    search = _Backfit(others + factors, deviations, weights, ranks)
    for _ in range(ROUNDS):
        search.sweep(prior_weights)
        prior_weights = search.likelier(prior_weights)
    for factor, effects in zip(others, search.effects, strict=False):
        deviations = deviations - factor.by_row(effects)
    prior_weights = prior_weights[len(others) :]

    slots = torch.arange(len(factors), device="cpu")
    keys = [level_keys(slot, factor.levels) for slot, factor in zip(slots, factors, strict=True)]
    is_level = torch.cat([factor.levels for factor in factors]) >= 0

    def table(row_weights: Tensor) -> Tensor:
        """With a first row for a key that no cell has, so that it is never empty, and a last."""
        fit = _Backfit(factors, deviations, row_weights, ranks)
        for _ in range(SWEEPS if len(factors) > 1 else 1):
            fit.sweep(prior_weights)
        return functional.pad(torch.cat(fit.effects, 1).T[is_level], (0, 0, 1, 1)).to(dtype)

    folds = origins.folds(rows.origins, FOLDS)
    by_fold = torch.stack([table(weights * (folds != fold)) for fold in range(FOLDS)], 1)
    all_keys = functional.pad(torch.cat(keys)[is_level], (1, 0), value=-1)
    return CrossFit(LevelMeans(columns, all_keys, table(weights)), by_fold)


def _binned_others(rows: TrainingSet, columns: Tensor, ranks: Ranks) -> list[_Factor]:
    """The table's other columns, each as a factor."""
    width = next(iter(rows.inputs)).shape[1]
    others = [column for column in range(width) if column not in columns]
    if not 0 < len(others) <= MOST_BINNED:
        return []

    def numbers(cells: Tensor) -> Tensor:
        """`[columns, n]`, with gaps in a bin of their own."""
        return cells[:, others].T.double().nan_to_num(-math.inf).contiguous()

    own_sample = numbers(rows.inputs.where(sampled(rows, BINNED_ROWS, ranks)).whole())
    ordered = torch.cat(ranks.row_holders(own_sample), 1).sort().values
    edges = ordered[:, torch.arange(BINS, device="cpu") * ordered.shape[1] // BINS].contiguous()
    bins = torch.cat([torch.searchsorted(edges, numbers(cells)).byte() for cells in rows.inputs], 1)
    return [_Factor(torch.arange(BINS + 1, device="cpu"), places) for places in bins]


def codes_of(rows: TrainingSet, columns: Tensor) -> Tensor:
    """`[columns, n]`."""
    return torch.cat([cells[:, columns] for cells in rows.inputs]).T.contiguous()
