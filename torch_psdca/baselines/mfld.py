"""Mean-field Langevin dynamics: noisy gradient descent on the particles."""

from typing import Any

import torch
from torch import Tensor

from torch_psdca.baselines.base import Baseline, descend, shake
from torch_psdca.solvers.free_particles import ParticleProblem


class MFLD(Baseline):
    """θ ← θ − η·[(1/n) Σ ℓ′_i(f_i)·∇h_i(θ) + 2λ1·θ] + √(2λ2η)·ξ, with η = `lr`.

    It targets the same optimum as PSDCA, with a bias that grows with η.
    """

    def _move(
        self, particles: Tensor, problem: ParticleProblem, lr: float, generator: torch.Generator
    ) -> dict[str, Any]:
        descend(problem, particles, lr)
        shake(particles, 2 * problem.lambda2 * lr, generator)
        return {"work": self._state["work"] + 1}
