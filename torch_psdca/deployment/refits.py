"""The size of a run's errors on new rows, from going on without some of its own."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torch_psdca.core import weighted
from torch_psdca.data import origins
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.solvers import loop
from torch_psdca.solvers.base import COVERED, Solver
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.second_run import at_plateau
from torch_psdca.solvers.state import State

FOLDS = 10  # A fit without one of more is more like the model.
ENOUGH_ROWS = 300  # Folds are left out until so many rows have been. More give a steadier band.
MOST_EPOCHS = 30  # For each. The particles have forgotten the rows long before.


def error_without(solver: Solver, problem: Problem, state: State, rows: TrainingSet) -> Tensor:
    """For each output, the COVERED quantile of the errors on `rows` that had been left out."""
    folds = origins.folds(rows.origins, FOLDS)
    errors = torch.zeros_like(rows.loss.targets)
    is_tried = torch.zeros_like(folds, dtype=torch.bool)
    for fold in folds.unique():
        is_out = folds == fold
        is_in = (~is_out)[:, None].to(problem.loss.targets)
        predictions = _refitted(solver, replace(problem, loss=problem.loss.times(is_in)), state)
        errors[is_out] = (predictions.cpu() - rows.loss.targets)[is_out].abs()
        is_tried |= is_out
        if weighted.effective_rows(rows.shares[is_tried]) >= ENOUGH_ROWS:
            break
    return weighted.quantile(errors[is_tried], rows.shares[is_tried], COVERED)


def _refitted(solver: Solver, problem: Problem, state: State) -> Tensor:
    blank = solver.init(torch.zeros_like(state.duals))
    start = solver.adopt(problem, blank, state.positions, state.weights)
    advance = partial(solver.step, problem, lr=1.0)
    end, _ = loop.run(advance, start, most_epochs=MOST_EPOCHS, stop=at_plateau)
    return solver.predictions(problem, solver.finish(problem, end, lr=1.0))
