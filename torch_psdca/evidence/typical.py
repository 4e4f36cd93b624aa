"""Made-up rows like the training rows, for `relevance`. A model holds these, and no real row.

Each column has the quantiles of the real one. A Gaussian copula orders them, so that columns go
together as the real ones do.
"""

import torch
from torch import Tensor

from torch_psdca.core.randomness import fixed_stream
from torch_psdca.data.census import Census
from torch_psdca.data.sample import evenly_spaced, part_of
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.relevance import DRAWN
from torch_psdca.solvers.automatic import TRIAL_ROWS
from torch_psdca.tables.kinds import ColumnKind


def typical_rows(sample: TrainingSet, kinds: tuple[str, ...] | None, levels: Census) -> Tensor:
    """Cells in float64, `[rows, columns]`."""
    sample = part_of(sample, evenly_spaced(len(sample), TRIAL_ROWS))
    cells = sample.inputs.whole().T.to(torch.float64, copy=True).contiguous()
    keys = cells.nan_to_num(-torch.inf)
    targets = sample.loss.base.observed(sample.loss.targets)[:, 0]
    learnt = levels.columns.tolist() + (levels.means.means.column.tolist() if levels.means else [])
    for column, kind in enumerate(kinds or ()):
        if kind == ColumnKind.TEXT:
            keys[column] = _by_mean_target(keys[column], targets)
            if column not in learnt:  # Not even the codes of identifiers belong in a model.
                cells[column] *= 0
    ordered, order = keys.sort(stable=True)

    count = DRAWN.count(1 / len(cells))
    middles = (torch.arange(count, device="cpu") + 0.5) / count
    shares_up_to = (sample.shares[:, 0] / len(sample))[order].cumsum(1)
    places = torch.searchsorted(shares_up_to, middles.expand(len(cells), -1).contiguous())
    quantiles = cells.gather(1, order.gather(1, places.clamp(max=len(sample) - 1)))

    # Equal cells share their mean rank. Blends of the rows' normal scores have their correlations.
    ranks = torch.searchsorted(ordered, keys) + torch.searchsorted(ordered, keys, right=True)
    scores = torch.special.ndtri(ranks / (2 * len(sample)))
    scores = scores - scores.mean(1, keepdim=True)
    if len(sample) > len(cells):  # As many rows as columns can have the same correlations.
        scores = torch.linalg.qr(scores.T, mode="r").R.T
    latent = scores @ torch.randn(scores.shape[1], count, generator=fixed_stream(), device="cpu")
    by_column: Tensor = quantiles.gather(1, latent.argsort(1).argsort(1))
    return by_column.T.contiguous()


def _by_mean_target(codes: Tensor, targets: Tensor) -> Tensor:
    """An order for levels, which have none of their own."""
    _, places, counts = codes.unique(return_inverse=True, return_counts=True)
    means = places.bincount(targets) / counts
    ranks: Tensor = means.argsort(stable=True).argsort()[places]
    return ranks
