"""Which iterate a fit returns."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.solvers import loop
from torch_psdca.solvers.base import Solver
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State


@dataclass(frozen=True)
class Progress:
    """How far a call of `fit` has come. With the run's state, it is enough to resume the call.

    Attributes:
        marks: The earlier states that the ending may need to go back to.
    """

    epochs: int = 0
    marks: tuple[State, ...] = ()
    finished: bool = False


class LastIterate:
    """The paper's Option A."""

    def marks(
        self, solver: Solver, problem: Problem, state: State, progress: Progress
    ) -> tuple[State, ...]:
        """The states to keep, as an epoch is about to start from `state`."""
        return ()

    def choose(
        self, solver: Solver, problem: Problem, state: State, progress: Progress, lr: float
    ) -> State:
        return state


class RandomIterate(LastIterate):
    """The paper's Option B: one of the last n iterates at random, with its particles and weights.

    Epochs can be replayed exactly, so two earlier states stand in for all n.
    """

    def marks(
        self, solver: Solver, problem: Problem, state: State, progress: Progress
    ) -> tuple[State, ...]:
        span = math.ceil(problem.rows / solver.period(problem))
        due = not progress.marks or state.epoch - progress.marks[-1].epoch >= span
        return (*progress.marks[-1:], state) if due else progress.marks

    def choose(
        self, solver: Solver, problem: Problem, state: State, progress: Progress, lr: float
    ) -> State:
        if not progress.marks:
            return state
        period = solver.period(problem)
        candidates = min(problem.rows, (state.epoch - progress.marks[0].epoch) * period)
        back = _steps_back(solver.seed, state.epoch, candidates)
        epochs, steps = divmod(state.epoch * period - back - 1, period)
        chosen = [mark for mark in progress.marks if mark.epoch <= epochs][-1]
        chosen = loop.run(
            partial(solver.epoch, problem, lr=lr), chosen, None, epochs - chosen.epoch
        )
        chosen = solver.epoch(problem, chosen, lr, limit=steps + 1)
        return replace(
            chosen, epoch=state.epoch, work=state.work, info=state.info, verdict=state.verdict
        )


def _steps_back(seed: int, epoch: int, candidates: int) -> int:
    generator = stream(seed, Purpose.RANDOM_ITERATE, epoch, torch.device("cpu"))
    return int(torch.randint(candidates, (), generator=generator, device="cpu"))


ENDINGS = {"last": LastIterate(), "random": RandomIterate()}
