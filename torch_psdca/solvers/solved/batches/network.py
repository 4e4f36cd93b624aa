"""A network whose output weights are free, as they are until the last solve."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.sizes import at_once
from torch_psdca.core.sparse import Inputs, evenly_split
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.split import Rows


class Network(NamedTuple):
    """The three parts of the particles' positions: `[M, width]`, `[M, K]` and `[K]`."""

    hidden_weights: Tensor
    output_weights: Tensor
    intercept: Tensor

    @staticmethod
    def of(problem: SolvedProblem, positions: Tensor) -> "Network":
        width = problem.hidden.width
        outputs = problem.hidden.outputs
        hidden_weights, output_weights, intercepts = positions.split([width, outputs, outputs], 1)
        return Network(problem.hidden.laid_out(hidden_weights), output_weights, intercepts[0])

    def positions(self) -> Tensor:
        intercepts = self.intercept.to(self.output_weights).expand_as(self.output_weights)
        return torch.cat([self.hidden_weights, self.output_weights, intercepts], 1)

    def narrowed(self, directions: int) -> "Network":
        """With so many leading directions alone, which come last."""
        return self._replace(hidden_weights=self.hidden_weights[:, -directions:])

    def widened(self, problem: SolvedProblem) -> "Network":
        """The way back."""
        missing = problem.hidden.width - self.hidden_weights.shape[1]
        if not missing:
            return self
        return self._replace(hidden_weights=functional.pad(self.hidden_weights, (missing, 0)))

    def coefficients(self, problem: SolvedProblem) -> Tensor:
        """β, the factors on the features."""
        return self.output_weights * (problem.scale / len(self.output_weights))

    def predictions(self, problem: SolvedProblem, inputs: Inputs) -> Tensor:
        """In float64."""
        coefficients = self.coefficients(problem).T
        parts = [
            coefficients @ problem.hidden.features(self.hidden_weights, part)
            for part in evenly_split(inputs, at_once(len(self.hidden_weights)))
        ]
        return torch.cat(parts, 1).T.double() + self.intercept


class Centred(NamedTuple):
    """A `network` with the best intercept for some rows, and its `predictions` on them."""

    network: Network
    predictions: Tensor


def centred(problem: SolvedProblem, network: Network, rows: Rows, rounds: int = 4) -> Centred:
    """By Newton's method, with a row's worth of curvature more for the sake of rare labels."""
    predictions = network.predictions(problem, rows.inputs)
    shift = torch.zeros_like(network.intercept, dtype=torch.float64)
    for _ in range(1 if problem.loss.base.quadratic else rounds):
        shifted = predictions + shift
        own_sums = [rows.loss.derivative(shifted).sum(0), rows.loss.curvature(shifted).sum(0)]
        slope, curvature = problem.hidden.summed(torch.stack(own_sums))
        shift = shift - (slope / (curvature + problem.mean_factor)).clamp(-1, 1)
    intercept = (network.intercept + shift).to(network.intercept)
    return Centred(network._replace(intercept=intercept), predictions + shift)
