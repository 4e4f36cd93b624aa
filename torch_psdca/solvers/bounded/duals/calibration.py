"""The weights that end a fit. They cancel the particles' Monte Carlo noise, as control variates."""

from itertools import islice

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.duals.newton_system import NewtonSystem
from torch_psdca.solvers.problem import Problem

ITERATIONS = 60  # Of conjugate gradients. More cancel the noise in more directions.
LEAST_WEIGHT = 0.01  # A particle keeps at least this share of its weight.


def calibrated(
    problem: Problem, features: FeatureSet, weights: Weights, duals: Tensor
) -> tuple[Weights, Tensor]:
    """The weights and duals after one whole Newton step towards ℓ′(f) = g, if that helps.

    The weights change linearly. The square term of an exponential would add noise of its own.
    """
    loss = problem.loss
    system = NewtonSystem(problem, features, weights, loss, duals=duals)
    mismatch = system.root.solve(loss.derivative(system.predictions) - duals)
    change = system.root.times(_least_residual_solution(system, mismatch))
    energy = problem.coupling * features.pair(change)
    factors = (1 + weights.values @ energy - energy).clamp(min=LEAST_WEIGHT)
    new_weights = weights.tilted(-factors.log())
    new_duals = loss.project(duals + change)
    left = system.root.solve(loss.derivative(features.combine(new_weights.values)) - new_duals)
    helps = left.norm() < mismatch.norm()
    return Weights(new_weights.log.where(helps, weights.log)), new_duals.where(helps, duals)


def _least_residual_solution(system: NewtonSystem, right_side: Tensor) -> Tensor:
    """The iterates' residuals are orthogonal, so their mean by precision has the least one."""
    negligible = 1e-60  # It keeps the precision of an exact solution finite.
    total = torch.zeros_like(right_side)
    precision = right_side.square().sum().reciprocal()  # That of the start, which is 0.
    iterations = min(ITERATIONS, right_side.numel())
    for solution, squared_residual in islice(system.solutions(right_side), iterations):
        total = total + solution / (squared_residual + negligible)
        precision = precision + 1 / (squared_residual + negligible)
    return (total / precision).nan_to_num(0, 0, 0)
