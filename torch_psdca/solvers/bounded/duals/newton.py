"""The tuned dual update: all rows at once."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.losses import RowLoss
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.duals.base import Reweighted
from torch_psdca.solvers.bounded.duals.newton_system import NewtonSystem
from torch_psdca.solvers.problem import Problem

DAMPING = 2.0  # τ. More is safer early, but leaves more Monte Carlo noise in the predictions.
CG_ROUND, CG_STEPS = 5, 40  # In a round, and at most. More solve stiff problems better.
CG_TOLERANCE = 0.3  # Of the first residual. Less fits the particles better, and their noise too.
KEPT_SAMPLE = 0.5  # Of the effective sample size, per epoch. Less trusts fewer particles further.


@dataclass(frozen=True)
class Newton:
    """A damped Newton step on the dual of the present particles, as far as the weights hold.

    With C the weighted covariance of the features and S·Sᵀ = ℓ″(f), solve
    (I + τ·Sᵀ·C·S/(nλ2))·z = S⁻¹·(ℓ′(f) − g) by conjugate gradients, and take δ = S·z. Then shorten
    δ until the re-weighting keeps half of the effective sample size.
    """

    name: ClassVar[str] = "newton"

    def period(self, rows: int) -> int:
        return rows

    def draw_rows(self, rows: int, generator: torch.Generator) -> None:
        return None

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
        """`effort` counts rounds of conjugate gradients."""
        kept = KEPT_SAMPLE ** (1 if rows is None else len(rows) / problem.rows)
        loss, own = problem.loss, duals
        if rows is not None:
            rows = rows.unique()
            features, loss, own = features.rows(rows), loss[rows], duals[rows]
        system = NewtonSystem(problem, features, weights, loss, DAMPING, own)
        direction, rounds = _direction(
            system, loss.derivative(system.predictions) - own, kept, effort
        )
        delta = loss.project(own + lr * direction) - own
        own, weights, rise = _step(problem, loss, weights, own, delta, features.pair(delta), kept)
        duals = own if rows is None else duals.index_copy(0, rows, own)
        rise_value, following = torch.stack([rise, rounds]).tolist()
        return Reweighted(duals, weights, rise_value, int(following))


def _direction(
    system: NewtonSystem, mismatch: Tensor, kept: float, rounds: int
) -> tuple[Tensor, Tensor]:
    """The best of so many rounds, and the rounds to try next time. It never waits for a GPU."""
    right_side = system.root.solve(mismatch)
    enough = CG_TOLERANCE**2 * right_side.square().sum()
    solutions = islice(system.solutions(right_side), CG_ROUND - 1, CG_ROUND * rounds, CG_ROUND)
    best, residual = next(solutions)
    going, used = residual > enough, torch.ones_like(enough)
    for following, residual in solutions:
        # Tilting by an energy of variance v keeps about exp(−v) of the sample. Where there is no
        # room for that, further steps fit the particles' noise.
        going = going & (system.energy_variance(following) <= -math.log(kept) / 2)
        best, used = following.where(going, best), used + going
        going = going & (residual > enough)
    return system.root.times(best), (used + going * used).clamp(max=CG_STEPS // CG_ROUND)


def _step(
    problem: Problem,
    loss: RowLoss,
    weights: Weights,
    duals: Tensor,
    delta: Tensor,
    paired: Tensor,
    kept: float,
) -> tuple[Tensor, Weights, Tensor]:
    """Of the lengths that the weights can follow, take the one that raises the dual most."""
    energy = problem.coupling * paired

    def moved(length: Tensor) -> Tensor:
        # The domain is convex, so this projection only removes rounding.
        return loss.project(duals.addcmul(length, delta))

    def conjugates(values: Tensor) -> Tensor:
        return loss.conjugate(values).sum() / problem.rows

    lengths, sizes, log_totals = weights.trials(energy)
    lengths = lengths * (sizes >= kept * weights.effective_size)
    trusted = lengths.max()
    # A few outlying particles can make Newton's model overshoot. Along the step the conjugates
    # are smooth, and a parabola stands in for them.
    start = conjugates(duals)
    half, whole = (conjugates(moved(end)) - start for end in (trusted / 2, trusted))
    shares = lengths / trusted
    costs = shares * (4 * half - whole + shares * (2 * whole - 4 * half))
    costs = costs.add_(log_totals, alpha=problem.lambda2).where(lengths > 0, torch.inf)
    length = lengths.gather(0, costs.argmin(0, keepdim=True))[0]
    result, tilted = moved(length), weights.log - length * energy
    log_total = tilted.logsumexp(0)
    rise = start - conjugates(result) - problem.lambda2 * log_total
    return result, Weights(tilted - log_total), rise
