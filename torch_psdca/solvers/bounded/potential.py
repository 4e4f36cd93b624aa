"""The potential U, whose Gibbs density p[g] ∝ exp(−U) the samplers draw from."""

import copy
import math

import torch
from torch import Tensor

from torch_psdca.core.precision import ROUNDING
from torch_psdca.core.randomness import normal
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.problem import BoundedProblem, Cloud


class Potential:
    """U(θ) = Φ(θ) + ‖θ‖²/(2σ²) at fixed duals, with Φ = Σ g_i·h_i(θ)/(nλ2) and σ² = λ2/(2λ1).

    Attributes:
        scaled_duals: g/(nλ2).
        work: The single-particle gradients on all rows made so far. Features alone, or a gradient
            from known features, are a half each.
    """

    def __init__(self, problem: BoundedProblem, duals: Tensor) -> None:
        self.problem = problem
        self.feature_map = problem.feature_map
        self.scaled_duals = (problem.coupling * duals).to(problem.like.dtype)
        self.prior_std = problem.prior_std
        self.work = 0.0

    def coarse(self) -> "Potential":
        """This potential, or a faster one of lower precision that counts its own work."""
        problem = self.problem.coarse
        if problem is self.problem:
            return self
        result = copy.copy(self)
        result.problem = problem
        result.feature_map = problem.feature_map
        result.work = 0.0
        return result

    def cloud(self, positions: Tensor) -> Cloud:
        self.work += len(positions) / 2
        return Cloud(positions, self.feature_map.features(positions))

    def draw_prior(self, count: int, generator: torch.Generator) -> Cloud:
        """Exact draws from p[0], on which a user's neuron is held to its bound."""
        draws = normal((count, self.feature_map.width), self.feature_map.inputs, generator)
        cloud = self.cloud(draws.mul_(self.prior_std))
        if self.feature_map.may_break_bound:
            _require_bounded(cloud.features)
        return cloud

    def data_energy(self, cloud: Cloud) -> Tensor:
        """Φ, `[M]`."""
        return cloud.features.pair(self.scaled_duals)

    def energy(self, cloud: Cloud) -> Tensor:
        """U, `[M]`."""
        norms = torch.linalg.vector_norm(cloud.positions, dim=1)
        return self.data_energy(cloud).addcmul_(norms, norms, value=0.5 / self.prior_std**2)

    def data_gradient(
        self, positions: Tensor, known: FeatureSet | None = None
    ) -> tuple[Cloud, Tensor]:
        """The cloud at `positions`, whose features may be `known`, and ∇Φ, `[M, p]`."""
        is_reused = known is not None and self.feature_map.reuses_features
        self.work += len(positions) / 2 if is_reused else len(positions)
        features, gradient = self.feature_map.gradient(positions, self.scaled_duals, known)
        return Cloud(positions, features), gradient

    def gradient(self, positions: Tensor, known: FeatureSet | None = None) -> tuple[Cloud, Tensor]:
        """As `data_gradient`, but ∇U."""
        cloud, gradient = self.data_gradient(positions, known)
        return cloud, gradient.add(positions, alpha=self.prior_std**-2)


def activation_range(features: FeatureSet) -> tuple[float, float]:
    """The least and the most. Both are NaN if any activation is."""
    ends = [torch.stack(block.activations.aminmax()) for _, block in features.blocks()]
    low, high = torch.stack(torch.cat(ends).aminmax()).tolist()
    return low, high


def _require_bounded(features: FeatureSet) -> None:
    low, high = activation_range(features)
    if math.isnan(low):
        raise RuntimeError("the neuron returned NaN for particles drawn from the prior")
    if max(-low, high) > 1 + ROUNDING:
        raise ValueError(
            f"a neuron must stay within ±1, but this one ranges from {low:g} to {high:g}. "
            "Bound it and use the model's scale for larger outputs, or pass Readout(neuron)"
        )
