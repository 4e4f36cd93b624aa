"""Certifies a run, and refuses where an assumption does not hold."""

import math
import warnings
from dataclasses import replace

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.solvers.certificate import Certificate
from torch_psdca.solvers.problem import Problem
from torch_psdca.training.run import Run


def certificate(run: Run, problem: Problem) -> Certificate:
    state = run.measurable_state(problem)
    unexplorable = run.assumptions.unexplorable(problem, run.data)
    keeps_promise = run.assumptions.check_promise(problem, state, warn_again=True)
    can_bound_error = keeps_promise and not unexplorable

    seed = stream(run.solver.seed, Purpose.SECOND_RUN, state.epoch, problem.device).initial_seed()
    second_run = run.family.second_run(problem, run.data, run.standard, seed)
    if not can_bound_error:
        second_run = replace(second_run, most_epochs=0)
    result = run.solver.certify(problem, state, second_run)
    if unexplorable:
        warnings.warn(f"certify cannot bound the gap. {unexplorable}", stacklevel=3)
        result = result._replace(gap=math.inf, sampling_term=math.inf)
    return result if can_bound_error else result._replace(prediction_error=math.inf)
