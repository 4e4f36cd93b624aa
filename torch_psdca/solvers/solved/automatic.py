"""The automatic settings of solved output weights, beyond the evidence's ridge.

Held-out rows choose the weight decay, nλ1/R, since the predictions depend on little else. Less of
it learns features more strongly. It is given here as a multiple of the least that is usually tried.
The temperature is nλ2 over the noise's variance. At a prior deviation of 1 and the evidence's
ridge, it is COOLEST times the square of that multiple.
"""

import math
from dataclasses import replace

from torch_psdca.core.deadline import Deadline
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.sizes import Proportional
from torch_psdca.core.sparse import dense
from torch_psdca.data import origins
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.losses import RowLoss
from torch_psdca.solvers import loop
from torch_psdca.solvers.automatic import (
    FEWEST_ROWS,
    TRIAL_PARTICLES,
    EvidenceFit,
    Scaled,
    TrialRows,
)
from torch_psdca.solvers.solved.batches.schedule import Schedule
from torch_psdca.solvers.solved.batches.state import BeforeBatches
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.solver import SolvedWeights
from torch_psdca.solvers.solved.state import SolvedState
from torch_psdca.solvers.solved.tuning import SolvedTuning
from torch_psdca.solvers.stopping import Stop

COOLEST = 4.0  # The temperature of a run on mini-batches. Cooler ones converge more slowly.
# A run on many rows starts at this decay, and one on few takes it if it cannot try any.
FIRST_DECAY = 4.0
CROWDED_DECAY = 200.0  # It starts at this or more, for each direction that there is to a row.
# On many rows a run trains on mini-batches and stops on held-out rows. On fewer, those would cost
# more accuracy than they save time. Of the rows, so many must be originals.
MANY_ROWS = 5000
MANY_ORIGINALS = 1000
MANY_FOR_QUANTILES = 1000  # Their optimum fits more noise, and held-out rows set their levels.
# More held-out rows stop a run more surely, and teach it less.
HELD_OUT = Proportional(0.08, least=400, most=10_000)


def held_out_share(origins: int, wanted: float | None) -> float:
    """Of a run on many rows, with so many `origins`. A share that is `wanted` may be too small."""
    if wanted:
        return max(wanted, min(FEWEST_ROWS / origins, FewRows.held_out))
    return min(HELD_OUT.of(origins) / origins, FewRows.held_out)


def for_many_rows(standard: Standard, fit: EvidenceFit, rows: TrialRows) -> Standard:
    """With the settings of the first epoch."""
    return standard.changed(deviation=first_decay(rows) ** -0.5)._replace(scale=_coolest_scale(fit))


def first_decay(rows: TrialRows) -> float:
    """The more weights can fit noise, the more decay. Later epochs only lower it."""
    directions = rows.inputs.shape[1]
    decay = max(FIRST_DECAY, math.sqrt(min(directions / 4, rows.total) / COOLEST))
    if rows.basis is None:
        return decay
    variances = dense(rows.inputs)[:, :-1].square().sum(0)  # The largest may be the biases'.
    effective_directions = float((variances.sum().square() / variances.square().sum()).nan_to_num())
    return max(decay, CROWDED_DECAY * effective_directions / rows.total)


def plan(fit: EvidenceFit, scale: float, rows: int, *, least: float, most: float) -> BeforeBatches:
    """Between these decays, for a run with this R. A warm start may have kept any R and λ1."""
    unit = fit.ridge * _coolest_scale(fit) / 2 * scale / rows
    return BeforeBatches(least_lambda1=least * unit, most_lambda1=most * unit)


def _coolest_scale(fit: EvidenceFit) -> float:
    return fit.amplitude * math.sqrt(COOLEST)


class FewRows:
    """On few rows the mini-batch phase only chooses the decay. The run then goes to its optimum."""

    held_out = 0.2
    most_decay = 8.0
    least_decay = 1.0
    # MacKay's update sets the ridge too high where classes are nearly separable.
    least_decay_for_labels = 0.25
    schedule = Schedule(
        first_steps=60,
        growth=1,
        slowing=0.7,
        braking=0.7,
        cooling=0.5,
        last_warming=1,
        least_gain=0,
        margin=0,
    )
    # The optimum overfits more than these few steps do, and the log loss suffers most from that.
    margin_for_labels = 1.0

    def __init__(self, fit: EvidenceFit, hidden: Hidden, rows: TrainingSet, loss: RowLoss) -> None:
        """`loss` is the standardised one of the `rows`."""
        self._fit = fit
        is_held_out = origins.held_out(rows.origins, 1 + int(rows.origins.max()), self.held_out)
        problem = SolvedProblem.at_ridge(hidden, loss, fit.ridge, _coolest_scale(fit))
        self._problem = replace(problem, split=problem.split.holding_out(is_held_out))

    def scaled(self, standard: Standard, deadline: Deadline) -> Scaled:
        """With a prior deviation of 1, and the temperature that gives the best decay.

        The optimum is reached sooner so. Under the coolest, the ridge is eased instead.
        """
        decay = FIRST_DECAY
        work = 0.0
        if self._problem.split.is_held_out.sum() >= FEWEST_ROWS:
            state = self._searched(deadline)
            decay = state.lambdas[0] / self._problem.lambda1
            work = TRIAL_PARTICLES * state.work
        easing = min(decay, 1) ** 2
        scale = _coolest_scale(self._fit) * decay / easing
        return Scaled(standard.changed(easing=easing)._replace(scale=scale), work)

    def _searched(self, deadline: Deadline) -> SolvedState:
        base = self._problem
        schedule = self.schedule
        least_decay = self.least_decay
        if base.loss.base.on_labels:
            schedule = replace(schedule, margin=self.margin_for_labels)
            least_decay = self.least_decay_for_labels
        tuning = SolvedTuning(batches=schedule)
        solver = SolvedWeights(ranks=Ranks(TRIAL_PARTICLES), seed=0, tuning=tuning)
        start = replace(
            solver.init(base.loss.targets.new_zeros(base.rows, base.hidden.outputs)),
            phase_state=plan(
                self._fit, base.scale, base.rows, least=least_decay, most=self.most_decay
            ),
            lambdas=(self.most_decay * base.lambda1, base.lambda2),
        )

        def advance(state: SolvedState) -> SolvedState:
            return solver.step(base.with_lambdas(*state.lambdas), state, lr=1.0)

        def stop(state: SolvedState) -> Stop | None:
            return Stop.SECONDS if deadline.has_passed else solver.stop(state, tol=None)

        levels = 1 + round(math.log(least_decay / self.most_decay, schedule.cooling))
        state, _ = loop.run(advance, start, most_epochs=levels, stop=stop)
        return solver.finish(base.with_lambdas(*state.lambdas), state, lr=1.0)
