"""Estimates of P and D. The docs say in which dimensions each can be trusted."""

import math
from typing import Any

from torch import Tensor

from torch_psdca.arguments import positive
from torch_psdca.core.precision import LOSS_ROUNDING
from torch_psdca.core.randomness import Purpose, resolve_seed, stream
from torch_psdca.data import loaders
from torch_psdca.data.memory import workplace
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.losses import LossChoice, RowLoss
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.objectives.entropy import entropy
from torch_psdca.solvers import free_particles
from torch_psdca.solvers.families import family_of
from torch_psdca.solvers.family import Family
from torch_psdca.tables.tensors import as_tensor
from torch_psdca.training.context import plain_mode, require_full_precision


def primal(
    model: MeanFieldNet,
    data: loaders.Data,
    *,
    loss: LossChoice,
    lambda1: float,
    lambda2: float,
    sample_weight: Any = None,
) -> float:
    """P for the model's particles, however they were trained, with nearest-neighbour entropy."""
    lambda1 = positive("lambda1", lambda1)
    lambda2 = positive("lambda2", lambda2)
    family = family_of(model)
    with plain_mode(model):
        rows = _standardised_rows(family, data, loss, sample_weight)
        mean_loss = rows.mean_loss(rows.predicted(model))
        particles = model.particles.to(workplace(model))
        weights = model.log_weights.to(particles).double().softmax(0)
        mean_square = float(weights @ particles.double().square().sum(1))
        spread = entropy(particles, weights)
        integrated = family.integrated_parameters
        if integrated:
            # Those parameters may be means, which stand for Gaussians around them, or plain values.
            # Either reading gives these predictions, so the one with the lower P counts.
            of_gaussians = integrated / 2 * math.log(math.pi * lambda2 / lambda1)
            spread = max(spread, entropy(particles[:, :-integrated], weights) + of_gaussians)
        return mean_loss + lambda1 * mean_square - lambda2 * spread


def dual(
    model: MeanFieldNet,
    data: loaders.Data,
    duals: Any,
    *,
    loss: LossChoice,
    lambda1: float,
    lambda2: float,
    seed: int = 0,
    sample_weight: Any = None,
) -> float:
    """D(g) at these `duals`, with log Z by annealing `model.num_particles` fresh particles.

    The model gives the neuron, the scale and the device. Its particles are not read. With free
    output weights Z can be infinite, and D is then −∞.
    """
    lambda1 = positive("lambda1", lambda1)
    lambda2 = positive("lambda2", lambda2)
    require_full_precision(model)
    with plain_mode(model):
        rows = _standardised_rows(family_of(model), data, loss, sample_weight)
        problem = free_particles.in_seen_directions(model, rows, Standard.of(model))
        problem = problem.with_lambdas(lambda1, lambda2)
        values = _checked_duals(problem.loss, rows, duals, model.out_features)
        generator = stream(resolve_seed(seed), Purpose.DUAL_VALUE, 0, problem.device)
        log_normaliser = free_particles.log_normaliser(problem, values, model, generator)
        return -float(problem.loss.conjugate(values).mean()) - lambda2 * log_normaliser


def _standardised_rows(
    family: Family, data: loaders.Data, loss: LossChoice, sample_weight: Any
) -> TrainingSet:
    source = Source.read(family.budget, data, loss, sample_weight)
    bound = family.output_bound(family.model.scale)
    return source.checked(source.given, Standard.of(family.model), bound)


def _checked_duals(loss: RowLoss, data: TrainingSet, duals: Any, outputs: int) -> Tensor:
    values = as_tensor(duals, "duals").to(loss.targets)
    rows = data.given_rows
    if values.shape[:1] != (rows,) or values.numel() != rows * outputs:
        raise ValueError(f"duals must have shape [{rows}, {outputs}], got {list(values.shape)}")
    values = data.weighted(values.reshape(rows, outputs))
    projected = loss.project(values)
    distances = data.unweighted((projected - values).abs() / (1 + values.abs()))
    outside = ((distances > LOSS_ROUNDING) | distances.isnan()).nonzero()
    if len(outside):
        raise ValueError(
            f"the dual of row {int(outside[0, 0])} (counted from 0) is NaN, or outside the domain "
            "of the loss's conjugate"
        )
    return projected
