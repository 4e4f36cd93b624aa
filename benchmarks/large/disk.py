"""A fit of rows that a memory limit leaves on disk, beside the same fit in memory."""

import statistics
import tempfile
import threading
import time
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.large.measuring import load_late_imports
from benchmarks.memory import in_new_process, resident
from torch_psdca import PSDCA, MeanFieldNet

ROWS = 400_000
COLUMNS = 400
TESTED = 10_000
LIMIT = 200e6


def write(folder: Path) -> None:
    """The target depends on three directions, and its noise has a deviation of 0.5."""
    random = np.random.default_rng(0)
    x = random.standard_normal((ROWS + TESTED, COLUMNS), dtype=np.float32)
    first, second, third = (x @ random.standard_normal((COLUMNS, 3), np.float32)).T / COLUMNS**0.5
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", abs(first) + second * np.tanh(third) + random.normal(0, 0.5, len(x)))


def fit(folder: Path, limit: float | None) -> tuple[float, float, float]:
    """The test RMSE, the seconds, and the peak in MB, without pages that only cache the file."""
    x = np.load(folder / "x.npy", mmap_mode="r" if limit else None)
    y = np.load(folder / "y.npy")
    load_late_imports()
    peaks = [resident("RssAnon")]
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(0.02):
            peaks.append(resident("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = MeanFieldNet(COLUMNS, neuron="relu", scale="auto")
    optimizer = PSDCA(model, (x[:ROWS], y[:ROWS]), loss="squared", seed=0, memory_limit=limit)
    optimizer.fit(progress=False)
    seconds = time.perf_counter() - start
    is_done.set()
    errors = model(torch.tensor(x[ROWS:])).detach().numpy()[:, 0] - y[ROWS:]
    return float(np.sqrt(np.mean(errors**2))), seconds, (max(peaks) - peaks[0]) / 1e6


def beside_memory(args) -> Iterator[list[object]]:
    yield ["Rows", "Test RMSE", "Seconds", "Memory of the fit, MB"]
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for name, limit in {"In memory": None, "On disk": LIMIT}.items():
            error, seconds, peak = in_new_process(fit, Path(folder), limit)
            yield [name, f"{error:.3f}", f"{seconds:.1f}", f"{peak:.0f}"]


def small_limit(args) -> Iterator[list[object]]:
    """A step on 2,000 rows of 20 columns with 64 particles, under a limit of 1 MB and without."""
    x = torch.randn(2000, 20, generator=torch.Generator().manual_seed(0))
    models = {
        '`scale="auto"`': partial(MeanFieldNet, 20, num_particles=64, neuron="relu"),
        "`for_data`": partial(MeanFieldNet.for_data, x, num_particles=64),
    }
    yield ["Model", "Seconds for a step", "Under the limit", "Ratio"]
    for name, model in models.items():
        seconds = []
        for limit in (None, 1e6):
            rows = x, x[:, 0].sin()
            optimizer = PSDCA(model(), rows, loss="squared", seed=0, memory_limit=limit)
            optimizer.step()
            seconds.append(statistics.median(timeit.repeat(optimizer.step, repeat=5, number=1)))
        yield [name, *(f"{taken:.3f}" for taken in seconds), f"{seconds[1] / seconds[0]:.1f}"]
