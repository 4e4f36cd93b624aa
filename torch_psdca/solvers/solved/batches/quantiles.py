"""What a quantile loss needs on mini-batches. Any other passes through unchanged."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.losses.quantile import Quantile
from torch_psdca.solvers.solved.batches.scoring import mean_over_ranks
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.split import Rows

# An epoch's loss is at least so wide, in mean absolute errors. With less, its curvature grows so
# much within the epoch that the intercept overshoots.
EASING = 0.35
STRETCHES = tuple(1 + step / 20 for step in range(21))  # Factors on the levels' normal scores.

Predict = Callable[[Rows, Tensor], Tensor]  # From some rows and a solution z.


def eased(problem: SolvedProblem, predictions: Tensor) -> Rows:
    """The probe, with the loss for the steps from a model with these `predictions` on it."""
    probe = problem.split.probe
    base = probe.loss.base
    if not isinstance(base, Quantile):
        return probe
    errors = (predictions - probe.loss.targets).abs()
    typical = errors.clamp(max=1).mean(1).mean(0, keepdim=True)  # Outliers must not count.
    width = EASING * float(mean_over_ranks(problem, typical))
    base = replace(base, width=max(base.width, width))
    return probe._replace(loss=replace(probe.loss, base=base))


def shifts(problem: SolvedProblem, predict: Predict, unseen: Tensor, final: Tensor) -> Tensor:
    """Of the `final` solution's intercepts, so that each level's share of new rows lies under it.

    A fit follows its own rows, so among those the outer quantiles must lie further out. Held-out
    rows say how far, for a solution that has left them `unseen`.
    """
    split = problem.split
    levels = torch.tensor(problem.loss.base.levels, dtype=torch.float64, device="cpu")
    if not len(levels):
        return torch.zeros_like(final[-1])
    on_held_out = _Excesses.of(problem, split.held_out, predict(split.held_out, unseen))
    on_own = _Excesses.of(problem, split.probe, predict(split.probe, unseen))
    tried = [torch.special.ndtr(stretch * torch.special.ndtri(levels)) for stretch in STRETCHES]
    best = min(tried, key=lambda shares: on_held_out.pinball(on_own.quantiles(shares), levels))
    on_own = _Excesses.of(problem, split.probe, predict(split.probe, final))
    return on_own.quantiles(best).to(final)


class _Excesses(NamedTuple):
    """Of some targets over their predictions, `[n, K]`. The `weights`, `[n]`, sum to 1."""

    values: Tensor
    weights: Tensor

    @staticmethod
    def of(problem: SolvedProblem, rows: Rows, predictions: Tensor) -> "_Excesses":
        """On all ranks."""
        factors = rows.loss.factors
        weights = torch.ones_like(predictions[:, :1]) if factors is None else factors
        own = torch.cat([weights, rows.loss.targets - predictions], 1).cpu()
        both = torch.cat(problem.hidden.ranks.row_holders(own))
        return _Excesses(values=both[:, 1:], weights=both[:, 0] / both[:, 0].sum())

    def quantiles(self, shares: Tensor) -> Tensor:
        ordered, order = self.values.T.sort()
        places = (self.weights[order].cumsum(1) < shares[:, None]).sum(1, keepdim=True)
        return ordered.gather(1, places.clamp(max=len(self.weights) - 1))[:, 0]

    def pinball(self, shifts: Tensor, levels: Tensor) -> float:
        """The loss, once the predictions are shifted."""
        left = self.values - shifts
        return float((self.weights @ (left * (levels - (left < 0).double()))).sum())
