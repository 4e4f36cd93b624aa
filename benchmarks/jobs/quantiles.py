"""Three quantiles from one model."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks import tabular
from benchmarks.jobs.scoring import converted, means, shuffled
from benchmarks.large.boosting import for_trees
from benchmarks.large.tables import Task
from torch_psdca.sklearn import MeanFieldRegressor

LEVELS = np.array([0.1, 0.5, 0.9])
TESTED = 5000


def synthetic(rows: int, seed: int) -> Task:
    """The noise is skewed, and follows a column that the median hardly depends on."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(6, rows + TESTED))
    noise = np.exp(0.6 * x[3]) * (random.gamma(2, 0.3, rows + TESTED) - 0.5)
    y = np.sin(2 * x[0]) + 0.5 * x[1] * x[2] + noise
    return shuffled(pd.DataFrame(x.T), y, rows, seed)


def public(name: str, rows: int, folder: Path | None, seed: int) -> Task:
    return shuffled(*tabular.table(folder, name), rows, seed)


def tasks(folder: Path | None) -> dict:
    return {
        "Synthetic, 2,000 rows": partial(synthetic, 2000),
        "Synthetic, 20,000 rows": partial(synthetic, 20_000),
        "Power plant, 2,000 rows": partial(public, "power_plant", 2000, folder),
        "Deliveries, 4,000 rows": partial(public, "deliveries", 4000, folder),
        "Diamonds, 20,000 rows": partial(public, "diamonds", 20_000, folder),
    }


def pinball(predictions: np.ndarray, y: np.ndarray) -> float:
    errors = y[:, None] - predictions
    return float(np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean())


def ours(task: Task, seed: int) -> tuple[float, ...]:
    """The loss, the rows that cross, and the share under each quantile."""
    model = MeanFieldRegressor(loss="quantile", quantile=list(LEVELS), random_state=seed)
    predictions = model.fit(task.x, task.y).predict(task.x_test)
    crossing = (np.diff(predictions) < 0).any(1).sum()
    return pinball(predictions, task.y_test), crossing, *(task.y_test < predictions.T).mean(1)


def rivals(task: Task, seed: int) -> tuple[float]:
    task = converted(task, lambda x: x.apply(for_trees))
    options = {"learning_rate": 0.05, "max_iter": 1000, "early_stopping": True}
    by_level = [
        HistGradientBoostingRegressor(loss="quantile", quantile=level, random_state=seed, **options)
        .fit(task.x, task.y)
        .predict(task.x_test)
        for level in LEVELS
    ]
    return (pinball(np.stack(by_level, 1), task.y_test),)


def beside_boosting(args) -> Iterator[list[object]]:
    yield ["Quantiles", "Our pinball loss", "Over boosting's", "Rows under each", "Rows that cross"]
    scored = means(tasks(args.data), lambda *given: (*rivals(*given), *ours(*given)), args.splits)
    for name, (boosting, own, crossing, *shares) in scored:
        under = ", ".join(f"{share:.1%}" for share in shares)
        yield [name, f"{own:.4g}", f"{own / boosting:.3f}", under, f"{crossing:g}"]
