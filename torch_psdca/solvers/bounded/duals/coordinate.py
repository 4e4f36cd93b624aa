"""The paper's dual update: one row at a time."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torch_psdca.arguments import count
from torch_psdca.core.weights import Weights
from torch_psdca.losses import RowLoss
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.duals.base import Reweighted
from torch_psdca.solvers.problem import Problem

SOLVE_TOLERANCE = 1e-12  # Relative. A little above float64's rounding.
READ_AT_ONCE = 16  # Rows of the features. Fewer take less memory, in more operations.
SOLVE_STEPS = 100  # Enough for bisection alone to reach that tolerance.


@dataclass(frozen=True)
class Coordinate:
    """Algorithm 2's inner loop: `resample_every` (ñ, by default n) steps on random rows.

    A step sets g_i to the maximiser over t of −ℓ*_i(t) + f_i·(t − g_i) − K·R²·(t − g_i)²/(2nλ2),
    and multiplies each weight by exp(−h_i(θ_m)·δ/(nλ2)), where δ is the change of g_i.
    """

    resample_every: int | None = None
    name: ClassVar[str] = "coordinate"

    def __post_init__(self) -> None:
        if self.resample_every is not None:
            object.__setattr__(self, "resample_every", count("resample_every", self.resample_every))

    def period(self, rows: int) -> int:
        return self.resample_every or rows

    def draw_rows(self, rows: int, generator: torch.Generator) -> Tensor:
        shape = (self.period(rows),)
        return torch.randint(rows, shape, generator=generator, device=generator.device)

    def reweight(
        self,
        problem: Problem,
        features: FeatureSet,
        weights: Weights,
        duals: Tensor,
        rows: Tensor | None,
        lr: float,
        effort: int = 1,
    ) -> Reweighted:
        """Every solve takes `effort` iterations. If one needed more, the sweep is made again."""
        if problem.loss.base.coupled and problem.loss.base.users:
            raise ValueError(
                'coordinate updates cannot take a function that couples the outputs. Use "newton"'
            )
        rows = torch.arange(problem.rows, device=duals.device) if rows is None else rows
        while True:
            new, log_weights, needed = _sweep(problem, features, weights, duals, rows, lr, effort)
            energy = problem.coupling * features.pair(new - duals)
            rise = (problem.loss.conjugate(duals) - problem.loss.conjugate(new)).mean()
            rise -= problem.lambda2 * (weights.log - energy).logsumexp(0)
            rise_value, most = torch.stack([rise, needed]).tolist()
            if most <= effort or effort >= SOLVE_STEPS:
                following = max(int(most) + (most > 1), effort - 1, 1)
                return Reweighted(new, Weights(log_weights), rise_value, following)
            effort = min(4 * effort, SOLVE_STEPS)


def _sweep(
    problem: Problem,
    features: FeatureSet,
    weights: Weights,
    duals: Tensor,
    rows: Tensor,
    lr: float,
    effort: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The new duals and log-weights, and the most iterations that a solve called for."""
    duals, log_weights = duals.clone(), weights.log.clone()
    stiffness = duals.shape[1] * problem.feature_map.scale**2 * problem.coupling
    solve = maximise_coupled if problem.loss.base.coupled else maximise
    needed = duals.new_zeros(())
    for block in rows.split(READ_AT_ONCE):
        by_row = features.rows(block).dense().transpose(0, 1)
        for i, row in zip(block[:, None], by_row, strict=True):
            row, dual, loss = row.double(), duals.index_select(0, i), problem.loss[i]
            prediction = log_weights.softmax(0)[None] @ row
            best, iterations = solve(loss, prediction, dual, stiffness, effort)
            new = loss.project(dual.lerp(best, lr))
            log_weights.addmv_(row, (new - dual)[0], alpha=-problem.coupling)
            duals.index_copy_(0, i, new)
            needed = needed.maximum(iterations)
    return duals, log_weights.log_softmax(0), needed


def maximise(
    loss: RowLoss, predictions: Tensor, duals: Tensor, stiffness: float, steps: int = SOLVE_STEPS
) -> tuple[Tensor, Tensor]:
    """The maximiser over t of −ℓ*(t) + f·(t − g) − stiffness·(t − g)²/2, and the steps it needed.

    It is ℓ′(a) at the root of a − f + stiffness·(ℓ′(a) − g). Solving for a keeps t inside the
    conjugate's domain. The slope is at least 1, which brackets the root. Newton steps that leave
    the bracket, or fail to halve, give way to bisection.
    """
    point, slopes, needed = predictions, loss.derivative(predictions), []
    residual = stiffness * (slopes - duals)
    low, high = point - residual.clamp(min=0), point - residual.clamp(max=0)
    last_step = 4 * (high - low)
    while True:
        step = residual / (1 + stiffness * loss.curvature(point))
        size = step.abs()
        needed.append(unsettled := size > SOLVE_TOLERANCE * (1 + point.abs()))
        if len(needed) > steps:
            return slopes, torch.stack(needed).sum(0).max()
        newton = point - step
        unsafe = (newton < low) | (newton > high) | (2 * size > last_step)
        following = torch.where(unsafe, (low + high) / 2, newton).where(unsettled, point)
        last_step, point = (following - point).abs(), following
        slopes = loss.derivative(point)
        residual = point - predictions + stiffness * (slopes - duals)
        if len(needed) < steps:
            low, high = point.where(residual < 0, low), point.where(residual > 0, high)


def maximise_coupled(
    loss: RowLoss, predictions: Tensor, duals: Tensor, stiffness: float, steps: int = SOLVE_STEPS
) -> tuple[Tensor, Tensor]:
    """As `maximise`, for a softmax, whose root has no bracket.

    Along a step of range r its Hessian changes by a factor of at most exp(r). So Newton steps that
    are cut to a range of log(1 + r) converge from anywhere.
    """
    point, needed = predictions, []
    while True:
        slopes = loss.derivative(point)
        residual = point - predictions + stiffness * (slopes - duals)
        # The Jacobian is diagonal less rank one: I + diag(w) − w·wᵀ/Σw.
        weights = stiffness * point.softmax(1) * (1 if loss.factors is None else loss.factors)
        shares = weights / (1 + weights)
        mean = (shares * residual).sum(1, keepdim=True) / shares.sum(1, keepdim=True)
        step = residual / (1 + weights) + shares * mean.nan_to_num()
        spread = step.amax(1, keepdim=True) - step.amin(1, keepdim=True)
        needed.append((spread > SOLVE_TOLERANCE * (1 + point.abs())).any(1, keepdim=True))
        if len(needed) > steps:
            return slopes, torch.stack(needed).sum(0).max()
        point = point - needed[-1] * step * (spread.log1p() / spread).nan_to_num(1)
