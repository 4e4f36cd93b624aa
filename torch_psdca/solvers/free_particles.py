"""Any neuron as plain particles, all of whose parameters are free, for the rivals and the dual.

That is how the paper's algorithms see a neuron, so this lends out their kernels.
"""

import math

import torch
from torch import Tensor

from torch_psdca.core import rotation
from torch_psdca.core.sparse import dense
from torch_psdca.data.memory import workplace
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import BuiltIn, kind_of
from torch_psdca.solvers.bounded.feature_maps import Autograd, ClosedForm
from torch_psdca.solvers.bounded.memory import BoundedBudget
from torch_psdca.solvers.bounded.modes.annealing import Annealer
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.problem import BoundedProblem

ParticleProblem = BoundedProblem

# A stage of annealing keeps this share of the effective sample size. More lowers the bias of log Z,
# in more stages.
KEPT_SAMPLE = 0.98
FAR = 1e3  # The growth of U is read at so many prior deviations from the origin.


def in_users_coordinates(
    model: MeanFieldNet, rows: TrainingSet, standard: Standard | None
) -> ParticleProblem:
    """With both λ at 1. Its positions are the model's particles."""
    return _bound(model, rows, standard, basis=None)


def in_seen_directions(
    model: MeanFieldNet, rows: TrainingSet, standard: Standard | None
) -> ParticleProblem:
    """With both λ at 1. A built-in neuron is rotated, and loses the directions that no row has."""
    basis = None
    if kind_of(model.neuron).closed_form:
        like = workplace(model)
        basis = rotation.principal_directions(dense(rows.inputs.whole()).to(like)).to(like.dtype)
    return _bound(model, rows, standard, basis)


def log_normaliser(
    problem: ParticleProblem, duals: Tensor, model: MeanFieldNet, generator: torch.Generator
) -> float:
    """log ∫ exp(−U) over all the model's parameters, by annealing as many particles as it has."""
    annealer = Annealer(problem, duals, generator)
    annealed = annealer.anneal(model.num_particles, KEPT_SAMPLE, exact=True)
    if _falls_without_bound(annealer.potential, annealed.cloud.positions):
        return math.inf
    unseen_directions: int = model.particles.shape[1] - problem.feature_map.width
    prior_volume = math.log(2 * math.pi * problem.prior_std**2) / 2
    return float(annealed.log_normalisers) + unseen_directions * prior_volume


def _bound(
    model: MeanFieldNet, rows: TrainingSet, standard: Standard | None, basis: Tensor | None
) -> ParticleProblem:
    like = workplace(model)
    neuron = kind_of(model.neuron)
    inputs = dense(rows.inputs.whole()).to(like)
    scale = (standard or model).scale
    whole: Autograd | ClosedForm
    if not isinstance(neuron, BuiltIn):
        whole = Autograd(neuron, inputs, model.out_features, scale)
    elif basis is None:
        whole = ClosedForm.unrotated(neuron, inputs, model.out_features, scale)
    else:
        whole = ClosedForm.rotate(neuron, inputs, basis, model.out_features, scale)
    budget = BoundedBudget(model, model.num_particles)
    return ParticleProblem(feature_map=budget.chunked(whole), loss=rows.loss.to(like))


def _falls_without_bound(potential: Potential, positions: Tensor) -> bool:
    """Whether U does along the line to any of these, as it can with free output weights."""

    def energy_at(deviations: float) -> Tensor:
        points = positions * (deviations * potential.prior_std / positions.norm(dim=1)[:, None])
        return potential.energy(potential.cloud(points))

    return bool((energy_at(2 * FAR) < energy_at(FAR)).any())
