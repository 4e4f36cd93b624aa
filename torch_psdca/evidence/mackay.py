"""The ridge, by MacKay's update of the marginal likelihood.

Near its prior any network is ridge regression on the features of particles drawn from that prior.
The ridge is the noise's variance over the weights', each counted in effective dimensions.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core import weighted
from torch_psdca.core.deadline import Deadline
from torch_psdca.core.randomness import fixed_stream
from torch_psdca.evidence.groups import GroupNoise
from torch_psdca.evidence.measuring import best_constant
from torch_psdca.evidence.relevance import LEAST_RIDGE
from torch_psdca.losses import RowLoss
from torch_psdca.network.neurons import Kind
from torch_psdca.solvers.automatic import TRIAL_PARTICLES, EvidenceFit, TrialRows
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.ridge import FIRST_ITERATIONS, Ridge

ROUNDS = 8  # Of the update, at most.
SETTLED = 0.15  # They end once the ridge's logarithm changes by less than this.
ROUGHNESS = 3e-3  # Of each round's solve. The next round starts from it.
# Outputs' weights are powers of this. The evidence is no finer, and alike ones share a factor.
WEIGHT_STEP = 4.0
# A ridge may shrink the best constant logit by this much, at most. Less needs smaller inputs.
SHRINKAGE = 0.02


class _Regression(NamedTuple):
    """A ridge regression's sums, for each output or for all together.

    Attributes:
        dimensions: The effective ones.
        weight_squares: Of the output weights.
        noise: Its variance.
    """

    predictions: Tensor
    mean_curvature: float
    dimensions: Tensor
    weight_squares: Tensor
    noise: Tensor


def mackay(
    neuron: Kind,
    rows: TrialRows,
    loss: RowLoss,
    outputs: int,
    most_dimensions: float,
    deadline: Deadline,
    group_ratio: float,
) -> EvidenceFit:
    """For a `neuron` with output weights. The ridge grows until the fit has `most_dimensions`."""
    hidden = Hidden.held(neuron, rows.inputs, rows.basis, outputs)
    draws = torch.randn((TRIAL_PARTICLES, hidden.width), generator=fixed_stream(), device="cpu")
    particles = hidden.laid_out(draws.to(hidden.like))
    constant = best_constant(loss, outputs)
    predictions = constant.expand(len(loss), -1)
    unit = float(loss.curvature(predictions).mean()) or loss.mean_factor
    largest_ridge = len(loss) * unit

    ridge = unit / 10
    amplitude = 1.0
    weights = loss.targets.new_ones(outputs)
    change = 0.0
    speed = 1
    for _ in range(ROUNDS):
        by_output = loss.times(weights) if (weights != 1).any() else loss
        problem = SolvedProblem.at_ridge(hidden, by_output, ridge, amplitude)
        system = Ridge(problem, particles)
        fit = _regress(system, ridge, predictions, loss.row_factors)
        if rows.sample.groups is not None and group_ratio:
            effect = _design_effect(system, ridge, fit.predictions, rows.sample.groups, group_ratio)
            fit = fit._replace(noise=effect * fit.noise)
        predictions = fit.predictions

        ridges = fit.noise * fit.dimensions / fit.weight_squares / weights[: len(fit.noise)]
        least_ridge = LEAST_RIDGE * len(loss) * min(unit, fit.mean_curvature or unit)
        ridges = ridges.nan_to_num(math.inf).clamp(least_ridge, largest_ridge)
        steps_above_least = ((ridges / ridges.min()).log() / math.log(WEIGHT_STEP)).floor()
        own_weights = WEIGHT_STEP**-steps_above_least
        weights = own_weights.expand(outputs)
        variances = (fit.weight_squares / fit.dimensions).nan_to_num(0, 0)
        amplitude = math.sqrt(float(variances.max())) or 1e-6

        likeliest = float((ridges * own_weights).log().mean().exp())
        excess = float(fit.dimensions.mean()) * outputs / most_dimensions
        last_change = change
        change = math.log(max(likeliest, ridge * excess**2) / ridge)
        if abs(change) < SETTLED:
            break
        # With little signal the update creeps upwards, so its steps double, up to a factor of e³.
        speed = 2 * speed if 0 < last_change < 2 * change else 1
        ridge = min(ridge * math.exp(min(speed * change, 3)), largest_ridge)
        if deadline.has_passed:
            break

    offset = float(constant.abs().max())
    has_offset = loss.base.on_labels and offset > 0
    return EvidenceFit(
        ridge=ridge,
        amplitude=amplitude,
        output_weights=weights.cpu(),
        predictions=predictions.cpu(),
        crowding=float(fit.dimensions.max()) / TRIAL_PARTICLES,
        most_ridge=SHRINKAGE * len(loss) * unit / offset if has_offset else math.inf,
    )


def _design_effect(
    system: Ridge, ridge: float, predictions: Tensor, groups: Tensor, group_ratio: float
) -> float:
    """So many times more noise reaches the fitted directions than if the rows were independent."""
    curvature = system.problem.loss.curvature(predictions).mean(1, keepdim=True)
    features = torch.cat([block.features for block in system.blocks()], 1).T.double()
    features = curvature.sqrt() * (
        features - (curvature.T @ features / curvature.sum()).nan_to_num()
    )
    eigenvalues, vectors = torch.linalg.eigh(features.T @ features / TRIAL_PARTICLES)
    directions = features @ (vectors * (eigenvalues.clamp(min=0) + ridge).rsqrt())
    root_weights = (curvature / curvature.mean()).nan_to_num(1).sqrt()
    return GroupNoise(groups.to(features.device), root_weights, group_ratio).design_effect(
        directions
    )


def _regress(system: Ridge, ridge: float, guess: Tensor, factors: Tensor) -> _Regression:
    loss = system.problem.loss
    solution = system.solve(FIRST_ITERATIONS, guess, least_share=ROUGHNESS)
    curvature = loss.curvature(solution.predictions)
    totals = curvature.sum(0)

    gram = system.gram(curvature.mean(1))
    feature_sums = gram[-1, :-1]
    centred = gram[:-1, :-1] - feature_sums.outer(feature_sums) / (gram[-1, -1] + 1e-300)
    eigenvalues = torch.linalg.eigvalsh(centred).clamp(min=0)[:, None] / TRIAL_PARTICLES
    eigenvalues = eigenvalues * (totals / totals.mean()).nan_to_num(1)
    dimensions = (eigenvalues / (eigenvalues + ridge)).sum(0)
    if loss.base.coupled:  # A softmax ignores what its outputs have in common.
        dimensions = dimensions * (1 - 1 / len(totals))

    weight_squares = TRIAL_PARTICLES * solution.z[:-1].square().sum(0)
    sums = torch.stack([dimensions, weight_squares, solution.duals.square().sum(0), totals])
    if loss.base.levels or not loss.base.on_residuals:  # Only real targets can be weighed apart.
        sums = sums.mean(1, keepdim=True)
    dimensions, weight_squares, slope_squares, totals = sums
    if loss.base.on_labels:  # They have no noise but their own, which a weight multiplies.
        noise = torch.full_like(totals, float(weighted.mean(factors, factors)))
    else:  # The sandwich estimate.
        rows = weighted.effective_rows(factors)
        noise = slope_squares / totals * rows / (rows - dimensions - 1).clamp(min=1)
    return _Regression(
        predictions=solution.predictions,
        mean_curvature=float(curvature.mean()),
        dimensions=dimensions,
        weight_squares=weight_squares,
        noise=noise,
    )
