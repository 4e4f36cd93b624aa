"""Predictions for a run's rows as if they were new, from going on without them."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core import weighted
from torch_psdca.core.ranks import Ranks
from torch_psdca.data import origins
from torch_psdca.data.sample import part_of
from torch_psdca.solvers import loop
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.solvers.stopping import Stop
from torch_psdca.training.run import Run

FOLDS = 10  # A fit without one of more is more like the model.
ENOUGH_ROWS = 400  # Folds are left out until so many rows have been. More give a steadier band.
# A refit runs until its particles are renewed so often. With less they remember the rows left out.
RENEWALS = 1.5
MOST_EPOCHS = 30  # For one whose particles hardly move.


class Refits(NamedTuple):
    """A mask of the run's rows, and the standardised `predictions` of fits that lacked them."""

    is_tried: Tensor
    predictions: Tensor


def refits(run: Run, problem: Problem) -> Refits:
    given = run.source.given
    if given.originals is None:
        given = origins.with_origins(given, Ranks(total=0))
    folds = origins.folds(given.origins, FOLDS)
    predictions = torch.zeros_like(run.data.loss.targets)
    is_tried = torch.zeros_like(folds, dtype=torch.bool)
    for fold in folds.unique():
        is_out = folds == fold
        state = _without(run, problem, is_out)
        predictions[is_out] = run.solver.predictions(problem, state).cpu()[is_out]
        is_tried |= is_out
        if weighted.effective_rows(given.shares[is_tried]) >= ENOUGH_ROWS:
            break
    return Refits(is_tried, predictions[is_tried])


def _without(run: Run, whole: Problem, is_out: Tensor) -> State:
    solver = run.solver
    problem = run.family.bind(part_of(run.data, ~is_out), run.standard, run.basis)
    on_lambdas = whole.rows / problem.rows  # Each row then counts as much as it did.
    problem = problem.with_lambdas(on_lambdas * whole.lambda1, on_lambdas * whole.lambda2)
    blank = solver.init(run.state.duals.new_zeros(problem.rows, run.model.out_features))
    start = solver.adopt(problem, blank, run.state.positions, run.state.weights)
    renewals = []

    def stop(state: State) -> Stop | None:
        renewals.append(state.info.renewal)
        return Stop.RENEWED if sum(renewals) >= RENEWALS else None

    advance = partial(solver.step, problem, lr=1.0)
    end, _ = loop.run(advance, start, most_epochs=MOST_EPOCHS, stop=stop)
    return solver.finish(problem, end, lr=1.0)
