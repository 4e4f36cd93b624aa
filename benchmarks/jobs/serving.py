"""The time to predict a data frame of one row, and one of many."""

import statistics
import timeit
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import tabular

TABLES = ("credit_data", "diamonds", "ames", "deliveries", "concrete")
BATCH = 10_000
CALLS = {1: 200, BATCH: 7}  # For each number of rows. The median counts.


def seconds(method: str, model, rows) -> float:
    """On one thread. CatBoost would take them all."""
    options = {"thread_count": 1} if method == tabular.CATBOOST else {}
    predict = partial(getattr(model, "predict_proba", model.predict), rows, **options)
    return statistics.median(timeit.repeat(predict, number=1, repeat=CALLS[len(rows)]))


def beside_catboost(args) -> Iterator[list[object]]:
    yield ["Table", "One row, ms", "Over CatBoost's", f"{BATCH:,} rows, ms", "Over CatBoost's"]
    for name in TABLES:
        x, y = tabular.table(args.data, name)
        train, test = tabular.split(len(y), seed=0)
        times = []
        for method in (tabular.OURS, tabular.CATBOOST):
            model, frame = tabular.prepared(method, x, labels=y.dtype.kind == "i", seed=0)
            model.fit(frame.iloc[train], y[train])
            batches = (frame.iloc[np.resize(test, rows)] for rows in CALLS)
            times.append([seconds(method, model, rows) for rows in batches])
        line = [name]
        for own, rival in zip(*times, strict=True):
            line += [f"{1000 * own:.3g}", f"{own / rival:.2f}"]
        yield line
