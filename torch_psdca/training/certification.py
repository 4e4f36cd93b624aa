"""Certifies a run, and refuses where an assumption does not hold."""

import math
import warnings
from dataclasses import replace

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.rotation import principal_directions
from torch_psdca.network.neurons import kind_of
from torch_psdca.solvers.base import FEWEST_MOVING
from torch_psdca.solvers.bounded.certificate import Certificate
from torch_psdca.solvers.build import build_solver
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.second_run import SecondRun
from torch_psdca.training.binding import bind
from torch_psdca.training.run import Run

PACE = 0.6  # Of the second run's steps. Less leaves it less bias, and takes more of them.
DRIFT = 0.5  # What it may drift, beside the first. Less shows a slow approach, in more epochs.


def certificate(run: Run, problem: Problem) -> Certificate:
    state = run.state if run.state.active else run.solver.at_prior(problem, run.state)
    cause = run.assumptions.unexplorable(problem, run.data)
    sound = run.assumptions.bounded(problem, state, always=True) and not cause
    seed = stream(run.solver.seed, Purpose.SECOND_RUN, state.epoch, problem.device).initial_seed()
    # The first run has searched for lost modes, and so does the certificate.
    tuning = replace(run.solver.tuning, searches=False)
    tuning = tuning if sound else replace(tuning, replica_epochs=0)
    neuron, total = kind_of(run.model.neuron), run.ranks.total
    if neuron.has_output_weights:  # Shorter steps show the bias of the run's own.
        ranks, tuning = (
            run.ranks,
            replace(tuning, pace=PACE, drift=DRIFT, replica_epochs=2 * tuning.replica_epochs),
        )
    else:  # Its predictions are averaged, so half the particles will do.
        ranks = Ranks(max(total // 2, min(total, 2 * FEWEST_MOVING)))
    solver, second = build_solver(neuron, ranks, seed, tuning), problem
    if solver.rotates and not run.solver.rotates:
        basis = principal_directions(problem.feature_map.inputs)
        second = problem.through(bind(run.budget, ranks, run.data, run.standard, basis).feature_map)
    replica = SecondRun(solver, second, run.data.shares.to(state.duals))
    result = run.solver.certify(problem, state, replica)
    if cause:
        warnings.warn(f"certify cannot bound the gap. {cause}", stacklevel=3)
        result = result._replace(gap=math.inf, sampling_term=math.inf)
    return result if sound else result._replace(prediction_error=math.inf)
