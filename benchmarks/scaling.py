"""Time and memory as the rows, the features and the particles grow. Linux only."""

import argparse
import statistics
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from matplotlib.figure import Figure

from benchmarks import command, large_problems
from benchmarks.cache import cached
from benchmarks.large_problems import Large
from benchmarks.memory import in_new_process, peak
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.mnist import digits
from torch_psdca.training.reporting import Logbook

BASE = {"n": 1000, "d": 10, "M": 200}
GROWTH = (1, 10, 100)
TIMED_EPOCHS, TEST_ROWS = 3, 100_000


def teacher(rows: int, width: int, particles: int = 1000) -> tuple[Large, torch.Tensor]:
    """The problem, and its test targets."""
    x, y, _ = large_problems.teacher(torch.sign, TEST_ROWS + rows, width, 0)
    parts = {"x": x[TEST_ROWS:], "y": y[TEST_ROWS:], "x_test": x[:TEST_ROWS]}
    return replace(large_problems.sign(), **parts, particles=particles), y[:TEST_ROWS]


def grow(n: int, d: int, M: int) -> dict[str, float]:
    """A whole fit, and then epochs with all particles.

    ε is measured from where the fit ends, on 1,000 test rows. That scoring is not timed.
    """
    problem, _ = teacher(n, d, M)
    test, numbers = problem.x_test[:1000], {}

    def train(model: MeanFieldNet) -> None:
        seconds, path, start = 0.0, [], time.perf_counter()
        optimizer = problem.optimizer(model)

        def observe(*_) -> None:
            nonlocal seconds, start
            seconds += time.perf_counter() - start
            path.append((seconds, torch.cat([model(rows) for rows in test.split(50)])))
            start = time.perf_counter()

        with patch.object(Logbook, "write", observe), torch.no_grad():
            optimizer.fit(progress=False, writer=argparse.Namespace(flush=lambda: None))
            observe()
        errors = [(t, (f - path[-1][1]).square().mean().sqrt()) for t, f in path]
        numbers["to ε"] = next(t for t, error in errors if error < problem.tolerance)
        numbers["fit"], numbers["epoch"] = seconds, epoch_seconds(optimizer)

    used = peak(problem.x, M, train).used
    return numbers | {"MiB": used / 2**20}


def epoch_seconds(optimizer: PSDCA, epochs: int = TIMED_EPOCHS) -> float:
    ticks = [time.perf_counter()]
    for _ in range(epochs):
        optimizer.step()
        ticks.append(time.perf_counter())
    return statistics.median(torch.tensor(ticks, dtype=torch.float64).diff().tolist())


def whole_fit(problem: Large, y_test: torch.Tensor) -> list[object]:
    warnings.filterwarnings("ignore", "fit did not converge")
    row = []

    def train(model: MeanFieldNet) -> None:
        start, optimizer = time.perf_counter(), problem.optimizer(model)
        result = optimizer.fit()
        row.extend([result.converged, result.epochs, f"{optimizer.gradient_evaluations:.0f}"])
        row.append(f"{time.perf_counter() - start:.0f}")
        with torch.no_grad():
            row.append(f"{(model(problem.x_test)[:, 0] - y_test).square().mean() / 2:.5f}")

    used = peak(problem.x, problem.particles, train).used
    return [f"{len(problem.x):,}", *row, f"{used / 2**20:,.0f}"]


def million(rows: int) -> list[object]:
    problem, y_test = teacher(1_000_000, 50)
    return whole_fit(replace(problem, x=problem.x[:rows], y=problem.y[:rows]), y_test)


def all_digits(folder: Path) -> list[object]:
    train, test = digits.from_folder(folder, (2, 4), 11_800)
    problem = replace(large_problems.mnist(folder), x=train.x, y=train.y, x_test=test.x)
    return whole_fit(problem, test.y)


def draw_growth(args) -> None:
    figure, rows = Figure((10, 3.8), layout="constrained"), []
    left, right = figure.subplots(1, 2)
    for name in BASE:
        sizes = [BASE | {name: times * BASE[name]} for times in GROWTH]
        results = [
            cached(args.parts, size.items(), partial(in_new_process, grow, *size.values()))
            for size in sizes
        ]
        for axes, key in ((left, "to ε"), (right, "MiB")):
            axes.loglog(GROWTH, [result[key] for result in results], "o-", label=name)
        for size, result in list(zip(sizes, results, strict=True))[bool(rows) :]:
            rows.append(
                [*(f"{v:,}" for v in size.values()), *(f"{v:.3g}" for v in result.values())]
            )
    base = ", ".join(f"{name} = {size:,}" for name, size in BASE.items())
    left.set(xlabel=f"times {base}", ylabel="seconds to ε")
    right.set(xlabel=f"times {base}", ylabel="peak memory, MiB")
    left.legend()
    header = [*BASE, "Seconds to ε", "Whole fit, s", "An epoch, s", "Peak, MiB"]
    command.publish(args.out, "scaling", [command.table(header, rows)], rows, figure)


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser("scaling", __doc__)
    parts = ["growth", "mnist", "million"]
    parser.add_argument("--only", nargs="+", choices=parts, default=["growth"])
    args = command.parse_resumable(parser, "scaling", argv)
    if "mnist" in args.only and args.data is None:
        parser.error("mnist needs --data")
    fits = {
        "mnist": {"MNIST": (all_digits, args.data)},
        "million": {"Sign, a part": (million, 20_000), "Sign": (million, 1_000_000)},
    }
    header = ["Fit", "n", "Converged", "Epochs", "Gradients", "Seconds", "Test loss", "Peak, MiB"]
    for part in args.only:
        if part == "growth":
            draw_growth(args)
            continue
        rows = [[name, *in_new_process(*call)] for name, call in fits[part].items()]
        command.publish(args.out, f"scaling_{part}", [command.table(header, rows)], rows)


if __name__ == "__main__":
    main()
