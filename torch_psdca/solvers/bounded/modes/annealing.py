"""Annealed importance sampling of p[g] at frozen duals, by chains outside the training run."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.moves.momentum import Momentum
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.problem import BoundedProblem, Cloud


class Annealed(NamedTuple):
    """All islands' chains, their `[islands, count]` weights, and each island's log ∫ exp(−U)."""

    cloud: Cloud
    weights: Weights
    log_normalisers: Tensor


class Annealer:
    """Moves clouds with the tuned sampler, whichever one the run uses, and counts the work."""

    most_stages = 400  # More follow a colder target faithfully. The last stage takes what is left.

    def __init__(self, problem: BoundedProblem, duals: Tensor, generator: torch.Generator) -> None:
        self.problem = problem
        self.duals = duals
        self.generator = generator
        self.potential = Potential(problem, duals)
        self._sampler = Momentum()
        self._step_size = self._sampler.step_size
        self._annealing_work = 0.0

    @property
    def work(self) -> float:
        """Single-particle gradients on all rows."""
        return self.potential.work + self._annealing_work

    def move(self, cloud: Cloud, moves: int = 1) -> Cloud:
        for _ in range(moves):
            cloud = self._move(self.potential, cloud)
        return cloud

    def anneal(
        self, count: int, kept_sample: float = 0.6, *, islands: int = 1, exact: bool = False
    ) -> Annealed:
        """`count` fresh particles for p[g] on each island.

        They start as draws from the prior, and follow p[β·g] as β rises from 0 to 1. The islands
        move together, and are selected apart.

        Args:
            kept_sample: The share of the effective sample size that each rise of β keeps. More
                finds a mode that appears late, in more stages.
            exact: Whether the way takes exact features, and not the coarse ones.
        """
        problem = self.problem if exact else self.problem.coarse
        potential = Potential(problem, self.duals)
        cloud = potential.draw_prior(islands * count, self.generator)
        weights = Weights(Weights.equal(count, problem.device).log.expand(islands, -1))
        log_volume = problem.feature_map.width / 2 * math.log(2 * math.pi * problem.prior_std**2)
        log_normalisers = self.duals.new_full((islands,), log_volume)
        island_starts = count * torch.arange(islands, device=problem.device)[:, None]
        way_left = 1.0  # 1 − β.
        for stages_left in range(self.most_stages, 0, -1):
            energy = way_left * potential.data_energy(cloud).double().view(islands, count)
            tilts = weights.tilts(energy)
            keeps_enough = (tilts.effective_sizes / weights.effective_size).mean(1) >= kept_sample
            longest = float(tilts.lengths.where(keeps_enough, 0).max())
            share = max(longest, 1 / stages_left**3)
            log_normalisers += (weights.log - share * energy).logsumexp(1)
            way_left *= 1 - share
            parents, weights = weights.tilted(share * energy).resampled(count, self.generator)
            tempered = Potential(problem, (1 - way_left) * self.duals)
            cloud = self._move(tempered, cloud.take((parents + island_starts).flatten()))
            self._annealing_work += tempered.work
            if way_left == 0:
                break
        self._annealing_work += potential.work
        if problem is not self.problem:
            cloud = self.potential.cloud(cloud.positions)
        return Annealed(cloud=cloud, weights=weights, log_normalisers=log_normalisers)

    def _move(self, potential: Potential, cloud: Cloud) -> Cloud:
        moved = self._sampler.move(potential, cloud, self._step_size, self.generator)
        acceptance = float(moved.acceptance)
        if math.isnan(acceptance):
            raise RuntimeError(
                "a search of the particles' space met NaN: the neuron or its gradient is not "
                "finite there. The model and optimizer keep their last good state"
            )
        self._step_size = self._sampler.adapt(self._step_size, acceptance)
        return Cloud(moved.positions, potential.feature_map.features(moved.positions))
