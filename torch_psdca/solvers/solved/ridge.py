"""The output weights of given particles: a ridge problem on their features.

With β = R·a/M and an intercept b, it minimises Σ ℓ_i(Σ_m β_m·φ_mi + b) + ρ·‖β‖²/2, where
ρ = 2·n·λ1·M/R². The unknowns are one array z, `[M + 1, K]`, with b last.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.conjugate_gradients import conjugate_gradients
from torch_psdca.core.sizes import divided_up
from torch_psdca.core.sparse import Inputs, collected
from torch_psdca.losses.hessian import Root
from torch_psdca.solvers.solved.hidden import Block
from torch_psdca.solvers.solved.problem import SolvedProblem

FIRST_ITERATIONS = 4  # Of conjugate gradients, before a run has seen how many it needs.
# A Gram matrix's diagonal gets so many times the rounding of a short sum. A long one, as a GPU
# makes, can leave it indefinite, and the jitter then grows. More takes more iterations.
FIRST_JITTER = 4.0
JITTER_GROWTH = 10.0
MOST_JITTER = 1e5


class Factor(NamedTuple):
    """Cholesky factors. One that `has_failed` is replaced by that of the diagonal alone."""

    lower: Tensor
    has_failed: Tensor


class Solution(NamedTuple):
    """z, with the predictions and duals of this rank's rows.

    `residuals` is what each conjugate-gradient step left of the objective, in nats.
    """

    z: Tensor
    predictions: Tensor
    duals: Tensor
    residuals: Tensor


class Ridge:
    """The problem for these hidden weights. Only `solve` and `sound_factor` wait for a GPU.

    Attributes:
        ridge: ρ.
        nat: nλ2, which is one nat for each particle in the objective's units.
        penalty: The ridge on each row of z, `[M + 1, 1]`.
    """

    gram_rows = 8  # The preconditioner takes so many rows a particle. Fewer need more iterations.
    strips = 4  # The Gram matrix is made in so many. More skip more of its upper half.
    most_newton_steps = 30  # In `solve`.
    most_halvings = 16  # Of each of those steps.
    least_fall = 1e-3  # A step that lowers the objective by fewer nats is the last.

    def __init__(self, problem: SolvedProblem, weights: Tensor) -> None:
        self.problem = problem
        self.hidden = problem.hidden
        self.weights = weights
        count = len(weights)
        self.nat = problem.rows * problem.lambda2
        self.ridge = 2 * problem.rows * problem.lambda1 * count / problem.scale**2
        # An intercept is all but free. One that the model lacks has a feature of 0, and stays at 0.
        self._constant = 1.0 if problem.has_intercept else 0.0
        on_intercept = 1e-9 * self.ridge if problem.has_intercept else self.ridge
        on_weights = problem.loss.targets.new_full((count, 1), self.ridge)
        self.penalty = functional.pad(on_weights, (0, 0, 0, 1), value=on_intercept)
        can_keep = count * len(problem.loss) <= self.hidden.kept_size
        self._kept_blocks = list(self.hidden.blocks(weights)) if can_keep else None

    def blocks(self, stride: int = 1) -> Iterable[Block]:
        if self._kept_blocks is None:
            return self.hidden.blocks(self.weights, stride)
        return [block._replace(features=block.features[:, ::stride]) for block in self._kept_blocks]

    def predictions(self, z: Tensor) -> Tensor:
        parts = (self.predict(block, z) for block in self.blocks())
        predictions: Tensor = collected(parts, len(self.problem.loss))
        return predictions

    def correlations(self, values: Tensor) -> Tensor:
        """The transpose of `predictions`, summed over all ranks."""
        return self.hidden.sum(self.correlate(b, values[b.rows]) for b in self.blocks())

    def energy(self, z: Tensor, predictions: Tensor) -> Tensor:
        """The objective, in nats for each particle."""
        losses = self.hidden.summed(self.problem.loss.value(predictions).sum())
        return (losses + (self.penalty * z.square()).sum() / 2) / self.nat

    def gram(self, curvature: Tensor) -> Tensor:
        """The lower half of Σ_i w_i·φ_i·φ_iᵀ, with the intercept's row, from some of the rows."""
        count = len(self.weights)
        rows = count * self.gram_rows
        if self._kept_blocks is None:  # Each iteration makes the features again, so more rows pay.
            rows *= self.gram_rows
        stride = max(1, self.problem.rows // rows)

        def term(block: Block) -> Tensor:
            rows_stood_for = (block.rows.stop - block.rows.start) / block.features.shape[1]
            return self.gram_of(block, curvature[block.rows][::stride] * rows_stood_for)

        return self.hidden.sum(term(block) for block in self.blocks(stride))

    def gram_of(self, block: Block, row_weights: Tensor) -> Tensor:
        """One block's term of `gram`."""
        count = len(self.weights)
        height = divided_up(count, self.strips)
        features = block.features.contiguous()
        scaled = features * row_weights.to(features.dtype)
        strips = []
        for stop in range(height, count + height, height):
            strip = scaled[stop - height : stop] @ features[:stop].T
            strips.append(functional.pad(strip, (0, count + 1 - strip.shape[1])))
        last_row = torch.cat([scaled.sum(1).double(), row_weights.sum()[None]])
        return torch.vstack([torch.cat(strips).double(), last_row * self._constant])

    def factor(self, predictions: Tensor, jitter: float) -> Factor:
        """Of a rough Hessian."""
        return self.factor_of(*self._curvatures(predictions), self.penalty, jitter)

    def factor_of(self, gram: Tensor, totals: Tensor, penalty: Tensor, jitter: float) -> Factor:
        """One for all outputs, unless they weigh apart, as their curvatures' `totals` say."""
        hessians = gram.clone()[None]
        if self.problem.loss.weighs_outputs_apart:
            hessians = hessians * (totals / totals.mean()).nan_to_num(1)[:, None, None]
        rounding = len(self.weights) ** 0.5 * torch.finfo(self.weights.dtype).eps
        diagonal = hessians.diagonal(dim1=1, dim2=2).mul_(1 + jitter * rounding).add_(penalty.T)
        lower, status = torch.linalg.cholesky_ex(hessians)
        has_failed = status != 0
        lower.masked_fill_(has_failed[:, None, None], 0)
        lower.diagonal(dim1=1, dim2=2).add_(diagonal.sqrt() * has_failed[:, None])
        return Factor(lower, has_failed.any())

    def sound_factor(self, gram: Tensor, totals: Tensor, penalty: Tensor, jitter: float) -> Tensor:
        """With this jitter, or as much more as the rounding in the Gram matrix needs."""
        factor = self.factor_of(gram, totals, penalty, jitter)
        while factor.has_failed and jitter < MOST_JITTER:
            jitter *= JITTER_GROWTH
            factor = self.factor_of(gram, totals, penalty, jitter)
        return factor.lower

    def _curvatures(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """The Gram matrix, and each output's total."""
        curvature = self.problem.loss.curvature(predictions)
        totals = curvature.sum(0)
        if self.problem.loss.weighs_outputs_apart:
            totals = self.hidden.summed(totals)
        return self.gram(curvature.mean(1)), totals

    def hessian_times(self, root: Root, direction: Tensor) -> Tensor:
        """That of the loss alone, whose `root` on each row is given."""
        terms = (
            self.correlate(block, root[block.rows].squared(self.predict(block, direction)))
            for block in self.blocks()
        )
        return self.hidden.sum(terms)

    def newton(self, z: Tensor, around: Tensor, factor: Tensor, iterations: int) -> Solution:
        """The minimum of the loss's quadratic form `around` some predictions, starting from z.

        The predictions from before a move are nearly right after it, though z is far off.
        """
        loss = self.problem.loss
        slopes = loss.derivative(around)
        root = loss.root(around)

        def duals(rows: slice, predictions: Tensor) -> Tensor:
            return slopes[rows] + root[rows].squared(predictions - around[rows])

        def loss_gradient(block: Block) -> Tensor:
            return self.correlate(block, duals(block.rows, self.predict(block, z)))

        gradient = self.hidden.sum(loss_gradient(block) for block in self.blocks())
        iterates = conjugate_gradients(
            lambda direction: self.hessian_times(root, direction) + self.penalty * direction,
            -gradient - self.penalty * z,
            start=z,
            precondition=partial(preconditioned, factor),
            # Outputs that the loss does not couple are separate problems.
            axes=(0, 1) if loss.base.coupled else (0,),
        )
        taken = [next(iterates) for _ in range(iterations)]
        solved = taken[-1].solution
        predictions = self.predictions(solved)
        return Solution(
            z=solved,
            predictions=predictions,
            duals=duals(slice(None), predictions),
            residuals=torch.stack([step.squared_residual for step in taken]) / (2 * self.nat),
        )

    def solve(
        self, iterations: int, guess: Tensor | None = None, least_share: float = 0.0
    ) -> Solution:
        """From afar, by Newton steps that a line search shortens. `guess` is of the predictions.

        For a rough solve, it ends on a step that makes under `least_share` of the whole fall.
        """
        loss = self.problem.loss
        z = self.penalty.new_zeros(len(self.penalty), self.hidden.outputs)
        predictions = z.new_zeros(len(loss), self.hidden.outputs)
        energy = first_energy = float(self.energy(z, predictions))
        around = predictions if guess is None else guess
        for step in range(self.most_newton_steps):
            if step == 0 or not loss.base.quadratic:
                factor = self.sound_factor(*self._curvatures(around), self.penalty, FIRST_JITTER)
            found = self.newton(z, around, factor, iterations)
            before = energy
            for halvings in range(self.most_halvings):
                length = 0.5**halvings
                trial_z = z.lerp(found.z, length)
                trial_predictions = predictions.lerp(found.predictions, length)
                trial_energy = float(self.energy(trial_z, trial_predictions))
                if trial_energy < energy:
                    z = trial_z
                    predictions = trial_predictions
                    energy = trial_energy
                    break
            # A step around the guess may have gained little only because the guess was bad.
            least_fall = max(self.least_fall, least_share * (first_energy - energy))
            if before - energy < least_fall and around is not guess:
                break
            around = predictions
        duals = loss.derivative(predictions)
        return Solution(z=z, predictions=predictions, duals=duals, residuals=found.residuals)

    def gradient(self, solution: Solution) -> Tensor:
        """That of `energy` by each particle's hidden weights."""
        output_weights = (len(self.weights) * solution.z[:-1]).to(self.weights.dtype)
        duals = solution.duals.to(self.weights.dtype)

        def term(index: int, rows: slice, inputs: Inputs) -> Tensor:
            if self._kept_blocks is None:
                features = self.hidden.features(self.weights, inputs)
            else:
                features = self._kept_blocks[index].features
            pulls = output_weights @ duals[rows].T
            return self.hidden.pullback(self.weights, inputs, features, pulls)

        pieces = enumerate(self.hidden.pieces(len(self.weights)))
        gradient = self.hidden.sum(term(index, *piece) for index, piece in pieces)
        return (gradient / self.nat).to(self.weights.dtype)

    def predict(self, block: Block, z: Tensor) -> Tensor:
        outputs = z[:-1].T.to(block.features.dtype) @ block.features
        return outputs.T + z[-1] * self._constant

    def correlate(self, block: Block, values: Tensor) -> Tensor:
        by_intercept = values.sum(0, keepdim=True) * self._constant
        by_output = values.T.to(block.features.dtype).contiguous()  # A thin product is faster so.
        by_weights = (by_output @ block.features.T).T
        return torch.cat([by_weights.double(), by_intercept])


def preconditioned(factor: Tensor, residual: Tensor) -> Tensor:
    """Solve with one Cholesky `factor` for all outputs, or with one for each."""
    is_shared = len(factor) == 1
    columns = residual[None] if is_shared else residual.T[:, :, None]
    half = torch.linalg.solve_triangular(factor, columns, upper=False)
    solved: Tensor = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    return solved[0] if is_shared else solved[:, :, 0].T
