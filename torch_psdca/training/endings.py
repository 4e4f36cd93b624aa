"""Which iterate a fit returns."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.solvers import loop
from torch_psdca.solvers.base import Solver
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State

Marks = tuple[State, ...]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a call of `fit` has come. With the run's state, it is enough to resume the call.

    Attributes:
        marks: The earlier states that the ending may need to go back to, oldest first.
    """

    epochs: int = 0
    marks: Marks = ()
    finished: bool = False


class LastIterate:
    """The paper's Option A."""

    def marks(self, solver: Solver, problem: Problem, state: State, marks: Marks) -> Marks:
        """The states to keep, as an epoch is about to start from `state`."""
        return ()

    def choose(
        self, solver: Solver, problem: Problem, state: State, marks: Marks, lr: float
    ) -> State:
        return state


class RandomIterate(LastIterate):
    """The paper's Option B: one of the last n iterates at random, with its particles and weights.

    An iterate follows each update of a row. Epochs can be replayed exactly, so two earlier states
    stand in for all n.
    """

    def marks(self, solver: Solver, problem: Problem, state: State, marks: Marks) -> Marks:
        if not marks:
            return (state,)
        epochs_for_all_rows = math.ceil(problem.rows / solver.period(problem))
        if state.epoch - marks[-1].epoch < epochs_for_all_rows:
            return marks
        return marks[-1], state

    def choose(
        self, solver: Solver, problem: Problem, state: State, marks: Marks, lr: float
    ) -> State:
        if not marks:
            return state
        period = solver.period(problem)
        candidates = min(problem.rows, (state.epoch - marks[0].epoch) * period)
        iterate = state.epoch * period - _steps_back(solver.seed, state.epoch, candidates)
        whole_epochs, earlier_updates = divmod(iterate - 1, period)
        start = [mark for mark in marks if mark.epoch <= whole_epochs][-1]
        advance = partial(solver.step, problem, lr=lr)
        replayed, _ = loop.run(advance, start, most_epochs=whole_epochs - start.epoch)
        chosen = solver.part_of_step(problem, replayed, lr, updates=earlier_updates + 1)
        return chosen.with_history_of(state)


def _steps_back(seed: int, epoch: int, candidates: int) -> int:
    generator = stream(seed, Purpose.RANDOM_ITERATE, epoch, torch.device("cpu"))
    return int(torch.randint(candidates, (), generator=generator, device="cpu"))


ENDINGS = {"last": LastIterate(), "random": RandomIterate()}
