"""Figures 1 to 3: teachers on Gaussian inputs."""

import math
from collections.abc import Sequence

import torch

from benchmarks.paper.drawing import Curve, Panel, curve
from benchmarks.paper.methods import MFLD, PDA, Algorithm2, MeanFieldSGD, Method, NtkSGD, TunedPath
from benchmarks.paper.runs import PILOT_SEED, Runner, marks
from benchmarks.paper.tasks import Task, Teacher
from torch_psdca import MeanFieldNet
from torch_psdca.core.precision import ROUNDING
from torch_psdca.objectives import primal

EXCESS = "excess objective"
LAMBDAS = (1e-2, 1e-3, 1e-4)
PILOT_SHARE = 0.1  # Of a figure's work, for each step size that is tried.


def objective(model: MeanFieldNet, task: Task) -> dict[str, float]:
    # SGD can merge particles, which makes the entropy −∞. `primal` would take them for the copies
    # that P-SDCA's selection makes, but those come with uneven weights.
    merged = torch.pdist(model.particles).min() <= ROUNDING * model.particles.norm(dim=1).max()
    if merged and len(model.log_weights.unique()) == 1:
        return {"training": math.inf}
    return {"training": primal(model, (task.x, task.y), **task.objective)}


def both_objectives(model: MeanFieldNet, task: Task) -> dict[str, float]:
    test = primal(model, (task.x_test, task.y_test), **task.objective)
    return objective(model, task) | {"test": test}


def held_out_error(model: MeanFieldNet, task: Task) -> dict[str, float]:
    return {"test": float((model(task.x_test)[:, 0] - task.y_test).square().mean())}


def excess(curves: Sequence[Curve]) -> list[Curve]:
    """Less the lowest value that any method saw in the same repeat."""
    lowest = torch.cat([line.y for line in curves], 1).nan_to_num(math.inf).amin(1, keepdim=True)
    return [line._replace(y=line.y - lowest) for line in curves]


def figure_1(runner: Runner) -> list[list[Panel]]:
    return [[*_convergence(runner), _generalisation(runner)]]


def _convergence(runner: Runner) -> list[Panel]:
    task = Teacher(torch.relu, 500, 50, bias=0.3, noise=0.1).task(1e-4, 1e-4, 0)
    stage, epochs = runner.pick((1000, 40), (10, 5))
    rival = runner.tune(MFLD, task, objective, "training", runner.pick(2000, 5))
    runs = {
        method: runner.run(task, method, both_objectives, range(0, 1 + epochs * n, n), 0, True)
        for method, n in ((Algorithm2(1e-3, stage), 1), (TunedPath(), 1), (rival, stage))
    }
    iterations = torch.arange(epochs + 1.0).double()[None]
    return [
        Panel(
            f"ReLU teacher, {rows} data",
            f"{EXCESS}, {rows}",
            excess([curve(m, [run], rows)._replace(x=iterations) for m, run in runs.items()]),
            x_label="outer iterations",
        )
        for rows in ("training", "test")
    ]


def _generalisation(runner: Runner) -> Panel:
    teacher = Teacher(torch.sign, 1000, 50, bias=0.3, noise=0.1)
    work, stage, repeats = runner.pick((5000, 100, 10), (20, 5, 2))
    pilot, *tasks = (teacher.task(1e-3, 1e-4, seed) for seed in (PILOT_SEED, *range(repeats)))
    methods = [Algorithm2(1e-4, stage), PDA(1e-4, stage), TunedPath()]
    for kind in (MFLD, MeanFieldSGD, NtkSGD):
        methods.append(runner.tune(kind, pilot, held_out_error, "test", PILOT_SHARE * work))
    curves = _curves(runner, tasks, methods, held_out_error, "test", work)
    return Panel("Sign teacher", "test mean squared error", curves)


def figure_2(runner: Runner) -> list[list[Panel]]:
    teacher = Teacher(torch.relu, 100, 10, noise=0.5)
    work, stage, repeats = runner.pick((20_000, 200, 1), (20, 5, 1))
    methods = [Algorithm2(1e-3, stage), PDA(1e-3, stage)]
    return [
        [
            Panel(
                f"λ1 = λ2 = {lam:g}",
                EXCESS,
                _excess_curves(runner, teacher, (lam, lam), methods, [1e-3], work, repeats),
            )
            for lam in LAMBDAS
        ]
    ]


def figure_3(runner: Runner) -> list[list[Panel]]:
    teacher = Teacher(torch.tanh, 100, 5, neurons=10, signal_to_noise=7)
    work, stage, repeats = runner.pick((10_000, 200, 10), (20, 5, 2))
    methods = [Algorithm2(1e-4, stage), PDA(1e-4, stage)]
    return [
        [
            Panel(
                f"λ1 = 0.01, λ2 = {lam:g}",
                EXCESS,
                _excess_curves(runner, teacher, (1e-2, lam), methods, [1e-4, 1e-5], work, repeats),
            )
            for lam in LAMBDAS
        ]
    ]


def _excess_curves(
    runner: Runner,
    teacher: Teacher,
    lambdas: tuple[float, float],
    methods: Sequence[Method],
    sgd_steps: Sequence[float],
    work: float,
    repeats: int,
) -> list[Curve]:
    pilot, *tasks = (teacher.task(*lambdas, seed) for seed in (PILOT_SEED, *range(repeats)))
    tuned = [
        runner.tune(kind, pilot, objective, "training", PILOT_SHARE * work)
        for kind in (MFLD, MeanFieldSGD)
    ]
    methods = [*methods, TunedPath(), *tuned, *map(MeanFieldSGD, sgd_steps)]
    return excess(_curves(runner, tasks, methods, objective, "training", work))


def _curves(
    runner: Runner, tasks: Sequence[Task], methods: Sequence[Method], measure, value, work
) -> list[Curve]:
    at = marks(work, runner.pick(40, 5))
    return [
        curve(m, [runner.run(task, m, measure, at, seed) for seed, task in enumerate(tasks)], value)
        for m in methods
    ]
