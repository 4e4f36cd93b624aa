"""The independent check of a run. `docs/background/gap.md` says what it assumes.

For the particles' distribution q, with predictions f,
P(q) − D(g) = (1/n) Σ [ℓ_i(f_i) + ℓ*_i(g_i) − f_i·g_i] + λ2·KL(q ‖ p[g]).
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.modes.annealing import Annealer
from torch_psdca.solvers.bounded.modes.rescue import Rescue
from torch_psdca.solvers.bounded.modes.search import MEASURED_CHAINS, search
from torch_psdca.solvers.bounded.monitor import fenchel_gap, sound
from torch_psdca.solvers.problem import Problem

# Each of these makes the estimate steadier, at a cost in proportion.
ISLANDS = 8  # Independent annealings. Their spread gives the standard error.
PARTICLES_PER_CHAIN, FEWEST_CHAINS = 128, 16  # On an island.
MOVES = 4  # To settle, and again to measure.

CURVATURE_POINTS = 33  # Over ±R. More find a narrower dip in a user's loss.


class Certificate(NamedTuple):
    """A statistical estimate of how far a run is from the optimum.

    Attributes:
        gap: P(q) − D(g), the sum of the two terms.
        prediction_error: A bound on the root mean square distance between the training predictions
            and the optimum's. It is the lesser of the gap's bound and a second run's.
        loss_term: The part due to duals that do not match the predictions.
        sampling_term: λ2·KL(q ‖ p[g]), the part due to particles that do not match the duals.
        gradient_evaluations: The check's own work, which the optimizer does not count.
    """

    gap: float
    prediction_error: float
    loss_term: float
    sampling_term: float
    gap_standard_error: float
    loss_term_standard_error: float
    sampling_term_standard_error: float
    gradient_evaluations: float


class Replica(Protocol):
    @property
    def shares(self) -> Tensor:
        """The rows' sample weights, `[n, 1]`, with a mean of 1."""

    def bound(self, predictions: Tensor) -> tuple[float, float]:
        """A second bound on their error, and its work in single-particle gradients."""


def certify(
    annealer: Annealer,
    positions: Tensor,
    weights: Weights,
    num_particles: int,
    floor: float,
    replica: Replica,
) -> Certificate:
    """Check weighted particles with this `floor` against the duals that `annealer` holds."""
    problem, cloud = annealer.problem, annealer.problem.cloud(positions)
    count = max(FEWEST_CHAINS, num_particles // PARTICLES_PER_CHAIN)
    fresh_energy, fresh_error, fresh = _fresh_energy(annealer, count)

    moved, gaps, energies = _measure(annealer, cloud, weights)
    loss_term, loss_error = mean_and_error(gaps)
    sound(float(gaps.min()))
    # Early in a run the moves can bring the copy nearer to the duals than the model itself is.
    predictions = cloud.features.combine(weights.values)
    loss_term = max(loss_term, sound(float(fenchel_gap(problem, predictions, annealer.duals))))
    energy, energy_error = mean_and_error(energies)
    # KL is the difference in mean U, less that in entropy. Annealing shows only the first.
    divergence = max(energy - fresh_energy, 0.0)
    # Annealing can underweigh a mode that it has reached, or miss one that the run has starved.
    finding = search(annealer, moved, weights, fresh, int(MEASURED_CHAINS.most))
    if finding.excess > finding.margin:
        divergence = max(divergence, finding.excess)
    # A second run may well lose the same mode. One that is within the noise does no harm.
    lost = finding.excess > finding.margin
    lost = lost and Rescue.of(problem, cloud, weights, finding).gain > floor
    second, work = (math.inf, 0.0) if lost else replica.bound(predictions)

    sampling_term = problem.lambda2 * divergence
    sampling_error = problem.lambda2 * math.hypot(energy_error, fresh_error)
    gap, error = loss_term + sampling_term, math.hypot(loss_error, sampling_error)
    first = math.sqrt(2 * (gap + 2 * error) / _convexity(problem, annealer.duals, replica.shares))
    return Certificate(
        gap=gap,
        prediction_error=min(first, second),
        loss_term=loss_term,
        sampling_term=sampling_term,
        gap_standard_error=error,
        loss_term_standard_error=loss_error,
        sampling_term_standard_error=sampling_error,
        gradient_evaluations=(annealer.work + work) / num_particles,
    )


def _fresh_energy(annealer: Annealer, count: int) -> tuple[float, float, Cloud]:
    """The mean U of p[g], its standard error, and the chains of the best island."""
    cloud, weights, log_normalisers = annealer.anneal(count, islands=ISLANDS)
    cloud, energies = annealer.move(cloud, MOVES), []
    for _ in range(MOVES):
        cloud = annealer.move(cloud)
        energies.append((weights.values * annealer.potential.energy(cloud).view(-1, count)).sum(1))
    by_island = torch.stack(energies).mean(0)
    # An island that missed a mode has a smaller normaliser, and so counts for less.
    shares = log_normalisers.softmax(0)
    error, first = by_island.std() * shares.norm(), count * int(by_island.argmin())
    return (
        float(shares @ by_island),
        float(error),
        cloud.take(first + torch.arange(count, device=shares.device)),
    )


def _measure(annealer: Annealer, cloud: Cloud, weights: Weights) -> tuple[Cloud, Tensor, Tensor]:
    """The moved cloud, with the gap's first term and the mean U after each move."""
    gaps, energies = [], []
    for _ in range(MOVES):
        cloud = annealer.move(cloud)
        predictions = cloud.features.combine(weights.values)
        gaps.append(fenchel_gap(annealer.problem, predictions, annealer.duals))
        energies.append(weights.values @ annealer.potential.energy(cloud).double())
    return cloud, torch.stack(gaps), torch.stack(energies)


def mean_and_error(series: Tensor) -> tuple[float, float]:
    """Successive moves are correlated, so two count as one."""
    return float(series.mean()), float(series.std()) / math.sqrt(len(series) / 2)


def _convexity(problem: Problem, duals: Tensor, shares: Tensor) -> float:
    """μ + λ2/(K·R²), with μ the loss's least curvature over ±R: how sharp P is in f."""
    scale, loss = problem.feature_map.scale, problem.loss
    from_entropy = problem.lambda2 / (duals.shape[1] * scale**2)
    if loss.base.coupled:  # It can be flat along a line, as a softmax is.
        return from_entropy
    points = (scale * (2 * k / (CURVATURE_POINTS - 1) - 1) for k in range(CURVATURE_POINTS))
    curvatures = (loss.curvature(torch.full_like(duals, f)) for f in points)
    return min(float((curvature / shares).min()) for curvature in curvatures) + from_entropy
