"""Switches off each mechanism of the tuned path in turn, to show what it earns.

It counts gradient evaluations, which do not depend on the machine or its load.
"""

import math
import statistics
import sys
import warnings
from dataclasses import astuple, replace
from functools import partial
from typing import NamedTuple

from tqdm.auto import tqdm

from benchmarks import command, large_problems
from benchmarks.cache import cached
from benchmarks.calibration import starving
from benchmarks.large_problems import Large
from benchmarks.references import Reference, distance, reference
from benchmarks.small_problems import SMALL, Small
from torch_psdca.optimizer import with_tuning

SEEDS, EPOCHS = 3, 250

WITHOUT = {
    "nothing": {},
    "transport": {"transport": False},
    "the hand-over": {"plenty": math.inf},
    "the small start": {"free_features": 0},
    "the care for masses": {"unseen_share": math.inf},
    "few travellers": {"travellers": 1},
    "the test of arrival": {"level_epochs": 10**6},
    "snapshots": {"snapshots": 1},
    "the preconditioner": {"most_rank": 2},
    "slowing when hot": {"slowing": 1},
    "the test of drift": {"drift": math.inf},
    "the shift of masses": {"mass_shift": False},
    "rotation": {"rotation": False},
    "momentum": {"leapfrog_steps": 1},
    "searches": {"searches": False},
    "the restart": {"restart": False},
    "calibration": {"calibration": False},
}


class Starved(Large):
    """Starts with so few particles that it loses a mode."""

    def optimizer(self, model, seed=0, **options):
        schedule = starving(model.num_particles)
        return super().optimizer(model, seed, particle_schedule=schedule, **options)


class Outcome(NamedTuple):
    """The work until a fit is first within ε, and until it stops. `error` is in units of ε."""

    to_epsilon: float
    work: float
    error: float
    converged: bool


def exact_case(small: Small, particles: int, copies: int = 1) -> tuple[Large, Reference]:
    settings = small.lambda1, small.lambda2, 0.01 * small.scale, 0, 0
    rows = small.x.repeat(copies, 1), small.y.repeat(copies), small.x
    problem = Large(*rows, *settings, particles=particles, scale=small.scale)
    return problem, Reference(small.predictions.repeat(copies), small.predictions, 0.0)


def outcome(problem: Large, optimum: Reference, changes: dict, seed: int) -> Outcome:
    model, near = problem.model(), []
    optimizer = problem.optimizer(model, seed, kind=with_tuning(**changes))

    def error() -> float:
        return distance(model, problem.x_test, optimum.test) / problem.tolerance

    def watch(*_) -> None:
        if not near and error() < 1:
            near.append(optimizer.gradient_evaluations)

    optimizer.register_step_post_hook(watch)
    converged = optimizer.fit(max_epochs=EPOCHS, progress=False).converged
    watch()
    return Outcome(min(near, default=math.inf), optimizer.gradient_evaluations, error(), converged)


def cell(problem: Large, optimum: Reference, changes: dict) -> str:
    runs = [outcome(problem, optimum, changes, seed) for seed in range(SEEDS)]
    near, work, errors, converged = zip(*runs, strict=True)
    medians = f"{statistics.median(near):.0f} / {statistics.median(work):.0f}"
    return f"{medians}{'' if all(converged) else '*'} / {max(errors):.2f}"


def main() -> None:
    args = command.parse_resumable(command.parser("ablation", __doc__), "ablation")
    warnings.filterwarnings("ignore", "fit did not converge")
    problems = large_problems.standard(args.data) | large_problems.extra()
    problems |= large_problems.stiff(args.data)
    del problems["mnist_logistic"]
    cases = {name: (problem, reference(problem, args.cache)) for name, problem in problems.items()}
    cases["starved relu"] = Starved(**vars(problems["relu"])), cases["relu"][1]
    bowl = replace(SMALL["bowl"], lambda1=5e-4, lambda2=5e-4)
    cases |= {"cold bowl": exact_case(bowl, 1000), "ten cold bowls": exact_case(bowl, 1000, 10)}
    rows = []
    for name, changes in tqdm(WITHOUT.items(), disable=None):
        cells = [
            cached(args.parts, (name, column, *astuple(case[0])), partial(cell, *case, changes))
            for column, case in cases.items()
        ]
        rows.append([name, *cells])
        tqdm.write(" | ".join(rows[-1]), file=sys.stderr)
    command.publish(args.out, "ablation", [command.table(["Without", *cases], rows)], rows)


if __name__ == "__main__":
    main()
