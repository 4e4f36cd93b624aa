"""The cheap measures of progress: the duality gap's first term, its floors, and the renewal."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.problem import Problem


class Reading(NamedTuple):
    """The gap's first term, two floors of Monte Carlo noise, and the mean loss.

    Attributes:
        independent_floor: That of independent particles, from ℓ″·Var h.
        fitted_floor: That of particles which are fitted together, and so cancel what exceeds nλ2.
    """

    gap: Tensor
    independent_floor: Tensor
    fitted_floor: Tensor
    loss: Tensor


def measure(problem: Problem, features: FeatureSet, weights: Weights, duals: Tensor) -> Reading:
    predictions, variances = _moments(features, weights)
    noises = problem.loss.curvature(predictions) * variances
    samples = problem.rows * weights.effective_size
    return Reading(
        gap=problem.fenchel_gap(predictions, duals),
        independent_floor=noises.sum() / samples,
        fitted_floor=(noises / (1 + problem.coupling * noises)).sum() / samples,
        loss=problem.loss.value(predictions).mean(),
    )


def worst_floor(problem: Problem, features: FeatureSet, weights: Weights, count: int) -> Tensor:
    """The floor of `count` independent particles like these, at the most curvature in their noise.

    A confident logit has hardly any curvature of its own, though noise of its size makes it wrong.
    """
    predictions, variances = _moments(features, weights)
    variances = variances / count
    outwards = variances.sqrt() * predictions.sign()
    nearby = predictions - outwards, predictions, predictions + outwards
    curvatures = torch.stack([problem.loss.curvature(point) for point in nearby])
    return (curvatures.amax(0) * variances).sum() / problem.rows


def renewal(old: Tensor, new: Tensor, weights: Weights) -> Tensor:
    """E(h′ − h)²/(2·Var h) across a move: 0 if the particles are frozen, 1 if they are as new."""
    shares = weights.values.to(new.dtype)
    travel = shares @ (new - old).square().sum(1)
    spread = 2 * shares @ (new - shares @ new).square().sum(1)
    return (travel / spread.clamp(min=torch.finfo(new.dtype).tiny)).clamp(max=1)


def _moments(features: FeatureSet, weights: Weights) -> tuple[Tensor, Tensor]:
    """The mean and the variance of h. In this order, features in chunks are made only once."""
    mean_squares = features.mean_square(weights.values)
    predictions = features.combine(weights.values)
    return predictions, (mean_squares - predictions.square()).clamp(min=0)
