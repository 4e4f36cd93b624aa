"""Bounds a run's distance from the optimum by an independent run on the same problem.

The gap's own bound is loose near the optimum, where the gap is mostly the noise that a fit cancels.
A second run, from the prior and on another random stream, has errors of its own. So the distance
between the two, with a margin, covers the first one's.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torch_psdca.solvers.base import Solver
from torch_psdca.solvers.loop import run
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State

SAMPLES, MOST_BETWEEN = 3, 3  # Of its predictions, and epochs between them. More see slower noise.
ON_DISTANCE, ON_SPREAD = 2.0, 1.2  # Less is tighter, and covers the truth less often.


@dataclass(frozen=True)
class SecondRun:
    """`solver` has another seed. The rows weigh `shares`, `[n, 1]`, with a mean of 1."""

    solver: Solver
    problem: Problem
    shares: Tensor

    def bound(self, predictions: Tensor) -> tuple[float, float]:
        """On these predictions' root mean square error, which may be infinite, and the work."""
        solver, problem = self.solver, self.problem
        advance, level = partial(solver.epoch, problem, lr=1.0), lambda state: state.info.level
        state = State.initial(torch.zeros_like(predictions))
        state = run(advance, state, level, solver.tuning.replica_epochs)
        if not state.info.level or solver.obstacle(problem, state):
            return math.inf, state.work * solver.ranks.total
        samples = []
        for index in range(SAMPLES):
            between = MOST_BETWEEN if index else 0
            state = run(advance, state, lambda state: state.info.renewal >= 1, between)
            samples.append(solver.predictions(problem, solver.finish(problem, state, 1.0)))
        noise, centre = torch.var_mean(torch.stack(samples), 0)
        squares = torch.stack([(predictions - centre).square(), noise])
        distance, spread = problem.mean((self.shares * squares).sum(2).T).sqrt().tolist()
        return ON_DISTANCE * distance + ON_SPREAD * spread, state.work * solver.ranks.total
