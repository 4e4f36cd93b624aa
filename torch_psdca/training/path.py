"""A warm-started path over the regularisation, scored on held-out rows.

λ1 and λ2 fall together, so the prior stays as it is. Scaling g with them then leaves U unchanged,
and the particles of one point already stand for the next point's first p[g].
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from torch_psdca.arguments import positive
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.solvers import loop
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.training.record import PathPoint, PathResult, Record
from torch_psdca.training.run import Run

FACTORS = tuple(10 ** (k / 2) for k in range(4, -5, -1))  # Finer ones each need fewer epochs.
PATIENCE = 2  # Points in a row that beat no earlier one. More see past a noisy held-out loss.
STEADY_EPOCHS, MOST_EPOCHS = 3, 40  # At a point. More bring its score nearer a converged fit's.


class Walk:
    """One call of `fit_path`. `problem` has the λ that the factors multiply."""

    def __init__(
        self,
        run: Run,
        problem: Problem,
        lr: float,
        held_out: TrainingSet,
        factors: Iterable[float] | None,
    ) -> None:
        self._run, self._problem, self._lr, self._held_out = run, problem, lr, held_out
        self._patience = PATIENCE if factors is None else math.inf
        self._factors = [positive("a factor", f) for f in (FACTORS if factors is None else factors)]
        if not self._factors:
            raise ValueError("factors is empty")

    def follow(self, observe: Callable[[Record], None]) -> PathResult:
        run, points, best = self._run, [], 0
        for index, factor in enumerate(self._factors):
            lambda1, lambda2 = (factor * value for value in self._problem.lambdas)
            problem, work = replace(self._problem, lambda1=lambda1, lambda2=lambda2), run.state.work
            self._settle(problem, observe)
            predictions = self._held_out.predicted(run.whole_model())
            score = run.ranks.on_first(partial(self._held_out.mean_loss, predictions))
            points.append(PathPoint(lambda1, lambda2, score, run.state.work - work))
            if score <= points[best].validation_loss:
                best, kept = index, (problem, run.state)
            if index - best >= self._patience:
                break
        problem, state = kept
        # The epoch count goes on, so that no random stream is used twice.
        run.commit(problem, replace(state, epoch=run.state.epoch, work=run.state.work))
        return PathResult(points[best], points)

    def _settle(self, problem: Problem, observe: Callable[[Record], None]) -> None:
        run, steady = self._run, []

        def advance(state: State) -> State:
            run.commit(problem, run.solver.epoch(problem, state, self._lr))
            observe(run.record(problem))
            steady.append(run.state.info.steady)
            return run.state

        start = _rescaled(problem, run.state)
        state = loop.run(advance, start, lambda _: sum(steady) >= STEADY_EPOCHS, MOST_EPOCHS)
        run.commit(problem, run.solver.finish(problem, state, self._lr))


def _rescaled(problem: Problem, state: State) -> State:
    if not state.active:
        return state
    duals = state.duals * (problem.lambda2 / state.lambdas[1])
    return replace(state, duals=problem.loss.project(duals))
