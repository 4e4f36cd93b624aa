"""The output weights of given particles: a ridge problem on their features.

With β = R·a/M and an intercept b, it minimises Σ ℓ_i(Σ_m β_m·φ_mi + b) + ρ·‖β‖²/2, where
ρ = 2·n·λ1·M/R². The unknowns are one array z, `[M + 1, K]`, with b last.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.solved.hidden import Block, Hidden

GRAM_ROWS = 8  # To a particle, for the preconditioner. Fewer need more conjugate gradients.
STRIPS = 4  # Of the Gram matrix, whose upper half is skipped. More skip more, in smaller products.
JITTER = 4.0  # Times the Gram matrix's rounding. Less can leave it indefinite.
MOST_NEWTON, LENGTHS = 30, 16  # From afar: Newton steps, and halvings of each that are tried.
SOLVED = 1e-3  # In nats: a fall of the objective that ends those steps.


class Solution(NamedTuple):
    """z, with the predictions and duals of this rank's rows.

    `residuals` is what each conjugate-gradient step left of the objective, in nats.
    """

    z: Tensor
    predictions: Tensor
    duals: Tensor
    residuals: Tensor


class Ridge:
    """The problem for these hidden weights. Nothing in it but `solve` waits for a GPU."""

    def __init__(self, problem: Problem[Hidden], weights: Tensor) -> None:
        self.problem, self.hidden, self.weights = problem, problem.feature_map, weights
        count, self.heat = len(weights), problem.rows * problem.lambda2
        self.ridge = 2 * problem.rows * problem.lambda1 * count / self.hidden.scale**2
        # An intercept is free. One that the model lacks has no column, and is held at 0.
        penalty = problem.loss.targets.new_full((count, 1), self.ridge)
        last = self.ridge * (1e-9 if self.hidden.intercept else 1)
        self.penalty = functional.pad(penalty, (0, 0, 0, 1), value=last)
        kept = count * len(problem.loss) <= self.hidden.room
        self._blocks = list(self.hidden.blocks(weights)) if kept else None

    def blocks(self, stride: int = 1) -> Iterable[Block]:
        if self._blocks is None:
            return self.hidden.blocks(self.weights, stride)
        return [block._replace(features=block.features[:, ::stride]) for block in self._blocks]

    def predict(self, block: Block, z: Tensor) -> Tensor:
        outputs = z[:-1].T.to(block.features.dtype) @ block.features
        return outputs.T + z[-1] * self.hidden.intercept

    def correlate(self, block: Block, values: Tensor) -> Tensor:
        """The transpose of `predict`."""
        last = values.sum(0, keepdim=True) * self.hidden.intercept
        rows = values.T.to(block.features.dtype).contiguous()  # A thin product is faster so.
        return torch.cat([(rows @ block.features.T).T.double(), last])

    def gram(self, curvature: Tensor) -> Tensor:
        """The lower half of Σ_i w_i·φ_i·φ_iᵀ, with the intercept's row, from some of the rows."""
        count = len(self.weights)
        # Where each product has to make the features again, more rows pay.
        rows = count * (GRAM_ROWS**2 if self._blocks is None else GRAM_ROWS)
        stride, size = max(1, self.problem.rows // rows), -(-count // STRIPS)

        def term(block: Block) -> tuple[Tensor, Tensor]:
            features = block.features.contiguous()
            weights = curvature[block.rows][::stride] * (len(block.inputs) / features.shape[1])
            scaled = features * weights.to(features.dtype)
            ends = range(size, count + size, size)
            strips = [scaled[end - size : end] @ features[:end].T for end in ends]
            lower = [functional.pad(strip, (0, count + 1 - strip.shape[1])) for strip in strips]
            border = torch.cat([scaled.sum(1).double(), weights.sum()[None]])
            return torch.cat(lower).double(), border * self.hidden.intercept

        return torch.vstack(self.hidden.sums(term(block) for block in self.blocks(stride)))

    def factor(self, predictions: Tensor) -> Tensor:
        """Cholesky factors of a rough Hessian: one for all outputs, unless they weigh apart."""
        loss = self.problem.loss
        curvature = loss.curvature(predictions)
        gram = self.gram(curvature.mean(1))[None]
        if loss.factors is not None and loss.factors.shape[1] > 1:
            totals = self.hidden.summed(curvature.sum(0))
            gram = gram * (totals / totals.mean()).nan_to_num(1)[:, None, None]
        rounding = JITTER * len(self.weights) ** 0.5 * torch.finfo(self.weights.dtype).eps
        gram.diagonal(dim1=1, dim2=2).mul_(1 + rounding).add_(self.penalty.T)
        factor: Tensor = torch.linalg.cholesky_ex(gram).L
        return factor

    def newton(self, z: Tensor, around: Tensor, factor: Tensor, iterations: int) -> Solution:
        """The minimum of the loss's quadratic form `around` some predictions, starting from z.

        Those of the particles before a move are nearly right after it, though z is far off.
        """
        loss = self.problem.loss
        slopes, root = loss.derivative(around), loss.root(around)

        def duals(rows: slice, predictions: Tensor) -> Tensor:
            return slopes[rows] + root[rows].squared(predictions - around[rows])

        def gradient(block: Block) -> tuple[Tensor]:
            return (self.correlate(block, duals(block.rows, self.predict(block, z))),)

        def product(block: Block) -> tuple[Tensor]:
            return (
                self.correlate(block, root[block.rows].squared(self.predict(block, direction))),
            )

        residual = -self.hidden.sums(gradient(b) for b in self.blocks())[0] - self.penalty * z
        direction = _preconditioned(factor, residual)
        # Outputs that the loss does not couple are separate problems, each with its own steps.
        axes, norms = (0, 1) if loss.base.coupled else (0,), []
        norm = (residual * direction).sum(axes)
        for _ in range(iterations):
            image = (
                self.hidden.sums(product(b) for b in self.blocks())[0] + self.penalty * direction
            )
            length = (norm / (direction * image).sum(axes)).nan_to_num(0, 0, 0)
            z, residual = z + length * direction, residual - length * image
            improved, previous = _preconditioned(factor, residual), norm
            norms.append((norm := (residual * improved).sum(axes)).sum())
            direction = improved + (norm / previous).nan_to_num(0, 0, 0) * direction
        predictions = self.predictions(z)
        residuals = torch.stack(norms) / (2 * self.heat)
        return Solution(z, predictions, duals(slice(None), predictions), residuals)

    def predictions(self, z: Tensor) -> Tensor:
        return torch.cat([self.predict(block, z) for block in self.blocks()])

    def energy(self, z: Tensor, predictions: Tensor) -> Tensor:
        """The objective, in nats for each particle."""
        losses = self.hidden.summed(self.problem.loss.value(predictions).sum())
        return (losses + (self.penalty * z.square()).sum() / 2) / self.heat

    def solve(self, iterations: int, around: Tensor | None = None) -> Solution:
        """From afar, by Newton steps that a line search shortens."""
        z = self.penalty.new_zeros(len(self.penalty), self.hidden.outputs)
        predictions = z.new_zeros(len(self.problem.loss), self.hidden.outputs)
        energy = float(self.energy(z, predictions))
        for step in range(MOST_NEWTON):
            centre = predictions if step or around is None else around
            if not (step and self.problem.loss.base.quadratic):
                factor = self.factor(centre)
            found, before = self.newton(z, centre, factor, iterations), energy
            for length in (0.5**k for k in range(LENGTHS)):
                trial = z.lerp(found.z, length), predictions.lerp(found.predictions, length)
                if (lower := float(self.energy(*trial))) < energy:
                    (z, predictions), energy = trial, lower
                    break
            if before - energy < SOLVED and centre is not around:
                break
        return Solution(z, predictions, self.problem.loss.derivative(predictions), found.residuals)

    def gradient(self, solution: Solution) -> tuple[Tensor, Tensor]:
        """That of `energy` by each particle's hidden weights, and the particles' mean of h²."""
        weights, count = self.weights, len(self.weights)
        outputs = (count * solution.z[:-1]).to(weights.dtype)
        duals = solution.duals.to(weights.dtype)

        def term(block: Block) -> tuple[Tensor, Tensor]:
            pulls = outputs @ duals[block.rows].T
            squares = torch.linalg.vector_norm(block.features, dim=1).square()
            return self.hidden.pullback(weights, block, pulls), squares

        gradient, squares = self.hidden.sums(term(block) for block in self.blocks())
        mean_square = squares @ outputs.double().square() / (count * self.problem.rows)
        return (gradient / self.heat).to(weights.dtype), mean_square


def _preconditioned(factor: Tensor, residual: Tensor) -> Tensor:
    columns = residual[None] if len(factor) == 1 else residual.T[:, :, None]
    half = torch.linalg.solve_triangular(factor, columns, upper=False)
    solved: Tensor = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    return solved[0] if len(factor) == 1 else solved[:, :, 0].T
