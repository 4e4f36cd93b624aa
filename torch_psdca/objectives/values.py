"""Estimates of P and D. The docs say in which dimensions each can be trusted."""

import math
from typing import Any

import torch

from torch_psdca.arguments import positive
from torch_psdca.core.problem import Problem
from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.ranks import Ranks
from torch_psdca.data import loaders
from torch_psdca.data.memory import Budget, workplace
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.losses import LossChoice
from torch_psdca.model import MeanFieldNet
from torch_psdca.modes.annealing import Annealer
from torch_psdca.neurons import kind_of
from torch_psdca.objectives.entropy import entropy
from torch_psdca.solvers.build import build_solver
from torch_psdca.solvers.tuning import Tuning
from torch_psdca.tensors import as_tensor
from torch_psdca.training.context import plain_mode
from torch_psdca.training.run import Run

KEPT_SAMPLE = 0.98  # In a stage of annealing. More lowers the bias of log Z, in more stages.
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
        decay = weights @ particles.double().square().sum(1)
        return fit + float(lambda1 * decay) - lambda2 * entropy(particles, weights)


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

    The model gives the neuron, the scale and the device. Its particles are not read.
    """
    lambda1, lambda2 = positive("lambda1", lambda1), positive("lambda2", lambda2)
    with plain_mode(model):
        run = _run(model, data, loss, sample_weight, seed)
        problem = run.problem(lambda1, lambda2)
        values = _checked_duals(problem, run.data, duals, model.out_features)
        generator = stream(run.solver.seed, Purpose.DUAL_VALUE, 0, values.device)
        annealer = Annealer(problem, values, generator)
        log_normaliser = float(annealer.anneal(model.num_particles, KEPT_SAMPLE, exact=True)[2])
        unseen = model.particles.shape[1] - problem.feature_map.width
        log_normaliser += unseen / 2 * math.log(2 * math.pi * problem.prior_std**2)
        conjugates = problem.loss.conjugate(values)
        return -float(conjugates.mean()) - lambda2 * log_normaliser


def _run(model: MeanFieldNet, data: loaders.Data, loss: LossChoice, weights: Any, seed: int) -> Run:
    budget, solver = (
        Budget(model, model.num_particles),
        build_solver(kind_of(model.neuron), Ranks(model.num_particles), seed, Tuning()),
    )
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
