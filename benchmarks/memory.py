"""Holds the memory estimate against the peak of real fits. Linux only."""

import re
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import command, large_problems
from benchmarks.large_problems import Large
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.samplers import MALA
from torch_psdca.solvers.bounded.memory import BoundedBudget

# n, d and M of Gaussian data: MNIST's size, and then each of the three in the lead.
SIZES = [(1000, 784, 2500), (20_000, 20, 1000), (200, 5000, 1000), (200, 20, 100_000)]
OBJECTIVE = {"loss": "squared", "lambda1": 1e-2, "lambda2": 1e-3, "seed": 0}


class Peak(NamedTuple):
    """Bytes beyond the data and the imports."""

    shape: tuple[int, int, int]
    used: int
    estimate: int


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_new_process(function: Callable, *arguments):
    """So that memory which an earlier measurement has freed cannot hide this one's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak(
    x: Tensor, particles: int, train: Callable[[MeanFieldNet], object], limit: int | None = None
) -> Peak:
    small = PSDCA(MeanFieldNet(20), (torch.randn(20, 20), torch.zeros(20)), **OBJECTIVE)
    small.fit(progress=False)  # Loads the code that PyTorch imports late.
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
    before = resident("VmRSS")
    model = MeanFieldNet(x.shape[1], num_particles=particles)
    train(model)
    return Peak(
        (*x.shape, particles),
        resident("VmHWM") - before,
        BoundedBudget(model, particles, limit).estimate(len(x)),
    )


def mnist(problem: Large) -> Peak:
    """A whole fit with the defaults."""
    problem.x.sum()  # Data from another process counts as resident only once it has been read.
    return peak(
        problem.x, problem.particles, lambda model: problem.optimizer(model).fit(progress=False)
    )


def gaussian(
    rows: int, features: int, particles: int, sampler: MALA | None, limit: int | None = None
) -> Peak:
    """A few epochs with all particles, a look for a lost mode, and the last re-weighting."""
    x = torch.randn(rows, features)
    warnings.filterwarnings("ignore", "fit did not converge")

    def train(model: MeanFieldNet) -> None:
        options = {"sampler": sampler, "particle_schedule": lambda _: particles}
        optimizer = PSDCA(model, (x, x[:, 0].tanh()), **OBJECTIVE, **options, memory_limit=limit)
        for _ in range(4):
            optimizer.step()
        optimizer.fit(max_epochs=1, tol=1e9, progress=False)

    return peak(x, particles, train, limit)


def row(data: str, result: Peak) -> list[object]:
    (n, d, m), used, estimate = result
    sizes = (f"{size / 2**20:.0f}" for size in (used, estimate))
    return [data, n, d, m, *sizes, f"{used / (4 * n * m):.1f}"]


def main() -> None:
    args = command.parser("memory", __doc__).parse_args()
    rows = [row("mnist", in_new_process(mnist, large_problems.mnist(args.data)))]
    for name, sampler in (("Gaussian", None), ("Gaussian, MALA", MALA(1e-4, 2))):
        rows += [row(name, in_new_process(gaussian, *size, sampler)) for size in SIZES]
    rows.append(row("Gaussian, in 100 MiB", in_new_process(gaussian, *SIZES[1], None, 100 * 2**20)))
    header = ["Data", "n", "d", "M", "Peak, MiB", "Estimate, MiB", "Peak in arrays of n × M"]
    command.publish(args.out, "memory", [command.table(header, rows)], rows)


if __name__ == "__main__":
    main()
