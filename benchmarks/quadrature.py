"""The paper's Algorithm 1: SDCA with exact integrals, by quadrature.

A uniform grid whose nodes weigh exp(−U) is a cloud that never needs resampling. The integrand is
smooth and decays like a Gaussian, so this rule's error falls exponentially with the spacing.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.duals import Coordinate
from torch_psdca.solvers.bounded.duals.base import DualUpdate
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.problem import BoundedProblem

MAX_PARAMETERS = 3
NODES = {1: 2001, 2: 241, 3: 81}  # An axis, by dimension. More resolve a colder density.
RADIUS = 12.0  # In prior deviations. More reaches mass further out, and resolves less.
MAX_FEATURES = 2**28  # Nodes times rows: 2 GiB of float64.
EDGE_MASS = 1e-10  # More than this on the outermost nodes means that the grid is too small.
ROUGHNESS = 1e-3  # Of log Z, from every second node to all. The full grid's error is far less.


class Quadrature:
    """p[g] and the objectives, for any duals g, on a float64 problem."""

    def __init__(
        self, problem: BoundedProblem, nodes: int | None = None, radius: float = RADIUS
    ) -> None:
        width, like = problem.feature_map.width, problem.feature_map.inputs
        if width > MAX_PARAMETERS:
            raise ValueError(
                f"quadrature takes up to {MAX_PARAMETERS} parameters a neuron, not {width}"
            )
        nodes = nodes or NODES[width]
        if nodes**width * problem.loss.targets.numel() > MAX_FEATURES:
            raise ValueError(f"{nodes}^{width} nodes are too many for {problem.rows} rows")
        steps = torch.cartesian_prod(*[torch.arange(nodes, device=like.device)] * width)
        steps = steps.reshape(-1, width)
        spacing = 2 * radius * problem.prior_std / (nodes - 1)
        self.problem = problem
        self.cloud = Potential(problem, problem.loss.targets).cloud(
            (steps.to(like.dtype) - (nodes - 1) / 2) * spacing
        )
        self._log_cell = width * math.log(spacing)
        self._edge = ((steps == 0) | (steps == nodes - 1)).any(1)
        self._coarse = (steps % 2 == 0).all(1)

    def weights(self, duals: Tensor) -> Weights:
        """The mass of p[g] at each node."""
        weights = Weights((-self._energy(duals)).log_softmax(0))
        if weights.values[self._edge].sum() > EDGE_MASS:
            raise ValueError("the density reaches the edge of the grid. Raise the radius")
        coarse_mass = weights.values[self._coarse].sum() * 2 ** self.cloud.positions.shape[1]
        if abs(coarse_mass - 1) > ROUGHNESS:
            raise ValueError("the density is too sharp for the grid. Raise the number of nodes")
        return weights

    def predictions(self, duals: Tensor) -> Tensor:
        return self.cloud.features.combine(self.weights(duals).values)

    def dual(self, duals: Tensor) -> float:
        """D(g) = −(1/n) Σ ℓ*_i(g_i) − λ2·log ∫ exp(−U)."""
        problem = self.problem
        log_normaliser = (-self._energy(duals)).logsumexp(0) + self._log_cell
        conjugates = problem.loss.conjugate(duals)
        return float(-conjugates.mean() - problem.lambda2 * log_normaliser)

    def primal(self, duals: Tensor) -> float:
        """P(p[g])."""
        problem, weights = self.problem, self.weights(duals)
        loss = problem.loss.value(self.predictions(duals)).mean()
        decay = weights.values @ self.cloud.positions.square().sum(1)
        negentropy = weights.values @ (weights.log - self._log_cell)
        return float(loss + problem.lambda1 * decay + problem.lambda2 * negentropy)

    def ascend(
        self, duals: Tensor, generator: torch.Generator, update: DualUpdate | None = None
    ) -> Iterator[tuple[Tensor, float]]:
        """Yield g and its exact duality gap after each pass of n updates, without end.

        With the default coordinate steps this is Algorithm 1.
        """
        problem, features, update = self.problem, self.cloud.features, update or Coordinate()
        weights, effort = self.weights(duals), 1
        while True:
            rows = update.draw_rows(problem.rows, generator)
            duals, weights, _, effort = update.reweight(
                problem, features, weights, duals, rows, 1.0, effort
            )
            yield duals, float(problem.fenchel_gap(features.combine(weights.values), duals))

    def _energy(self, duals: Tensor) -> Tensor:
        return Potential(self.problem, duals).energy(self.cloud)
