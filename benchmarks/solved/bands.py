"""Error bars where the noise differs between groups, and their cost in Bayesian optimisation."""

import statistics
import time
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from benchmarks import tabular
from torch_psdca.sklearn import MeanFieldRegressor

TRAINED, SEEDS = 900, 3


def fares(seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Skewed prices, whose deviation in the first class is six times that in the third."""
    random, rows = np.random.default_rng(seed), 6000
    group = random.choice(3, rows, p=[0.25, 0.2, 0.55])
    x = pd.DataFrame({"class": group.astype(str), "age": random.uniform(1, 70, rows)})
    noise = np.array([78, 20, 13])[group] * random.lognormal(0, 0.6, rows)
    return x, noise + x["age"].to_numpy() / 5, group


def diamonds(seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Prices in dollars, grouped by the thirds of their weight."""
    x, logs = tabular.table(None, "diamonds")
    rows = np.random.default_rng(seed).permutation(len(x))[:6000]
    return x.iloc[rows], np.exp(logs[rows]), pd.qcut(x["carat"], 3, labels=False).to_numpy()[rows]


def groups(args) -> Iterator[list[object]]:
    yield ["Within the 90% band", "All rows", "First group", "Second", "Third"]
    for data in (fares, diamonds):
        shares = []
        for seed in range(SEEDS):
            x, y, group = data(seed)
            model = MeanFieldRegressor(random_state=seed).fit(x[:TRAINED], y[:TRAINED])
            mean, std = model.predict(x[TRAINED:], return_std=True)
            covered = pd.Series(abs(mean - y[TRAINED:]) < 1.645 * std)
            shares.append([covered.mean(), *covered.groupby(group[TRAINED:]).mean()])
        yield [data.__name__, *(f"{share:.1%}" for share in np.mean(shares, 0))]


def search(args) -> Iterator[list[object]]:
    """A step fits the 50 to 60 rows so far, and scores 1,000 candidates."""
    kernel = 1.0 * kernels.Matern(np.ones(4), nu=2.5) + kernels.WhiteKernel(0.01)
    models = {
        "`MeanFieldRegressor(warm_start=True)`": MeanFieldRegressor(warm_start=True),
        "A Gaussian process": GaussianProcessRegressor(kernel, normalize_y=True),
    }
    warnings.filterwarnings("ignore", module="sklearn.gaussian_process")
    yield ["Model", "Seconds for a step"]
    for name, model in models.items():
        random, seconds = np.random.default_rng(0), []
        x = random.uniform(-2, 2, (50, 4))
        for _ in range(11):
            y, candidates = np.sin(x).sum(1) + x[:, 0] * x[:, 1], random.uniform(-2, 2, (1000, 4))
            start = time.perf_counter()
            mean, std = model.fit(x, y).predict(candidates, return_std=True)
            seconds.append(time.perf_counter() - start)
            x = np.vstack([x, candidates[np.argmax(mean + 2 * std)]])
        yield [name, f"{statistics.median(seconds[1:]):.3f}"]
