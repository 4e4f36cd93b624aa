"""A warm-started path over the regularisation, scored on held-out rows.

λ1 and λ2 fall together, so the prior stays as it is. Scaling g with them then leaves U unchanged,
and the particles of one point already stand for the next point's first p[g].
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from torch_psdca.arguments import positive
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.solvers import loop
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.solvers.stopping import Stop
from torch_psdca.training.record import PathPoint, PathResult, Record
from torch_psdca.training.run import Run

FACTORS = tuple(10 ** (k / 2) for k in range(4, -5, -1))  # Finer ones each need fewer epochs.


class Walk:
    """One call of `fit_path`. `problem` has the λ that the factors multiply."""

    # The default factors end so many points after the best. More see past a noisy held-out loss.
    patience = 2
    # A point is scored after so many steady epochs, or after the most. More bring its score nearer
    # to a converged fit's.
    steady_epochs = 3
    most_epochs = 40

    def __init__(
        self,
        run: Run,
        problem: Problem,
        lr: float,
        held_out: TrainingSet,
        factors: Iterable[float] | None,
    ) -> None:
        self._run = run
        self._problem = problem
        self._lr = lr
        self._held_out = held_out
        self._patience = self.patience if factors is None else math.inf
        wanted = FACTORS if factors is None else factors
        self._factors = [positive("a factor", factor) for factor in wanted]
        if not self._factors:
            raise ValueError("factors is empty")

    def follow(self, observe: Callable[[Record], None]) -> PathResult:
        run = self._run
        points: list[PathPoint] = []
        best = 0
        for index, factor in enumerate(self._factors):
            points.append(self._visit(factor, observe))
            if points[index].validation_loss <= points[best].validation_loss:
                best = index
                best_state = run.state
            if index - best >= self._patience:
                break
        problem = self._problem.with_lambdas(points[best].lambda1, points[best].lambda2)
        # The epoch count goes on, so that no random stream is used twice.
        run.commit(problem, replace(best_state, epoch=run.state.epoch, work=run.state.work))
        return PathResult(best=points[best], points=points)

    def _visit(self, factor: float, observe: Callable[[Record], None]) -> PathPoint:
        run = self._run
        base = self._problem
        problem = base.with_lambdas(factor * base.lambda1, factor * base.lambda2)
        work_before = run.state.work
        self._settle(problem, observe)
        predictions = self._held_out.predicted(run.whole_model())
        return PathPoint(
            lambda1=problem.lambda1,
            lambda2=problem.lambda2,
            validation_loss=run.ranks.on_first(lambda: self._held_out.mean_loss(predictions)),
            gradient_evaluations=run.state.work - work_before,
        )

    def _settle(self, problem: Problem, observe: Callable[[Record], None]) -> None:
        run = self._run
        steady_epochs = 0

        def advance(state: State) -> State:
            run.commit(problem, run.solver.step(problem, state, self._lr))
            observe(run.record(problem))
            return run.state

        def stop(state: State) -> Stop | None:
            nonlocal steady_epochs
            if state.info.is_steady:
                steady_epochs += 1
            return Stop.STEADY if steady_epochs >= self.steady_epochs else None

        start = _rescaled(problem, run.state)
        state, _ = loop.run(advance, start, most_epochs=self.most_epochs, stop=stop)
        run.commit(problem, run.solver.finish(problem, state, self._lr))


def _rescaled(problem: Problem, state: State) -> State:
    if not state.active:
        return state
    _, last_lambda2 = state.lambdas
    duals = state.duals * (problem.lambda2 / last_lambda2)
    return replace(state, duals=problem.loss.project(duals))
