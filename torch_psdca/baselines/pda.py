"""Particle Dual Averaging (Nitanda, Wu and Suzuki, 2021)."""

from typing import Any

import torch
from torch import Tensor

from torch_psdca.arguments import count
from torch_psdca.baselines.base import Baseline, shake, slopes
from torch_psdca.data import loaders
from torch_psdca.losses import LossChoice
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.solvers.problem import Problem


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
        )
        batch_size = None if batch_size is None else count("batch_size", batch_size)
        self.param_groups[0].update(steps=count("steps", steps), batch_size=batch_size)

    def _move(
        self, particles: Tensor, problem: Problem, lr: float, generator: torch.Generator
    ) -> dict[str, Any]:
        state, group, feature_map = self._state, self.param_groups[0], problem.feature_map.coarse
        t, batch_size, rate = state["step"] + 1, group["batch_size"], lr / problem.lambda2
        features, derivatives = slopes(problem, particles)
        terms = derivatives.to(particles) / (batch_size or problem.rows)
        if batch_size:
            rows = torch.randint(
                problem.rows, (batch_size,), generator=generator, device=terms.device
            )
            terms = torch.zeros_like(terms).index_add_(0, rows, terms[rows])
        sums = t * terms + (state["slope_sums"].to(terms) if t > 1 else 0)
        coefficients = 2 * sums / ((t + 1) * (t + 2))
        for step in range(group["steps"]):
            _, gradient = feature_map.gradient(particles, coefficients, None if step else features)
            particles.mul_(1 - 2 * rate * problem.lambda1 * t / (t + 2)).sub_(gradient, alpha=rate)
            shake(particles, 2 * lr, generator)
        return {"work": state["work"] + group["steps"], "slope_sums": sums}
