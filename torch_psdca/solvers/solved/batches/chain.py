"""Steps with momentum on both layers, each on one batch of rows.

The force is the batch's estimate of ∇U. No noise is added, since that of the batches already
exceeds the objective's. The mean of an epoch's steps has little of either.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.precision import ROUNDING
from torch_psdca.core.sparse import Inputs
from torch_psdca.losses import RowLoss
from torch_psdca.solvers.solved.batches.network import Network
from torch_psdca.solvers.solved.problem import SolvedProblem


class _Layer:
    """Weights with momentum. All particles share a direction's step, so they stay exchangeable."""

    momentum = 0.85  # More averages over more batches, and overshoots more.
    memory = 10  # The steps that a direction's mean square force is taken over.

    def __init__(self, weights: Tensor, prior_std: float, shared_dims: tuple[int, ...]) -> None:
        # The prior shrinks an unused weight for ever, and subnormal numbers are slow.
        self.weights = functional.hardshrink(weights, ROUNDING * prior_std)
        self._velocity = torch.zeros_like(self.weights)
        self._shared_dims = shared_dims
        self._decay = prior_std**-2
        # A weaker force counts as this one, so that the prior alone shrinks the weights gently.
        self._least_square = prior_std**-6
        self._mean_square = weights.new_zeros(())

    def step(self, loss_force: Tensor, length: float, count: int) -> None:
        """It moves by about `length`, whatever the force. `count` numbers the steps, from 1."""
        force = loss_force.add_(self.weights, alpha=self._decay)
        self._velocity.lerp_(force, 1 - self.momentum)
        square = force.square_().mean(self._shared_dims, keepdim=True)
        self._mean_square = self._mean_square.lerp(square, 1 / min(count, self.memory))
        sizes = self._mean_square.clamp(min=self._least_square).rsqrt_()
        self.weights.addcmul_(self._velocity, sizes, value=-length)


class Chain:
    """The particles during one epoch. It works on copies, and never waits for a GPU.

    Attributes:
        mean: That of the networks that have been remembered.
    """

    warm_up = 5  # The step rises over so many, while its size is being measured.
    output_ratio = 2.5  # A particle's output weights move so many times as far as a hidden one.
    intercept_rate = 0.5  # The share of its Newton step. More follows the batches' noise.

    def __init__(
        self, problem: SolvedProblem, start: Network, step_size: float, curvature: Tensor
    ) -> None:
        """`curvature` is the loss's mean for each output."""
        self._problem = problem
        std = problem.prior_std
        self._hidden = _Layer(start.hidden_weights, std, shared_dims=(0,))
        self._output = _Layer(start.output_weights, std, shared_dims=(0, 1))
        self._intercept = start.intercept.to(torch.float64, copy=True)
        self._intercept_step = self.intercept_rate / curvature
        self._own_share = len(problem.loss) / problem.rows
        # How far this rank's mean dual has lain from that of all. It saves an exchange a step.
        self._own_offset = torch.zeros_like(self._intercept)
        self._length = step_size
        self._output_ratio = self.output_ratio / math.sqrt(problem.hidden.outputs)
        self._steps = 0
        self._remembered = 0
        self.mean = Network(*(part.clone() for part in self.network))

    @property
    def network(self) -> Network:
        """It changes with the next step."""
        return Network(self._hidden.weights, self._output.weights, self._intercept)

    def step(self, inputs: Inputs, loss: RowLoss, rows_stood_for: float) -> Tensor:
        """Each row of this rank's batch stands for so many. Returns their duals."""
        problem = self._problem
        hidden = problem.hidden
        weights, output_weights, intercept = self.network
        features = hidden.features(weights, inputs)
        outputs = (output_weights.T @ features).T
        duals = loss.derivative(intercept.add(outputs, alpha=problem.scale / len(weights)))

        # The intercept takes the duals' mean, whose direction would otherwise set every step.
        own_mean = duals.mean(0)
        factor = rows_stood_for * problem.scale * problem.coupling
        pulls = (duals - (own_mean - self._own_offset)).mul_(factor)
        pulls = pulls.to(weights.dtype).T.contiguous()

        hidden_force, output_force, mean_dual = hidden.summed_together(
            hidden.pullback(weights, inputs, features, output_weights @ pulls),
            (pulls @ features.T).T,
            (own_mean * self._own_share).to(weights.dtype),
        )
        intercept.addcmul_(mean_dual, self._intercept_step, value=-1)
        if hidden.ranks.share_rows:
            self._own_offset.lerp_(own_mean - mean_dual, 1 / min(self._steps + 1, _Layer.memory))
        self._steps += 1
        length = self._length * min(self._steps / self.warm_up, 1)
        self._hidden.step(hidden_force, length, self._steps)
        self._output.step(output_force, self._output_ratio * length, self._steps)
        return duals

    def remember(self) -> None:
        self._remembered += 1
        for mean, present in zip(self.mean, self.network, strict=True):
            mean.lerp_(present, 1 / self._remembered)
