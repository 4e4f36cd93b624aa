"""Particle Dual Averaging (Nitanda, Wu and Suzuki, 2021)."""

from typing import Any

import torch
from torch import Tensor

from torch_psdca.arguments import count
from torch_psdca.baselines.base import Baseline, shake, slopes
from torch_psdca.data import loaders
from torch_psdca.losses import LossChoice
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.solvers.free_particles import ParticleProblem


class PDA(Baseline):
    """Step t runs ULA on exp(−2·Σ_{s≤t} s·G_s(θ)/(λ2·(t + 1)·(t + 2))), from the last particles.

    G_s is the mean of ℓ′_i(f_i)·h_i(θ) over a minibatch at step s, plus λ1‖θ‖². So the potential is
    PSDCA's, with duals that average the slopes seen so far, and with λ1·t/(t + 2) for λ1. ULA takes
    `steps` steps of η = `lr`. A minibatch is `batch_size` rows with replacement, or all rows.
    """

    def __init__(
        self,
        model: MeanFieldNet,
        data: loaders.Data,
        *,
        loss: LossChoice,
        lambda1: float,
        lambda2: float,
        lr: float,
        seed: int | None = None,
        sample_weight: Any = None,
        steps: int = 10,
        batch_size: int | None = None,
        warm_start: bool = True,
    ) -> None:
        super().__init__(
            model,
            data,
            loss=loss,
            lambda1=lambda1,
            lambda2=lambda2,
            lr=lr,
            seed=seed,
            sample_weight=sample_weight,
            warm_start=warm_start,
        )
        batch_size = None if batch_size is None else count("batch_size", batch_size)
        self.param_groups[0].update(steps=count("steps", steps), batch_size=batch_size)

    def _move(
        self, particles: Tensor, problem: ParticleProblem, lr: float, generator: torch.Generator
    ) -> dict[str, Any]:
        state = self._state
        group = self.param_groups[0]
        t = state["step"] + 1
        features, derivatives = slopes(problem, particles)
        derivatives = derivatives.to(particles)
        slope_sums = t * _batch_terms(derivatives, group["batch_size"], generator)
        if t > 1:
            slope_sums = slope_sums + state["slope_sums"].to(slope_sums)
        coefficients = 2 * slope_sums / ((t + 1) * (t + 2))
        rate = lr / problem.lambda2
        decay = 1 - 2 * rate * problem.lambda1 * t / (t + 2)
        for step in range(group["steps"]):
            known = features if step == 0 else None
            _, gradient = problem.feature_map.coarse.gradient(particles, coefficients, known)
            particles.mul_(decay).sub_(gradient, alpha=rate)
            shake(particles, 2 * lr, generator)
        return {"work": state["work"] + group["steps"], "slope_sums": slope_sums}


def _batch_terms(derivatives: Tensor, batch_size: int | None, generator: torch.Generator) -> Tensor:
    """Each row's part in the mean of ℓ′ over a minibatch, or over all rows."""
    if batch_size is None:
        return derivatives / len(derivatives)
    shape = (batch_size,)
    rows = torch.randint(len(derivatives), shape, generator=generator, device=derivatives.device)
    return torch.zeros_like(derivatives).index_add_(0, rows, derivatives[rows] / batch_size)
