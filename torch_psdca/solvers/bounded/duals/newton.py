"""The tuned dual update: all rows at once."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.losses import RowLoss
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.duals.base import Reweighted
from torch_psdca.solvers.bounded.duals.newton_system import NewtonSystem
from torch_psdca.solvers.problem import Problem


@dataclass(frozen=True)
class Newton:
    """A damped Newton step on the dual of the present particles, as far as the weights hold.

    With C the weighted covariance of the features and S·Sᵀ = ℓ″(f), solve
    (I + τ·Sᵀ·C·S/(nλ2))·z = S⁻¹·(ℓ′(f) − g) by conjugate gradients, and take δ = S·z. Then shorten
    δ until the re-weighting keeps enough of the effective sample size.

    Attributes:
        damping: τ. More is safer early, but leaves more Monte Carlo noise in the predictions.
        kept_sample: The share of the effective sample size that an epoch keeps. Less trusts fewer
            particles further.
        round_length: The iterations between two looks at the residual.
        most_rounds: More solve stiff problems better.
        tolerance: The share of the first residual that is small enough. Less fits the particles
            better, and their noise too.
    """

    name: ClassVar[str] = "newton"

    damping: float = 2.0
    kept_sample: float = 0.5
    round_length: int = 5
    most_rounds: int = 8
    tolerance: float = 0.3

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
        kept_sample = self.kept_sample
        loss = problem.loss
        start = duals
        if rows is not None:
            kept_sample **= len(rows) / problem.rows
            rows = rows.unique()
            features = features.rows(rows)
            loss = loss[rows]
            start = duals[rows]
        system = NewtonSystem(problem, features, weights, loss, damping=self.damping, duals=start)
        mismatch = loss.derivative(system.predictions) - start
        direction, next_rounds = self._direction(system, mismatch, kept_sample, effort)
        change = loss.project(start + lr * direction) - start
        energy = problem.coupling * features.pair(change)
        step = _best_step(problem, loss, weights, start, change, energy, kept_sample)
        rise, next_effort = torch.stack([step.rise, next_rounds]).tolist()
        return Reweighted(
            duals=step.duals if rows is None else duals.index_copy(0, rows, step.duals),
            weights=step.weights,
            rise=rise,
            effort=int(next_effort),
        )

    def _direction(
        self, system: NewtonSystem, mismatch: Tensor, kept_sample: float, rounds: int
    ) -> tuple[Tensor, Tensor]:
        """The best of so many rounds, and the rounds to try next time. It never waits for a GPU."""
        right_side = system.root.solve(mismatch)
        small_enough = self.tolerance**2 * right_side.square().sum()
        # Tilting by an energy of variance v keeps about exp(−v) of the sample. Where there is no
        # room for that, further rounds fit the particles' noise.
        most_variance = -math.log(kept_sample) / 2
        length = self.round_length
        ends_of_rounds = islice(system.solutions(right_side), length - 1, length * rounds, length)
        best, residual = next(ends_of_rounds)
        goes_on = residual > small_enough
        used = torch.ones_like(small_enough)
        for solution, residual in ends_of_rounds:
            is_taken = goes_on & (system.energy_variance(solution) <= most_variance)
            best = solution.where(is_taken, best)
            used = torch.where(is_taken, used + 1, used)
            goes_on = is_taken & (residual > small_enough)
        next_rounds = torch.where(goes_on, 2 * used, used).clamp(max=self.most_rounds)
        return system.root.times(best), next_rounds


class _Step(NamedTuple):
    duals: Tensor
    weights: Weights
    rise: Tensor


def _best_step(
    problem: Problem,
    loss: RowLoss,
    weights: Weights,
    duals: Tensor,
    change: Tensor,
    energy: Tensor,
    kept_sample: float,
) -> _Step:
    """Of the shares of `change` that the weights can follow, take that which raises the dual most.

    `energy` is what the whole change adds to each particle's U.
    """

    def moved(length: Tensor) -> Tensor:
        # The domain is convex, so this projection only removes rounding.
        return loss.project(duals.addcmul(length, change))

    def conjugates(values: Tensor) -> Tensor:
        return loss.conjugate(values).sum() / problem.rows

    tilts = weights.tilts(energy)
    is_trusted = tilts.effective_sizes >= kept_sample * weights.effective_size
    longest = tilts.lengths.where(is_trusted, 0).max()
    # A few outlying particles can make Newton's model overshoot. Along the step the conjugates
    # are smooth, and a parabola through three points stands in for them.
    at_start = conjugates(duals)
    to_middle = conjugates(moved(longest / 2)) - at_start
    to_end = conjugates(moved(longest)) - at_start
    shares = tilts.lengths / longest
    parabola = shares * (4 * to_middle - to_end + shares * (2 * to_end - 4 * to_middle))
    costs = parabola.add_(tilts.log_totals, alpha=problem.lambda2).where(is_trusted, torch.inf)
    length = tilts.lengths.where(is_trusted, 0).gather(0, costs.argmin(0, keepdim=True))[0]

    new_duals = moved(length)
    tilted = weights.log - length * energy
    log_total = tilted.logsumexp(0)
    rise = at_start - conjugates(new_duals) - problem.lambda2 * log_total
    return _Step(duals=new_duals, weights=Weights(tilted - log_total), rise=rise)
