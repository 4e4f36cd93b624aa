"""Solves the output weights on all rows, which makes the duals exact for the particles at hand.

The batches' noise kept the chain's output weights from fitting its features closely. Nothing does
that in an exact solve, so held-out rows first choose how much more ridge makes up for it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.conjugate_gradients import conjugate_gradients
from torch_psdca.solvers.solved.batches import quantiles
from torch_psdca.solvers.solved.batches.network import Network
from torch_psdca.solvers.solved.batches.scoring import compared, held_out_error, mean_over_ranks
from torch_psdca.solvers.solved.batches.state import Batching, Solved
from torch_psdca.solvers.solved.hidden import Block
from torch_psdca.solvers.solved.problem import SolvedProblem, require_finite
from torch_psdca.solvers.solved.ridge import Ridge, preconditioned
from torch_psdca.solvers.solved.split import Rows
from torch_psdca.solvers.solved.state import SolvedEpoch, SolvedState

TIGHTENINGS = (1, 4, 16, 64, 256)  # The factors on the ridge that are tried, in turn.
# A ReLU's length and λ1 can be traded for each other without changing the solve. λ1 takes this
# power of the factor. The optimum has noise of its own, so with all of it it would fit too little.
LAMBDA_POWER = 0.25
PASSES = 3  # The work of a usual solve, in gradient evaluations of its particles.

HessianTimes = Callable[[Tensor], Tensor]


class _Quadratic(NamedTuple):
    """The loss on some rows around some z: its `gradient`, and the `predictions`.

    `gram` is Φᵀ·ℓ″·Φ's lower half, with ℓ″ averaged over the outputs. `curvatures` has each
    output's sum of ℓ″.
    """

    gradient: Tensor
    gram: Tensor
    curvatures: Tensor
    predictions: Tensor

    def without(self, part: "_Quadratic") -> "_Quadratic":
        return self._replace(gradient=self.gradient - part.gradient, gram=self.gram - part.gram)


class _Choice(NamedTuple):
    """A factor on the ridge, its solution `z` without the held-out rows, and their scores."""

    tightening: float
    z: Tensor
    loss: float
    predictions: Tensor


class _Solve:
    """Newton's method, which reads the rows as few times as it can.

    Attributes:
        passes: Over all rows, so far.
    """

    iterations = 12  # Of conjugate gradients, where the Gram matrix is not the Hessian.
    hessian_rows = 16  # Those take up to so many rows a particle. Fewer need more steps.
    most_kept = 2**26  # Features. For so few passes, keeping more would only double the memory.
    most_steps = 30
    slow_share = 0.3  # A step is slow if it promises more than this share of the last one's fall.
    # One Newton step can overshoot, as on nearly separable classes. It has, if it adds this share
    # to the held-out loss, and then says nothing about the ridge.
    most_worsening = 0.5
    least_jitter = 1.0  # The factor is all that solves a quadratic loss here, so it gets little.
    least_fall = 0.05  # A step that promises fewer nats is not taken.

    def __init__(self, problem: SolvedProblem, network: Network) -> None:
        self._problem = problem
        hidden = replace(problem.hidden, kept_size=min(problem.hidden.kept_size, self.most_kept))
        self._ridge = Ridge(replace(problem, hidden=hidden), network.hidden_weights)
        self._start = torch.cat([network.coefficients(problem), network.intercept[None]]).double()
        self.passes = 0
        self._at_start = self._pass(self._start, gram=None)

    def choice(self) -> _Choice:
        """By one Newton step for each factor, on the training rows alone."""
        problem = self._problem
        rows = problem.split.held_out
        held_out = Ridge(problem.on(rows), self._ridge.weights)
        training = self._at_start
        if problem.split.validation is None:
            training = training.without(_quadratic(held_out, self._start, gram=None))
        hessian_times = self._hessian(training, left_out=problem.split.is_held_out)
        tried: list[_Choice] = []
        for tightening in TIGHTENINGS:
            step, _ = self._newton_step(training, hessian_times, self._start, tightening)
            z = self._start + step
            predictions = held_out.predictions(z)
            loss = float(mean_over_ranks(problem, rows.loss.value(predictions)))
            if tried and not loss < tried[-1].loss:
                break
            tried.append(_Choice(tightening=tightening, z=z, loss=loss, predictions=predictions))
        at_start = held_out.predictions(self._start)
        comparison = compared(problem, tried[-1].predictions, at_start)
        if not -comparison.gain < self.most_worsening * comparison.room:
            return _Choice(
                tightening=1, z=self._start, loss=comparison.old_loss, predictions=at_start
            )
        return tried[-1]

    def solution(self, tightening: float) -> tuple[Tensor, Tensor]:
        """z and its predictions. The Gram matrix is made again only when steps gain slowly."""
        z = self._start
        here = self._at_start
        last_fall = math.inf
        for _ in range(self.most_steps):
            step, fall = self._newton_step(here, self._hessian(here), z, tightening)
            if not fall > self.least_fall * self._ridge.nat:
                break
            is_slow = fall > self.slow_share * last_fall
            there = self._pass(z + step, gram=None if is_slow else here.gram)
            length = self._length(z, step, here.predictions, there.predictions, tightening)
            if not length:
                break
            z = z + length * step
            here = there if length == 1 else self._pass(z, gram=None)
            last_fall = fall
        return z, here.predictions

    def predictions(self, rows: Rows, z: Tensor) -> Tensor:
        return Ridge(self._problem.on(rows), self._ridge.weights).predictions(z)

    def _pass(self, z: Tensor, gram: Tensor | None) -> _Quadratic:
        self.passes += 1
        return _quadratic(self._ridge, z, gram)

    def _length(
        self, z: Tensor, step: Tensor, before: Tensor, after: Tensor, tightening: float
    ) -> float:
        """The share of a step that lowers the objective, from the predictions at its two ends."""
        loss = self._problem.loss
        penalty = tightening * self._ridge.penalty
        losses_before = loss.value(before)
        for halvings in range(self._ridge.most_halvings):
            length = 0.5**halvings
            own_rise = (loss.value(before.lerp(after, length)) - losses_before).sum()
            penalty_rise = (penalty * length * step * (z + length * step / 2)).sum()
            if self._agreed(self._problem.hidden.summed(own_rise) + penalty_rise) < 0:
                return length
        return 0.0

    def _hessian(self, loss: _Quadratic, left_out: Tensor | None = None) -> HessianTimes | None:
        """From some rows, drawn by their curvature. None if the Gram matrix is the Hessian."""
        problem = self._problem
        if problem.hidden.outputs == 1 or problem.loss.base.quadratic:
            return None
        curvature = problem.loss.curvature(loss.predictions).sum(1).cpu()
        if left_out is not None:
            curvature = curvature.masked_fill(left_out, 0)
        own_share = len(curvature) / problem.rows
        chances = _chances(curvature, self.hessian_rows * len(self._start) * own_share)
        is_drawn = functional.pad(chances.cumsum(0).round(), (1, 0)).diff() > 0
        drawn = is_drawn.to(problem.device)
        rows_stood_for = 1 / chances[is_drawn, None].to(problem.device)
        sample = Rows(
            inputs=problem.hidden.parts.where(is_drawn).whole(),
            loss=problem.loss[drawn].times(rows_stood_for),
        )
        ridge = Ridge(problem.on(sample), self._ridge.weights)
        return partial(ridge.hessian_times, sample.loss.root(loss.predictions[drawn]))

    def _newton_step(
        self, loss: _Quadratic, hessian_times: HessianTimes | None, z: Tensor, tightening: float
    ) -> tuple[Tensor, float]:
        """With the fall of the objective that it promises."""
        penalty = tightening * self._ridge.penalty
        downhill = -loss.gradient - penalty * z
        factor = self._ridge.sound_factor(loss.gram, loss.curvatures, penalty, self.least_jitter)
        if hessian_times is None:
            step = preconditioned(factor, downhill)
        else:
            iterates = conjugate_gradients(
                lambda direction: hessian_times(direction) + penalty * direction,
                downhill,
                precondition=partial(preconditioned, factor),
            )
            *_, (step, _) = islice(iterates, self.iterations)
        return step, self._agreed((step * downhill).sum() / 2)

    def _agreed(self, value: Tensor) -> float:
        (number,) = self._problem.hidden.ranks.agreed(value)
        return number


def solved(
    epoch: SolvedEpoch, state: SolvedState, batching: Batching, is_over: bool
) -> SolvedState:
    problem = epoch.problem.with_lambdas(batching.best_lambda1, epoch.problem.lambda2)
    network = Network.of(problem, batching.best)
    solve = _Solve(problem, network)
    choice = solve.choice()
    z, predictions = solve.solution(choice.tightening)
    loss = float(problem.mean(problem.loss.value(predictions)))
    require_finite(loss)

    on_lambda1 = choice.tightening
    if problem.hidden.neuron.homogeneous:
        on_lambda1 = epoch.tuning.batches.last_warming * choice.tightening**LAMBDA_POWER
    length = (on_lambda1 / choice.tightening) ** 0.5
    output_weights = z[:-1] * (len(z[:-1]) / (problem.scale * length))
    intercept = z[-1] + quantiles.shifts(problem, solve.predictions, choice.z, z)
    network = Network(length * network.hidden_weights, output_weights.to(problem.like), intercept)
    (positions,) = epoch.ranks.broadcast(network.positions())
    return replace(
        state,
        positions=positions,
        lambdas=(on_lambda1 * problem.lambda1, problem.lambda2),
        duals=problem.loss.derivative(predictions),
        phase_state=Solved(
            batching=batching,
            is_over=is_over,
            held_out_error=held_out_error(problem, choice.predictions),
            loss=loss,
        ),
        work=state.work + solve.passes * len(positions) / epoch.ranks.total,
        info=replace(state.info, held_out_loss=choice.loss),
    )


def _quadratic(ridge: Ridge, z: Tensor, gram: Tensor | None) -> _Quadratic:
    """In one pass over the rows. A `gram` that is given is not made again."""
    loss = ridge.problem.loss
    all_predictions = z.new_empty(len(loss), z.shape[1])

    def terms(block: Block) -> tuple[Tensor, ...]:
        own_loss = loss[block.rows]
        predictions = ridge.predict(block, z)
        all_predictions[block.rows] = predictions
        gradient = ridge.correlate(block, own_loss.derivative(predictions))
        curvature = own_loss.curvature(predictions)
        new_gram = [ridge.gram_of(block, curvature.mean(1))] if gram is None else []
        return gradient, curvature.sum(0), *new_gram

    sums = ridge.hidden.sums(terms(block) for block in ridge.blocks())
    gradient, curvatures, *new_gram = sums
    return _Quadratic(
        gradient=gradient,
        gram=new_gram[0] if gram is None else gram,
        curvatures=curvatures,
        predictions=all_predictions,
    )


def _chances(sizes: Tensor, most: float) -> Tensor:
    """In proportion to the sizes, for up to about so many to be drawn. Large ones are certain."""
    sizes = sizes + torch.finfo(sizes.dtype).tiny
    return (sizes / sizes.sum() * max(most, 1)).clamp(max=1)
