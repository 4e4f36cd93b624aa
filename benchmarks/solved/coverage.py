"""The band where a model fits its rows far more closely than new ones."""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets
from torch_psdca.sklearn import MeanFieldRegressor

SEEDS = 10
TESTED = 2000


def smooth(seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    x = random.normal(size=(TESTED, 4))
    signal = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + 0.3 * x[:, 3]
    return x, signal + random.normal(0, 0.1, TESTED)


def two_of_many(seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    x = random.normal(size=(TESTED, 300))
    return x, x[:, 0] + x[:, 1] + random.normal(0, 0.3, TESTED)


def shuffled(folder: Path | None, name: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    table = datasets.arrays(folder, f"uci_{name}")
    order = np.random.default_rng(seed).permutation(len(table["x"]))
    return table["x"][order], table["y"][order].ravel()


def close_fits(args) -> Iterator[list[object]]:
    problems = [
        ("A smooth function of 4 columns", smooth, 50, "relu"),
        ("Two of 300 columns", two_of_many, 100, "relu"),
        ("concrete", partial(shuffled, args.data, "concrete"), 50, "relu"),
        ("energy", partial(shuffled, args.data, "energy"), 500, "tanh"),
    ]
    yield ["Within the 90% band", "Rows", "Neuron", "Mean", "Least", "Most"]
    for name, table, rows, neuron in problems:
        shares = []
        for seed in range(SEEDS):
            x, y = table(seed)
            model = MeanFieldRegressor(neuron=neuron, random_state=seed).fit(x[:rows], y[:rows])
            mean, std = model.predict(x[rows:], return_std=True)
            shares.append(np.mean(abs(mean - y[rows:]) < 1.645 * std))
        figures = statistics.mean(shares), min(shares), max(shares)
        yield [name, rows, neuron, *(f"{share:.0%}" for share in figures)]
