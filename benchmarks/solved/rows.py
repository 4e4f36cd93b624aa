"""Many rows: from disk under a memory limit, and beside CatBoost. Linux only."""

import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1

from benchmarks import tabular
from benchmarks.memory import in_new_process, resident
from torch_psdca import PSDCA, MeanFieldNet

LIMIT, TESTED = 2**26, 20_000


def _epoch_from_disk(path: str, rows: int) -> tuple[float, float]:
    """The seconds, and the peak of memory in MiB. Pages that only cache the file do not count."""
    x, y = np.load(f"{path}/x.npy", mmap_mode="r")[:rows], np.load(f"{path}/y.npy")[:rows]
    peaks, done = [], threading.Event()

    def epoch(count: int) -> None:
        model = MeanFieldNet(20, num_particles=128, neuron="relu", scale="auto")
        PSDCA(model, (x[:count], y[:count]), loss="squared", seed=0, memory_limit=LIMIT).step()

    def watch() -> None:
        while not done.wait(0.01):
            peaks.append(resident("RssAnon"))

    epoch(200)  # It loads late imports.
    before, start = resident("RssAnon"), time.perf_counter()
    threading.Thread(target=watch).start()
    epoch(rows)
    done.set()
    return time.perf_counter() - start, (max(peaks) - before) / 2**20


def from_disk(args) -> Iterator[list[object]]:
    yield ["Rows", "Seconds for the settings and an epoch", "Peak, MiB"]
    with tempfile.TemporaryDirectory() as path:
        for name, values in zip(
            "xy", make_friedman1(10**6, 20, noise=1, random_state=0), strict=True
        ):
            np.save(Path(path, name), values)
        for rows in (10**5, 10**6):
            yield [f"{rows:,}", *(f"{v:.0f}" for v in in_new_process(_epoch_from_disk, path, rows))]


def large_tables(args) -> Iterator[list[object]]:
    tables = {"protein": tabular.table(args.data, "protein")}
    if args.rows:
        x, y = make_friedman1(args.rows + TESTED, 20, noise=1, random_state=0)
        tables["Friedman's"] = pd.DataFrame(x), y
    yield ["Table", "Training rows", "Ours", "Seconds", "CatBoost", "Seconds"]
    for name, (x, y) in tables.items():
        order = np.random.default_rng(0).permutation(len(y))
        rows = np.split(order, [min(len(y) // 4, TESTED)])[::-1]
        scores = [tabular.score(m, x, y, rows, 0) for m in (tabular.OURS, tabular.CATBOOST)]
        cells = (
            cell for error, seconds, *_ in scores for cell in (f"{error:.4g}", f"{seconds:.0f}")
        )
        yield [name, f"{len(rows[0]):,}", *cells]
