"""Races PSDCA's defaults against tuned MFLD and Algorithm 2, to within ε of the optimum."""

import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from benchmarks import command, large_problems, race
from benchmarks.cache import cached
from benchmarks.large_problems import Large
from benchmarks.race import Entry, Lap
from benchmarks.references import Reference, distance, reference
from torch_psdca.samplers import ULA

OURS, MFLD, TUNED, PAPER = "PSDCA", "MFLD, tuned", "Algorithm 2, tuned", "Algorithm 2, 200 steps"
PATIENCE = 60  # A rival is stopped after this many times PSDCA's median time.

# Steps are multiples of the problem's slow step, and particle counts are shares of its M. Likely
# winners come first, so that the others are cut short.
MFLD_STEPS = (2, 2.8, 4, 1.4, 5.6, 8, 1, 11, 16)
MFLD_SHARES = (0.12, 0.16, 0.08, 0.25, 0.05, 0.4, 1)
ULA_SHARES = (0.16, 0.4)
TUNED_STEPS, TUNED_STAGES = (2, 1, 4), (10, 3)
PAPER_STEPS, PAPER_STAGES = (1, 0.4), (200,)


class Result(NamedTuple):
    """A method's best setting. `limit` is the time after which a lap was stopped."""

    setting: str
    laps: list[Lap]
    limit: float


class Stop(NamedTuple):
    """Where `fit` stopped by itself. `error` is in units of ε."""

    seconds: float
    work: float
    error: float
    converged: bool


def mfld_grid(problem: Large) -> list[Entry]:
    def entry(step: float, count: int) -> Entry:
        label = f"η = {step:.3g}, M = {count}"
        return Entry(label, count, lambda model, seed: problem.mfld(model, step, seed))

    return [
        entry(step * problem.slow_step, round(share * problem.particles))
        for share, step in product(MFLD_SHARES, MFLD_STEPS)
    ]


def algorithm_2_grid(problem: Large, steps: Sequence[float], stages: Sequence[int]) -> list[Entry]:
    def entry(sampler: ULA, count: int) -> Entry:
        label = f"η = {sampler.step_size:.2g}, {sampler.steps} steps, M = {count}"
        options = {"sampler": sampler, "dual_update": "coordinate"}
        return Entry(label, count, lambda model, seed: problem.optimizer(model, seed, **options))

    unit = problem.lambda2 * problem.slow_step  # ULA's potential is MFLD's, divided by λ2.
    return [
        entry(ULA(step * unit, stage), round(share * problem.particles))
        for share, stage, step in product(ULA_SHARES, stages, steps)
    ]


def contest(
    problem: Large, optimum: Reference, seeds: int, limit: float, rivals: Sequence[str]
) -> dict[str, Result]:
    ours = race.defaults(problem)
    race.lap(problem, optimum, ours, seeds, limit)  # Loads the code that PyTorch imports late.
    results = {OURS: Result(ours.label, race.laps(problem, optimum, ours, seeds, limit), limit)}
    limit = min(limit, PATIENCE * race.median(results[OURS].laps))
    grids = {
        MFLD: mfld_grid(problem),
        TUNED: algorithm_2_grid(problem, TUNED_STEPS, TUNED_STAGES),
        PAPER: algorithm_2_grid(problem, PAPER_STEPS, PAPER_STAGES),
    }
    for name in rivals:
        entry, laps = race.best(problem, optimum, grids[name], seeds, limit)
        results[name] = Result(entry.label, laps, limit)
    return results


def stop(problem: Large, optimum: Reference, seed: int) -> Stop:
    start = race.clock(problem.x.device)
    model = problem.model()
    optimizer = problem.optimizer(model, seed)
    converged = optimizer.fit(progress=False).converged
    seconds = race.clock(problem.x.device) - start
    error = distance(model, problem.x_test, optimum.test) / problem.tolerance
    return Stop(seconds, optimizer.gradient_evaluations, error, converged)


def measure(
    problem: Large, optimum: Reference, seeds: int, limit: float, rivals: Sequence[str]
) -> tuple[dict, list]:
    """The contest and the stops as plain tuples, which the cache can load."""
    results = {
        method: (setting, list(map(tuple, laps)), cut)
        for method, (setting, laps, cut) in contest(problem, optimum, seeds, limit, rivals).items()
    }
    return results, [tuple(stop(problem, optimum, seed)) for seed in range(seeds)]


def ratio(results: dict[str, Result], rival: str) -> tuple[float, str]:
    """The rival's median time over ours, and "> " if that is only a lower bound."""
    seconds, ours = race.median(results[rival].laps), race.median(results[OURS].laps)
    return min(seconds, results[rival].limit) / ours, "> " * (seconds == math.inf)


def row(problem: str, method: str, results: dict[str, Result]) -> list[object]:
    setting, laps, limit = results[method]
    times, bound = ratio(results, method)
    if bound:
        return [problem, method, "none reached ε", f"> {limit:.3g}", "", "", f"> {times:.3g}"]
    low, high = (pick(lap.seconds for lap in laps) for pick in (min, max))
    seconds, work = race.median(laps), race.median(laps, "work")
    spread = f"{low:.3g} to {high:.3g}"
    return [problem, method, setting, f"{seconds:.3g}", spread, f"{work:.3g}", f"{times:.3g}"]


def summary(rival: str, contests: Sequence[dict[str, Result]]) -> list[object]:
    times, bounds = zip(*(ratio(results, rival) for results in contests), strict=True)
    least, least_bound = min(zip(times, bounds, strict=True))
    mean = statistics.geometric_mean(times)
    return [rival, f"{max(bounds)}{mean:.3g}", f"{least_bound}{least:.3g}"]


def stop_row(problem: str, stops: Sequence[Stop]) -> list[object]:
    seconds, work, errors, converged = zip(*stops, strict=True)
    medians = (f"{statistics.median(values):.3g}" for values in (seconds, work))
    return [problem, *medians, f"{sum(converged)} of {len(stops)}", f"{max(errors):.2f}·ε"]


def plot(problems: dict[str, Large], contests: dict[str, dict[str, Result]]) -> Figure:
    figure = Figure(figsize=(14, 6.4), layout="constrained")
    for place, (name, results) in enumerate(contests.items(), 1):
        axes = figure.add_subplot(2, 4, place, title=name, xlabel="seconds")
        for colour, (method, result) in enumerate(results.items()):
            for seed, lap in enumerate(lap for lap in result.laps if lap.curve):
                style = {"color": f"C{colour}", "alpha": 0.7, "linewidth": 1, "markersize": 2}
                label = None if seed else method
                axes.loglog(*zip(*lap.curve, strict=True), ".-", label=label, **style)
        axes.axhline(problems[name].tolerance, color="k", linestyle=":", label="ε")
        axes.tick_params("x", which="minor", labelbottom=False)  # On a short range they overlap.
    for axes in figure.axes[::4]:
        axes.set_ylabel("distance from the optimum")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser("speed", __doc__)
    parser.add_argument("--device", default="cpu", help="(default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=5, help="(default: %(default)s)")
    parser.add_argument("--limit", type=float, default=60, help="seconds a run (default: 60)")
    parser.add_argument("--mfld-only", action="store_true", help="leave Algorithm 2 out")
    parser.add_argument("--only", nargs="+", help="the problems to race on (default: all)")
    args = command.parse_resumable(parser, "speed", argv)
    rivals = (MFLD,) if args.mfld_only else (MFLD, TUNED, PAPER)
    settings = args.seeds, args.limit, rivals
    problems = large_problems.named(args.data, args.only)
    contests, stops = {}, {}
    for name, problem in tqdm(problems.items(), disable=None):
        problem = problem.to(args.device)
        task = partial(measure, problem, reference(problem, args.cache), *settings)
        key = (*astuple(problem), args.device, *settings)
        results, stopped = cached(args.parts, key, task)
        contests[name] = {
            method: Result(setting, [Lap(*lap) for lap in laps], limit)
            for method, (setting, laps, limit) in results.items()
        }
        stops[name] = [Stop(*values) for values in stopped]
        times = (f"{race.median(run.laps):.3g} s by {k}" for k, run in contests[name].items())
        tqdm.write(f"{name}: {'; '.join(times)}", file=sys.stderr)
    tables = [
        f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads",
        command.table(
            ["Problem", "Method", "Setting", "Seconds", "Range", "Gradients", "Times PSDCA's"],
            [row(name, method, contests[name]) for name in problems for method in contests[name]],
        ),
        command.table(
            ["Times PSDCA's, on all problems", "Geometric mean", "Least"],
            [summary(rival, list(contests.values())) for rival in rivals],
        ),
        command.table(
            ["Problem", "Seconds until fit stops", "Gradients", "Converged", "Worst error"],
            [stop_row(name, stops[name]) for name in problems],
        ),
    ]
    numbers = {"contests": contests, "stops": stops}
    command.publish(args.out, "speed", tables, numbers, plot(problems, contests))


if __name__ == "__main__":
    main()
