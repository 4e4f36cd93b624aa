"""Bounds a run's distance from the optimum by an independent run on the same problem.

The gap's own bound is loose near the optimum, where the gap is mostly the noise that a fit cancels.
A second run, from the prior and on another random stream, has errors of its own. So the distance
between the two, with a margin, covers the first one's.
"""

from dataclasses import dataclass
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from torch_psdca.solvers import loop
from torch_psdca.solvers.base import P, S, Solver
from torch_psdca.solvers.certificate import Bound
from torch_psdca.solvers.state import State
from torch_psdca.solvers.stopping import Stop


@dataclass(frozen=True, kw_only=True)
class SecondRun(Generic[P, S]):
    """`solver` has another seed than the first run's.

    Attributes:
        shares: The rows' sample weights, `[n, 1]`, with a mean of 1.
        most_epochs: A run that has not plateaued by then gives no bound.
        samples: Of its predictions, with up to `most_between` epochs from one to the next. More of
            either see slower noise.
        on_distance: The margin on the distance between the runs, and `on_spread` that on the
            deviation among the samples. Less is tighter, and covers the truth less often.
    """

    solver: Solver[P, S]
    problem: P
    shares: Tensor
    most_epochs: int
    samples: int = 3
    most_between: int = 3
    on_distance: float = 2.0
    on_spread: float = 1.2

    def bound(self, predictions: Tensor) -> Bound:
        advance = partial(self.solver.step, self.problem, lr=1.0)
        start = self.solver.init(torch.zeros_like(predictions))
        state, reason = loop.run(advance, start, most_epochs=self.most_epochs, stop=_at_plateau)
        if reason is Stop.EPOCHS or self.solver.obstacle(self.problem, state):
            return Bound(work=self._work(state))
        samples = [self._final_predictions(state)]
        while len(samples) < self.samples:
            state, _ = loop.run(advance, state, most_epochs=self.most_between, stop=_when_renewed)
            samples.append(self._final_predictions(state))
        variance, centre = torch.var_mean(torch.stack(samples), 0)
        distance = self._root_mean((predictions - centre).square())
        spread = self._root_mean(variance)
        error = self.on_distance * distance + self.on_spread * spread
        return Bound(error=error, work=self._work(state))

    def _final_predictions(self, state: S) -> Tensor:
        finished = self.solver.finish(self.problem, state, lr=1.0)
        return self.solver.predictions(self.problem, finished)

    def _root_mean(self, squares: Tensor) -> float:
        return float(self.problem.mean((self.shares * squares).sum(1)).sqrt())

    def _work(self, state: S) -> float:
        return state.work * self.solver.ranks.total


def _at_plateau(state: State) -> Stop | None:
    return Stop.PLATEAU if state.info.has_plateaued else None


def _when_renewed(state: State) -> Stop | None:
    return Stop.RENEWED if state.info.renewal >= 1 else None
