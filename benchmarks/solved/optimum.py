"""How near a run comes to the optimum, how soon, and whether its certificate knows."""

import statistics
from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from itertools import product

import torch

from benchmarks import large_problems, race
from benchmarks.cache import cached
from benchmarks.exact_relu import EXACT
from benchmarks.large_problems import Large
from benchmarks.references import Reference, distance
from torch_psdca.optimizer import with_tuning

SEEDS = 10
LONG_STEPS = with_tuning(pace=2.0)


def exact(args) -> Iterator[list[object]]:
    yield ["Problem", "Converged", "Median error", "Worst error", "Median epochs"]
    for name, problem in EXACT.items():
        runs = [problem.start(seed=seed) for seed in range(SEEDS)]
        results = [optimizer.fit(progress=False) for _, optimizer in runs]
        converged = [result.converged for result in results]
        epochs = [result.epochs for result in results]
        errors = [problem.error(model) for model, _ in runs]
        shares = (f"{pick(errors):.1%}" for pick in (statistics.median, max))
        yield [name, f"{sum(converged)} of {SEEDS}", *shares, statistics.median(epochs)]


def concrete_relu(args) -> tuple[Large, Reference]:
    """Its optimum is the mean of two long runs with many particles and short steps."""
    rows = large_problems.table(args.data, "concrete")[:3]
    problem = Large(*rows, 8e-3, 2.56e-3, 0.08, 1e-3, 0, scale=50.0, neuron="relu")

    @torch.no_grad()
    def long_run(seed: int) -> torch.Tensor:
        model, taken = problem.model(1000), []
        optimizer = problem.optimizer(model, seed, with_tuning(pace=0.5, snapshots=1))
        for _ in range(150):
            optimizer.step()
            taken.append(model(torch.cat([problem.x, problem.x_test]))[:, 0])
        return torch.stack(taken[30:]).mean(0)

    key = astuple(problem)
    first, second = (cached(args.cache, (*key, s), partial(long_run, s)) for s in (1000, 1001))
    train, test = ((first + second) / 2).tensor_split([len(problem.x)])
    return problem, Reference(train, test, float((first - second).square().mean().sqrt()))


def certificate(args) -> Iterator[list[object]]:
    problem, optimum = concrete_relu(args)

    def on_concrete(seed: int, **options):
        return (model := problem.model()), problem.optimizer(model, seed, **options)

    cases = [(small.start, small.distance, SEEDS) for small in EXACT.values()]
    cases.append((on_concrete, partial(distance, inputs=problem.x, predictions=optimum.train), 4))
    yield ["Runs", "Count", "`prediction_error` at least the truth", "Median ratio"]
    kinds = {"Converged": {}, "After one epoch": {}, "Steps twice too long": {"kind": LONG_STEPS}}
    for kind, options in kinds.items():
        ratios = []
        for start, truth, seeds in cases:
            for model, optimizer in (start(seed=seed, **options) for seed in range(seeds)):
                optimizer.step() if "epoch" in kind else optimizer.fit(progress=False)
                ratios.append(optimizer.certify().prediction_error / truth(model))
        yield [kind, len(ratios), sum(r >= 1 for r in ratios), f"{statistics.median(ratios):.1f}"]


def race_on_concrete(args) -> Iterator[list[object]]:
    problem, optimum = concrete_relu(args)
    race.lap(problem, optimum, race.defaults(problem), SEEDS, 10)  # It loads late imports.
    ours = race.laps(problem, optimum, race.defaults(problem), 5, 10)
    limit, errors = 12 * race.median(ours), []
    grid = [
        race.Entry("", count, lambda model, seed, step=step: problem.mfld(model, step, seed))
        for count, step in product((250, 1000), (1e-4, 3e-4, 1e-3, 3e-3, 1e-2))
    ]
    theirs = min(race.lap(problem, optimum, entry, 0, limit).seconds for entry in grid)
    for seed in range(5):
        converged = problem.optimizer(model := problem.model(), seed).fit(progress=False).converged
        away = distance(model, problem.x_test, optimum.test) / problem.tolerance
        errors.append(away if converged else float("inf"))
    yield ["Seconds to ε", "Tuned MFLD's", "Worst error of `fit`"]
    rival = f"{theirs:.3g}" if theirs < limit else f"> {limit:.3g}"
    yield [f"{race.median(ours):.3g}", rival, f"{max(errors):.2f}·ε"]
