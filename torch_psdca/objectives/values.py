"""Estimates of P and D. The docs say in which dimensions each can be trusted."""

import math
from dataclasses import replace
from typing import Any

import torch

from torch_psdca.arguments import positive
from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.ranks import Ranks
from torch_psdca.data import loaders
from torch_psdca.data.memory import Budget, workplace
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.losses import LossChoice
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import kind_of
from torch_psdca.objectives.entropy import entropy
from torch_psdca.solvers.bounded.modes.annealing import Annealer
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.tuning import Tuning
from torch_psdca.solvers.build import build_solver
from torch_psdca.solvers.problem import Problem
from torch_psdca.tables.tensors import as_tensor
from torch_psdca.training.binding import in_users_coordinates
from torch_psdca.training.context import plain_mode
from torch_psdca.training.run import Run

KEPT_SAMPLE = 0.98  # In a stage of annealing. More lowers the bias of log Z, in more stages.
FAR = 1e3  # Prior deviations, at which the growth of U is read.
ROUNDING = 1e-5  # How far from the conjugate's domain float32 may have put a dual.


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
    lambda1, lambda2 = positive("lambda1", lambda1), positive("lambda2", lambda2)
    with plain_mode(model):
        rows, like = _run(model, data, loss, sample_weight, 0).data, workplace(model)
        fit, particles = rows.mean_loss(rows.predicted(model)), model.particles.to(like)
        weights = model.log_weights.to(like).double().softmax(0)
        decay, spread = weights @ particles.double().square().sum(1), entropy(particles, weights)
        if kind_of(model.neuron).has_output_weights:
            # Output weights that are means stand for Gaussians around them. Either reading gives
            # these predictions, so the lower P counts.
            gaussians = model.out_features / 2 * math.log(math.pi * lambda2 / lambda1)
            spread = max(spread, entropy(particles[:, : -model.out_features], weights) + gaussians)
        return fit + float(lambda1 * decay) - lambda2 * spread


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
    lambda1, lambda2 = positive("lambda1", lambda1), positive("lambda2", lambda2)
    with plain_mode(model):
        run = _run(model, data, loss, sample_weight, seed)
        if solved := kind_of(model.neuron).has_output_weights:
            problem = in_users_coordinates(run.budget, run.data, run.standard)
            problem = replace(problem, lambda1=lambda1, lambda2=lambda2)
        else:
            problem = run.problem(lambda1, lambda2)
        values = _checked_duals(problem, run.data, duals, model.out_features)
        generator = stream(run.solver.seed, Purpose.DUAL_VALUE, 0, values.device)
        annealer = Annealer(problem, values, generator)
        cloud, _, logs = annealer.anneal(model.num_particles, KEPT_SAMPLE, exact=True)
        if solved and _diverges(annealer.potential, cloud.positions):
            return -math.inf
        unseen: int = 0 if solved else model.particles.shape[1] - problem.feature_map.width
        log_normaliser = float(logs) + unseen / 2 * math.log(2 * math.pi * problem.prior_std**2)
        conjugates = problem.loss.conjugate(values)
        return -float(conjugates.mean()) - lambda2 * log_normaliser


def _diverges(potential: Potential, positions: torch.Tensor) -> bool:
    """Whether U falls without bound along the line to any of these."""
    far = FAR * positions / positions.norm(dim=1, keepdim=True)
    return bool(
        (potential.data_energy(potential.cloud(far * potential.prior_std)) < -(FAR**2) / 2).any()
    )


def _run(model: MeanFieldNet, data: loaders.Data, loss: LossChoice, weights: Any, seed: int) -> Run:
    budget = Budget(model, model.num_particles)
    solver = build_solver(kind_of(model.neuron), Ranks(model.num_particles), seed, Tuning())
    source = Source.read(budget, data, loss, weights)
    return Run(budget, source, source.rows(), Standard.of(model), solver)


def _checked_duals(problem: Problem, data: TrainingSet, duals: Any, outputs: int) -> torch.Tensor:
    values, rows = as_tensor(duals, "duals").to(problem.loss.targets), data.given_rows
    if values.shape[:1] != (rows,) or values.numel() != rows * outputs:
        raise ValueError(f"duals must have shape [{rows}, {outputs}], got {list(values.shape)}")
    values = data.weighted(values.reshape(rows, outputs))
    projected = problem.loss.project(values)
    distances = data.unweighted((projected - values).abs() / (1 + values.abs()))
    if len(outside := (~(distances <= ROUNDING)).nonzero()):
        raise ValueError(
            f"the dual of row {int(outside[0, 0])} (counted from 0) is NaN, or outside the domain "
            "of the loss's conjugate"
        )
    return projected
