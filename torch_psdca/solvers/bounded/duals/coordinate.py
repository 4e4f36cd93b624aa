"""The paper's dual update: one row at a time."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_psdca.arguments import count
from torch_psdca.core.weights import Weights
from torch_psdca.losses import RowLoss
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.duals.base import Reweighted
from torch_psdca.solvers.problem import Problem

SOLVE_TOLERANCE = 1e-12  # A row's solve ends at this relative step, just above float64's rounding.
SOLVE_STEPS = 100  # At most. That is enough for bisection alone.


class _Sweep(NamedTuple):
    """`iterations_needed` is the most that any row's solve called for."""

    duals: Tensor
    weights: Weights
    iterations_needed: Tensor


@dataclass(frozen=True)
class Coordinate:
    """Algorithm 2's inner loop: `resample_every` (ñ, by default n) steps on random rows.

    A step sets g_i to the maximiser over t of −ℓ*_i(t) + f_i·(t − g_i) − K·R²·(t − g_i)²/(2nλ2),
    and multiplies each weight by exp(−h_i(θ_m)·δ/(nλ2)), where δ is the change of g_i.
    """

    name: ClassVar[str] = "coordinate"
    rows_at_once: ClassVar[int] = 16  # Of the features. Fewer take less memory, in more operations.

    resample_every: int | None = None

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
        loss = problem.loss
        if loss.base.coupled and loss.base.users:
            raise ValueError(
                'coordinate updates cannot take a function that couples the outputs. Use "newton"'
            )
        if rows is None:
            rows = torch.arange(problem.rows, device=duals.device)
        while True:
            swept = self._sweep(problem, features, weights, duals, rows, lr, effort)
            energy = problem.coupling * features.pair(swept.duals - duals)
            fall_of_conjugates = (loss.conjugate(duals) - loss.conjugate(swept.duals)).mean()
            dual_rise = fall_of_conjugates - problem.lambda2 * (weights.log - energy).logsumexp(0)
            rise, needed = torch.stack([dual_rise, swept.iterations_needed]).tolist()
            if needed <= effort or effort >= SOLVE_STEPS:
                break
            effort = min(4 * effort, SOLVE_STEPS)
        # A quadratic loss always needs one iteration. Any other gets one to spare.
        with_spare = int(needed) + 1 if needed > 1 else 1
        next_effort = max(with_spare, effort - 1)
        return Reweighted(duals=swept.duals, weights=swept.weights, rise=rise, effort=next_effort)

    def _sweep(
        self,
        problem: Problem,
        features: FeatureSet,
        weights: Weights,
        duals: Tensor,
        rows: Tensor,
        lr: float,
        effort: int,
    ) -> _Sweep:
        duals = duals.clone()
        log_weights = weights.log.clone()
        stiffness = duals.shape[1] * problem.scale**2 * problem.coupling
        solve = maximise_coupled if problem.loss.base.coupled else maximise
        needed = duals.new_zeros(())
        for block in rows.split(self.rows_at_once):
            by_row = features.rows(block).dense().transpose(0, 1).double()
            for row, row_features in zip(block[:, None], by_row, strict=True):
                loss = problem.loss[row]
                dual = duals.index_select(0, row)
                prediction = log_weights.softmax(0)[None] @ row_features
                best, iterations = solve(loss, prediction, dual, stiffness, effort)
                new = loss.project(dual.lerp(best, lr))
                log_weights.addmv_(row_features, (new - dual)[0], alpha=-problem.coupling)
                duals.index_copy_(0, row, new)
                needed = needed.maximum(iterations)
        weights = Weights(log_weights.log_softmax(0))
        return _Sweep(duals=duals, weights=weights, iterations_needed=needed)


def maximise(
    loss: RowLoss, predictions: Tensor, duals: Tensor, stiffness: float, steps: int = SOLVE_STEPS
) -> tuple[Tensor, Tensor]:
    """The maximiser over t of −ℓ*(t) + f·(t − g) − stiffness·(t − g)²/2, and the steps it needed.

    It is ℓ′(a) at the root of a − f + stiffness·(ℓ′(a) − g). Solving for a keeps t inside the
    conjugate's domain. The slope is at least 1, which brackets the root. Newton steps that leave
    the bracket, or fail to halve, give way to bisection.
    """
    point = predictions
    slopes = loss.derivative(point)
    residual = stiffness * (slopes - duals)
    low = point - residual.clamp(min=0)
    high = point - residual.clamp(max=0)
    last_step = 4 * (high - low)
    unsettled = []  # For each step, the entries that still needed it.
    while True:
        step = residual / (1 + stiffness * loss.curvature(point))
        size = step.abs()
        unsettled.append(size > SOLVE_TOLERANCE * (1 + point.abs()))
        if len(unsettled) > steps:
            return slopes, torch.stack(unsettled).sum(0).max()
        newton = point - step
        is_unsafe = (newton < low) | (newton > high) | (2 * size > last_step)
        following = torch.where(is_unsafe, (low + high) / 2, newton).where(unsettled[-1], point)
        last_step = (following - point).abs()
        point = following
        slopes = loss.derivative(point)
        residual = point - predictions + stiffness * (slopes - duals)
        if len(unsettled) < steps:
            low = point.where(residual < 0, low)
            high = point.where(residual > 0, high)


def maximise_coupled(
    loss: RowLoss, predictions: Tensor, duals: Tensor, stiffness: float, steps: int = SOLVE_STEPS
) -> tuple[Tensor, Tensor]:
    """As `maximise`, for a softmax, whose root has no bracket.

    Along a step of range r its Hessian changes by a factor of at most exp(r). So Newton steps that
    are cut to a range of log(1 + r) converge from anywhere.
    """
    point = predictions
    factors = 1 if loss.factors is None else loss.factors
    unsettled = []  # For each step, the rows that still needed it.
    while True:
        slopes = loss.derivative(point)
        residual = point - predictions + stiffness * (slopes - duals)
        # The Jacobian is diagonal less rank one: I + diag(w) − w·wᵀ/Σw.
        weights = stiffness * point.softmax(1) * factors
        shares = weights / (1 + weights)
        mean = (shares * residual).sum(1, keepdim=True) / shares.sum(1, keepdim=True)
        step = residual / (1 + weights) + shares * mean.nan_to_num()
        spread = step.amax(1, keepdim=True) - step.amin(1, keepdim=True)
        unsettled.append((spread > SOLVE_TOLERANCE * (1 + point.abs())).any(1, keepdim=True))
        if len(unsettled) > steps:
            return slopes, torch.stack(unsettled).sum(0).max()
        shortened = step * (spread.log1p() / spread).nan_to_num(1)
        point = point - shortened.where(unsettled[-1], 0)
