"""The certificate for bounded neurons, which holds the particles against freshly annealed ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.sizes import Proportional
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.modes.annealing import Annealer
from torch_psdca.solvers.bounded.modes.rescue import Rescue
from torch_psdca.solvers.bounded.modes.search import MEASURED_CHAINS, search
from torch_psdca.solvers.bounded.problem import BoundedProblem, Cloud
from torch_psdca.solvers.certificate import MOVES, Bound, Certificate, Estimate, Witness
from torch_psdca.solvers.problem import require_sound

# More of either make the estimate steadier, at a cost in proportion.
ISLANDS = 8  # Independent annealings. Their spread gives the standard error.
CHAINS = Proportional(1 / 128, least=16)  # On an island, by the number of particles.


def certify(
    annealer: Annealer,
    positions: Tensor,
    weights: Weights,
    particles: int,
    floor: float,
    witness: Witness,
) -> Certificate:
    """Check weighted positions with this `floor` against the duals that `annealer` holds.

    The work is counted for a model with so many `particles`.
    """
    problem = annealer.problem
    cloud = problem.cloud(positions)
    fresh_energy, fresh = _fresh_energy(annealer, CHAINS.count(particles))
    moved = _measure(annealer, cloud, weights)

    # Early in a run the moves can bring the copy nearer to the duals than the model itself is.
    predictions = cloud.features.combine(weights.values)
    own_gap = float(problem.fenchel_gap(predictions, annealer.duals))
    require_sound(own_gap)
    loss_term = moved.gap._replace(value=max(moved.gap.value, own_gap))

    # KL is the difference in mean U, less that in entropy. Annealing shows only the first.
    divergence = max(moved.energy.value - fresh_energy.value, 0.0)
    divergence_error = math.hypot(moved.energy.standard_error, fresh_energy.standard_error)
    # Annealing can underweigh a mode that it has reached, or miss one that the run has starved.
    finding = search(annealer, moved.cloud, weights, fresh, int(MEASURED_CHAINS.most))
    if finding.is_beyond_margin:
        divergence = max(divergence, finding.excess)
    sampling_term = Estimate(problem.lambda2 * divergence, problem.lambda2 * divergence_error)

    # A second run may well lose the same mode. One that is within the noise does no harm.
    is_lost = finding.is_beyond_margin and Rescue.of(problem, cloud, weights, finding).gain > floor
    second = Bound() if is_lost else witness.bound(predictions)
    gap = loss_term.plus(sampling_term)
    convexity = _convexity(problem, annealer.duals, witness.shares)
    from_gap = math.sqrt(2 * (gap.value + 2 * gap.standard_error) / convexity)
    return Certificate.of(
        loss_term=loss_term,
        sampling_term=sampling_term,
        prediction_error=min(from_gap, second.error),
        work=(annealer.work + second.work) / particles,
    )


def _fresh_energy(annealer: Annealer, count: int) -> tuple[Estimate, Cloud]:
    """The mean U of p[g], and the `count` chains of the island where it is lowest."""
    annealed = annealer.anneal(count, islands=ISLANDS)
    cloud = annealer.move(annealed.cloud, MOVES)
    energies = []
    for _ in range(MOVES):
        cloud = annealer.move(cloud)
        by_chain = annealer.potential.energy(cloud).view(ISLANDS, count)
        energies.append((annealed.weights.values * by_chain).sum(1))
    by_island = torch.stack(energies).mean(0)
    # An island that missed a mode has a smaller normaliser, and so counts for less.
    shares = annealed.log_normalisers.softmax(0)
    energy = Estimate(float(shares @ by_island), float(by_island.std() * shares.norm()))
    first = count * int(by_island.argmin())
    return energy, cloud.take(first + torch.arange(count, device=shares.device))


class _Measured(NamedTuple):
    """A moved copy of the particles, with the gap's first term and the mean U along its way."""

    cloud: Cloud
    gap: Estimate
    energy: Estimate


def _measure(annealer: Annealer, cloud: Cloud, weights: Weights) -> _Measured:
    gaps = []
    energies = []
    for _ in range(MOVES):
        cloud = annealer.move(cloud)
        predictions = cloud.features.combine(weights.values)
        gaps.append(annealer.problem.fenchel_gap(predictions, annealer.duals))
        energies.append(weights.values @ annealer.potential.energy(cloud).double())
    require_sound(float(torch.stack(gaps).min()))
    return _Measured(
        cloud=cloud, gap=Estimate.of(torch.stack(gaps)), energy=Estimate.of(torch.stack(energies))
    )


def _convexity(problem: BoundedProblem, duals: Tensor, shares: Tensor, points: int = 33) -> float:
    """μ + λ2/(K·R²), with μ the loss's least curvature at so many points over ±R.

    That is how sharp P is in the predictions.
    """
    loss = problem.loss
    from_entropy = problem.lambda2 / (duals.shape[1] * problem.scale**2)
    if loss.base.coupled:  # It can be flat along a line, as a softmax is.
        return from_entropy
    grid = (problem.scale * (2 * index / (points - 1) - 1) for index in range(points))
    curvatures = (loss.curvature(torch.full_like(duals, prediction)) for prediction in grid)
    return min(float((curvature / shares).min()) for curvature in curvatures) + from_entropy
