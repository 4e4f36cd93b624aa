"""The sizes of the mini-batch phase, and its rule for stopping."""

import math
from dataclasses import dataclass

from torch_psdca.core.sizes import Proportional
from torch_psdca.core.sparse import dense
from torch_psdca.solvers.solved.problem import SolvedProblem


@dataclass(frozen=True)
class Schedule:
    """Its defaults are for a run on many rows.

    Attributes:
        particles: For one output and up to so many directions. More fit finer detail, more slowly.
        batch: Its rows, by all the rows. More make a step's noise and its overhead smaller.
        gpu_batch: The least on a GPU, which launches would otherwise bound.
        first_weights: The first epoch trains about so many hidden weights. More see finer detail
            at once, and fit more noise.
        first_dropped: It leaves out directions with at most this share of the inputs' variance.
        first_steps: In the first epoch, for up to `base_targets`, which count rows × outputs.
            Fewer can stop a slow start.
        growth: Of the steps from one epoch to the next. More sees slower gains, in more time.
        step_size: How far the first steps move a hidden weight, in prior deviations.
        sparse_step: The same on sparse rows, whose prior narrows with their width, in units of θ.
            Too few rows inform a column to undo the noise of more. Less can stop a slow start.
        usual_scale: Beyond this R they are shorter, so that they move the predictions no further.
        slowing: Of the step from one epoch to the next.
        braking: The same after an idle epoch, which the steps' noise may have spoilt.
        cooling: The factor on λ1 from one epoch to the next. Less can pass the best λ1.
        most_coolings: It is less where the least λ1 would take more than so many epochs.
        last_warming: The factor on a ReLU's λ1 at the end. The optimum then predicts about as
            well as the mean of the steps, whose noise held it back.
        least_gain: An epoch is idle if it takes less than this share off the held-out loss.
        patience: So many idle epochs in a row end the phase. Fewer can be ended by noise.
        margin: A newer model is kept if it gains more than so many standard errors.
    """

    particles: int = 256
    batch: Proportional = Proportional(1 / 400, least=512, most=2048)  # noqa: RUF009
    gpu_batch: int = 4096
    first_weights: int = 2**15
    first_dropped: float = 0.1
    first_steps: int = 80
    base_targets: int = 100_000
    growth: float = 1.1
    step_size: float = 0.6
    sparse_step: float = 0.09
    usual_scale: float = 4.0
    slowing: float = 0.82
    braking: float = 0.6
    cooling: float = 0.5**0.5
    most_coolings: int = 6
    last_warming: float = 4.0
    least_gain: float = 0.015
    patience: int = 2
    margin: float = -1.0

    def width(self, problem: SolvedProblem) -> int:
        """Updating the weights is most of a step on wide rows, so those get fewer particles."""
        narrowing = min(math.sqrt(self.particles / problem.hidden.width), 1)
        particles = self.particles * narrowing * math.cbrt(problem.hidden.outputs)
        return 8 * math.ceil(particles / 8)

    def first_directions(self, problem: SolvedProblem) -> int:
        """Later epochs try more. Only principal directions are in order of their variance."""
        hidden = problem.hidden
        if hidden.basis is None:
            return hidden.width
        variances = hidden.summed(dense(problem.split.probe.inputs).square().sum(0))
        holding_most = int((variances.cumsum(0) > self.first_dropped * variances.sum()).sum())
        if 2 * holding_most > hidden.width:  # The least are hardly less, and may matter as much.
            return hidden.width
        affordable = self.first_weights // self.width(problem)
        return min(max(holding_most, 16 * math.ceil(affordable / 16)), hidden.width)

    def first_step_size(self, problem: SolvedProblem) -> float:
        shortening = math.sqrt(min(self.usual_scale / problem.scale, 1))
        if problem.hidden.parts.is_sparse:
            return self.sparse_step * shortening
        return self.step_size * shortening * problem.prior_std

    def batch_rows(self, problem: SolvedProblem) -> int:
        """On all ranks together. On wide rows it grows until it outweighs the update."""
        least = self.gpu_batch if problem.like.is_cuda else 0
        alone = max(self.batch.count(problem.rows), problem.hidden.width // 16, least)
        return int(alone * self._merging(problem))

    def steps(self, problem: SolvedProblem, epoch: int) -> int:
        """`epoch` counts from the start of the phase."""
        lengthening = self._lengthening(problem) / self._merging(problem)
        return int(self.first_steps * lengthening * self.growth**epoch)

    def _lengthening(self, problem: SolvedProblem) -> float:
        targets = problem.rows * problem.hidden.outputs
        return math.sqrt(max(targets / self.base_targets, 1))

    def _merging(self, problem: SolvedProblem) -> float:
        """Ranks take so many steps as one, since each exchange among them costs about a step."""
        return min(problem.hidden.ranks.size, self._lengthening(problem))
