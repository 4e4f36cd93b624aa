"""Compares models on held-out rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core import weighted
from torch_psdca.core.precision import ROUNDING
from torch_psdca.solvers.automatic import FEWEST_ROWS
from torch_psdca.solvers.base import COVERED
from torch_psdca.solvers.solved.batches.network import Network
from torch_psdca.solvers.solved.batches.schedule import Schedule
from torch_psdca.solvers.solved.batches.state import Batching
from torch_psdca.solvers.solved.problem import SolvedProblem, require_finite

# Gains count against the loss that is left, plus this share of what predicting 0 leaves. Without it
# a run on rows with no noise would gain for ever.
NEGLIGIBLE = 1e-3


class Comparison(NamedTuple):
    """Mean losses of a new and an old model, with the `standard_error` of their difference.

    `room` is how far the old one's is above the least that any predictions could reach.
    """

    new_loss: float
    old_loss: float
    standard_error: float
    room: float

    @property
    def gain(self) -> float:
        return self.old_loss - self.new_loss


class Verdict(NamedTuple):
    """On an epoch. The `loss`, its `excess` and the `error` are those of the model that is kept.

    An epoch `is_blank` if it predicts as a constant does, as after too much decay.
    """

    is_kept: bool
    is_idle: bool
    is_blank: bool
    loss: float
    excess: float
    error: Tensor | None


def judged(
    problem: SolvedProblem,
    last: Batching,
    new: Network,
    old: Network,
    schedule: Schedule,
    pace: float,
) -> Verdict:
    """An epoch at a `pace` under 1 is expected to gain that much less."""
    inputs = problem.split.held_out.inputs
    new_predictions = new.predictions(problem, inputs)
    old_predictions = old.predictions(problem, inputs)
    comparison = compared(problem, new_predictions, old_predictions)
    require_finite(comparison.new_loss)
    # A warm start's model has seen the held-out rows, so the first epoch need not beat it.
    is_first = last.epochs == 0
    is_kept = is_first or comparison.gain > schedule.margin * comparison.standard_error
    record_gain = 0.0 if is_first else comparison.gain - last.excess
    constant = mean_over_ranks(problem, new_predictions).expand_as(new_predictions)
    over_constant = compared(problem, new_predictions, constant)
    return Verdict(
        is_blank=abs(over_constant.gain) < schedule.least_gain * over_constant.room,
        is_kept=is_kept,
        is_idle=not is_first and record_gain <= pace * schedule.least_gain * comparison.room,
        loss=comparison.new_loss if is_kept else comparison.old_loss,
        excess=max(-record_gain, 0.0) if is_kept else last.excess,
        error=held_out_error(problem, new_predictions if is_kept else old_predictions),
    )


def compared(problem: SolvedProblem, new: Tensor, old: Tensor) -> Comparison:
    """Of two models' predictions on the held-out rows of all ranks."""
    loss = problem.split.held_out.loss
    zeros = torch.zeros_like(new)
    new_losses = loss.value(new)
    old_losses = loss.value(old)
    least_losses = -loss.conjugate(loss.project(zeros))
    room = old_losses - least_losses + NEGLIGIBLE * (loss.value(zeros) - least_losses)
    squares = (old_losses - new_losses).square()
    terms = torch.stack([torch.ones_like(room), new_losses, old_losses, squares, room])
    count, *sums = problem.hidden.summed(terms.sum(1)).tolist()
    new_loss, old_loss, mean_square, mean_room = (total / count for total in sums)
    variance = max(mean_square - (old_loss - new_loss) ** 2, 0)
    return Comparison(
        new_loss=new_loss,
        old_loss=old_loss,
        standard_error=math.sqrt(variance / count),
        room=mean_room,
    )


def held_out_error(problem: SolvedProblem, predictions: Tensor) -> Tensor | None:
    """The size that a share of COVERED of the errors is under, if enough real targets tell."""
    loss = problem.split.held_out.loss
    if loss.targets.shape != predictions.shape:
        return None
    own = torch.cat([loss.row_factors, (predictions - loss.targets).abs()], 1).cpu()
    weights, errors = torch.cat(problem.hidden.ranks.row_holders(own)).tensor_split([1], 1)
    if weighted.effective_rows(weights) < FEWEST_ROWS - ROUNDING:
        return None
    return weighted.quantile(errors, weights, COVERED).to(predictions)


def mean_over_ranks(problem: SolvedProblem, values: Tensor) -> Tensor:
    """Of a value for each of some rows, of which every rank has its own number."""
    count = problem.hidden.summed(values.new_full((), len(values)))
    return problem.hidden.summed(values.sum(0)) / count
