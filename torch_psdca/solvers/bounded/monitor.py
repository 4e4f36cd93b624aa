"""The cheap measures of progress: the duality gap's first term, its floor, and the renewal."""

from typing import Any

import torch
from torch import Tensor

from torch_psdca.core.precision import LOSS_ROUNDING
from torch_psdca.core.weights import Weights
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.problem import Problem


def fenchel_gap(problem: Problem[Any], predictions: Tensor, duals: Tensor) -> Tensor:
    """(1/n) Σ [ℓ_i(f_i) + ℓ*_i(g_i) − f_i·g_i], which is P(q) − D(g) less λ2·KL(q ‖ p[g]).

    It means something only on particles that g was not fitted to. On the others it falls to zero
    whatever the truth. No row's term can be negative. If one is, past rounding, it is the result.
    """
    loss = problem.loss
    values, products = loss.value(predictions), (predictions * duals).sum(1)
    terms = values + loss.conjugate(duals) - products
    worst = terms.add(1 + values.abs() + products.abs(), alpha=LOSS_ROUNDING).min()
    return worst.where(worst < 0, problem.mean(terms.clamp(min=0)))


def sound(gap: float) -> float:
    if gap < 0:
        raise RuntimeError(
            f"a row's duality gap is {gap:.3g}, but none can be negative. The loss is not convex, "
            "or its methods disagree: check its conjugate. The model and optimizer keep their last "
            "good state"
        )
    return gap


def measure(problem: Problem, features: FeatureSet, weights: Weights, duals: Tensor) -> Tensor:
    """The gap's first term, two floors of Monte Carlo noise, and the mean loss.

    The first floor is that of independent particles, from ℓ″·Var h. The second is that of particles
    which are fitted together, and so cancel what exceeds nλ2 of it.
    """
    squares, predictions = features.mean_square(weights.values), features.combine(weights.values)
    noises = problem.loss.curvature(predictions) * (squares - predictions.square()).clamp(min=0)
    both = torch.stack([noises, noises / (1 + problem.coupling * noises)])
    floors = both.sum((1, 2)) / (problem.rows * weights.effective_size)
    gap, loss = fenchel_gap(problem, predictions, duals), problem.loss.value(predictions).mean()
    return torch.stack([gap, *floors, loss])


def independent_floor(
    problem: Problem, features: FeatureSet, weights: Weights, count: int
) -> Tensor:
    """The floor that `count` independent particles like these would have.

    It takes the most curvature within their noise. A confident logit has hardly any of its own,
    though noise of its size would make it wrong.
    """
    mean_squares = features.mean_square(weights.values)
    predictions = features.combine(weights.values)
    variances = (mean_squares - predictions.square()).clamp(min=0) / count
    outwards = variances.sqrt() * predictions.sign()
    nearby = predictions - outwards, predictions, predictions + outwards
    curvatures = torch.stack([problem.loss.curvature(point) for point in nearby])
    return (curvatures.amax(0) * variances).sum() / problem.rows


def renewal(old: Tensor, new: Tensor, weights: Weights) -> Tensor:
    """E(h′ − h)²/(2·Var h) across a move: 0 if the particles are frozen, 1 if they are as new."""
    r = weights.values.to(new.dtype)
    travel = r @ (new - old).square().sum(1)
    spread = 2 * r @ (new - r @ new).square().sum(1)
    return (travel / spread.clamp(min=torch.finfo(new.dtype).tiny)).clamp(max=1)
