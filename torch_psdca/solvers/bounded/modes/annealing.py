"""Annealed importance sampling of p[g] at frozen duals, by chains outside the training run."""

import math

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.moves.momentum import Momentum
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.problem import Problem

MAX_STAGES = 400  # More follow a colder target faithfully. The last stage takes what is left.


class Annealer:
    """Moves clouds with the tuned sampler, whichever one the run uses, and counts the work.

    Attributes:
        work: Single-particle gradients on all rows.
    """

    def __init__(self, problem: Problem, duals: Tensor, generator: torch.Generator) -> None:
        self.problem, self.duals, self.generator = problem, duals, generator
        self.potential = Potential(problem, duals)
        self._sampler = Momentum()
        self._step_size = self._sampler.step_size
        self._annealing_work = 0.0

    @property
    def work(self) -> float:
        return self.potential.work + self._annealing_work

    def move(self, cloud: Cloud, moves: int = 1) -> Cloud:
        for _ in range(moves):
            cloud = self._move(self.potential, cloud)
        return cloud

    def anneal(
        self, count: int, kept: float, islands: int = 1, exact: bool = False
    ) -> tuple[Cloud, Weights, Tensor]:
        """`count` fresh particles for p[g] on each island, with its estimate of log ∫ exp(−U).

        They start as draws from the prior, and follow p[β·g] as β rises from 0 to 1. Each rise
        keeps the share `kept` of the effective sample size. The islands move together, and are
        selected apart: the weights are `[islands, count]`. Unless the way must be `exact`, it
        takes the coarse features.
        """
        problem, generator = self.problem if exact else self.problem.coarse, self.generator
        potential, device = Potential(problem, self.duals), self.duals.device
        cloud = potential.draw_prior(islands * count, generator)
        weights = Weights(Weights.equal(count, device).log.expand(islands, -1))
        log_volume = problem.feature_map.width / 2 * math.log(2 * math.pi * problem.prior_std**2)
        log_normalisers = self.duals.new_full((islands,), log_volume)
        firsts = count * torch.arange(islands, device=device)[:, None]
        left = 1.0
        for stage in range(1, MAX_STAGES + 1):
            energy = left * potential.data_energy(cloud).double().view(islands, count)
            lengths, sizes, _ = weights.tilts(energy)
            allowed = lengths * ((sizes / weights.effective_size).mean(1) >= kept)
            share = max(float(allowed.max()), 1 / (MAX_STAGES + 1 - stage) ** 3)
            log_normalisers += (weights.log - share * energy).logsumexp(1)
            left *= 1 - share
            parents, weights = weights.tilted(share * energy).resampled(count, generator)
            tempered = Potential(problem, (1 - left) * self.duals)
            cloud = self._move(tempered, cloud.take((parents + firsts).flatten()))
            self._annealing_work += tempered.work
            if left == 0:
                break
        self._annealing_work += potential.work
        if problem is not self.problem:
            cloud = self.potential.cloud(cloud.positions)
        return cloud, weights, log_normalisers

    def _move(self, potential: Potential, cloud: Cloud) -> Cloud:
        positions, acceptance = self._sampler.move(
            potential, cloud, self._step_size, self.generator
        )
        if math.isnan(rate := float(acceptance)):
            raise RuntimeError(
                "a search of the particles' space met NaN: the neuron or its gradient is not "
                "finite there. The model and optimizer keep their last good state"
            )
        self._step_size = self._sampler.adapt(self._step_size, rate)
        return Cloud(positions, potential.feature_map.features(positions))
