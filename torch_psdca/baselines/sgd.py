"""Stochastic gradient descent on the loss plus the λ1 term."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_psdca.arguments import count
from torch_psdca.baselines.base import Baseline, descend
from torch_psdca.data import loaders
from torch_psdca.losses import LossChoice
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.solvers.free_particles import ParticleProblem


class SGD(Baseline):
    """θ ← θ − η·[(1/b) Σ ℓ′_i(f_i)·∇h_i(θ) + 2λ1·θ], with η = `lr`. λ2 sets only the start.

    A step takes b = `batch_size` rows with replacement, or all rows. The bracket is M times the
    objective's gradient, as in MFLD. A model of scale 1 has the mean-field scaling, 1/M. A model of
    scale √M has the NTK scaling, 1/√M.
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
        self.param_groups[0]["batch_size"] = batch_size

    def _start(self, like: Tensor, problem: ParticleProblem, generator: torch.Generator) -> Tensor:
        # With mirrored pairs an odd neuron starts at 0. NTK scaling would start at random.
        particles = super()._start(like, problem, generator)
        half = len(like) // 2
        particles[half : 2 * half] = -particles[:half]
        return particles

    def _move(
        self, particles: Tensor, problem: ParticleProblem, lr: float, generator: torch.Generator
    ) -> dict[str, Any]:
        batch = problem
        batch_size = self.param_groups[0]["batch_size"]
        if batch_size is not None:
            shape = (batch_size,)
            rows = torch.randint(problem.rows, shape, generator=generator, device=problem.device)
            on_rows = problem.through(problem.feature_map.on_rows(rows))
            batch = replace(on_rows, loss=problem.loss[rows])
        descend(batch, particles, lr)
        return {"work": (self._state["step"] + 1) * batch.rows / problem.rows}
