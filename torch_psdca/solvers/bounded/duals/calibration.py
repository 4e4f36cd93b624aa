"""The weights that end a fit. They cancel the particles' Monte Carlo noise, as control variates."""

from itertools import islice

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.duals.newton_system import NewtonSystem
from torch_psdca.solvers.problem import Problem

CG_STEPS = 60  # More cancel the noise in more directions.
LEAST_WEIGHT = 0.01  # Of a particle's present one.


def calibrated(
    problem: Problem, features: FeatureSet, weights: Weights, duals: Tensor
) -> tuple[Weights, Tensor]:
    """One whole Newton step towards ℓ′(f) = g, or none if it would not help.

    The weights change linearly. The square term of an exponential would add noise of its own.
    """
    system = NewtonSystem(problem, features, weights, problem.loss, 1.0, duals)
    mismatch = system.root.solve(problem.loss.derivative(system.predictions) - duals)
    # The residuals are orthogonal, so this mean of the solutions has the least one.
    total, mass = torch.zeros_like(mismatch), mismatch.square().sum().reciprocal()
    for solution, residual in islice(system.solutions(mismatch), min(CG_STEPS, duals.numel())):
        total, mass = total + solution / (residual + 1e-60), mass + 1 / (residual + 1e-60)
    change = system.root.times((total / mass).nan_to_num(0, 0, 0))
    energy = problem.coupling * features.pair(change)
    tilt = (1 + weights.values @ energy - energy).clamp(min=LEAST_WEIGHT)
    new, moved = weights.tilted(-tilt.log()), problem.loss.project(duals + change)
    left = system.root.solve(problem.loss.derivative(features.combine(new.values)) - moved)
    better = left.norm() < mismatch.norm()
    return Weights(new.log.where(better, weights.log)), moved.where(better, duals)
