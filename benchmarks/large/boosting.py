"""The estimators with nothing set, beside LightGBM."""

import statistics
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.large import tables
from benchmarks.large.measuring import GIB, Score, ours, score
from benchmarks.large.tables import Task
from benchmarks.memory import in_new_process

MILLION = 1_000_000
GROWING_ROWS = (8000, 80_000, 800_000, 10_000, 100_000, MILLION)
BUDGET = 2  # Seconds.
BUDGETED_ROWS = 80_000


def lightgbm(task: Task) -> Score:
    """It adds up to 2,000 trees at a rate of 0.05, until 50 in a row gain nothing on a tenth."""
    import lightgbm

    both = pd.concat([task.x, task.x_test]).rename(columns=str).apply(for_trees)
    x = both[: len(task.y)]
    held = len(x) // 10
    kind = lightgbm.LGBMClassifier if task.has_labels else lightgbm.LGBMRegressor
    model = kind(n_estimators=2000, learning_rate=0.05, n_jobs=1, verbose=-1)
    stopping = {
        "eval_set": [(x[:held], task.y[:held])],
        "callbacks": [lightgbm.early_stopping(50, verbose=False)],
    }
    converted = task._replace(x_test=both[len(x) :])
    with warnings.catch_warnings(action="ignore"):
        return score(lambda: model.fit(x[held:], task.y[held:], **stopping), converted)


def real_tables(args) -> Iterator[list[object]]:
    yield ["Table", "Training rows", "Ours", "LightGBM", "Error over LightGBM's", "Time over its"]
    error_ratios = []
    time_ratios = []
    for name in tables.REAL:
        task = tables.real(args.data, name)
        rival = lightgbm(task)
        own = Score(*np.mean([ours(task, seed) for seed in range(args.seeds)], 0))
        error_ratios.append(own.error / rival.error)
        time_ratios.append(own.seconds / rival.seconds)
        ratios = f"{error_ratios[-1]:.3f}", f"{time_ratios[-1]:.2f}"
        yield [name, f"{len(task.y):,}", _cell(own), _cell(rival), *ratios]
    error_ratio = statistics.geometric_mean(error_ratios)
    time_ratio = statistics.geometric_mean(time_ratios)
    yield ["Geometric mean", "", "", "", f"{error_ratio:.3f}", f"{time_ratio:.2f}"]


def million(args) -> Iterator[list[object]]:
    yield ["A million rows", "Test RMSE", "Seconds", "The process's peak, GiB"]
    for name, method in {"Ours": ours, "LightGBM": lightgbm}.items():
        found = in_new_process(_on_synthetic, method, MILLION, {})
        yield [name, f"{found.error:.4f}", f"{found.seconds:.1f}", f"{found.peak / GIB:.2f}"]


def growth(args) -> Iterator[list[object]]:
    yield ["Rows", "Test RMSE", "Seconds", "Memory of the fit, GiB"]
    for rows in sorted(GROWING_ROWS):
        found = in_new_process(_on_synthetic, ours, rows, {"device": args.device})
        memory = (found.peak - found.before) / GIB
        yield [f"{rows:,}", f"{found.error:.4f}", f"{found.seconds:.1f}", f"{memory:.2f}"]


def budget(args) -> Iterator[list[object]]:
    yield [f"`max_seconds={BUDGET}`", "Seconds", "Test error", "With no budget", "Of a constant"]
    flights = tables.real(args.data, "flights")
    tasks = {
        "synthetic": tables.synthetic(BUDGETED_ROWS),
        "flights": flights._replace(x=flights.x[:BUDGETED_ROWS], y=flights.y[:BUDGETED_ROWS]),
    }
    for name, task in tasks.items():
        found = ours(task, max_seconds=BUDGET)
        errors = found.error, ours(task).error, _constant(task).error
        yield [name, f"{found.seconds:.2f}", *(f"{error:.3f}" for error in errors)]


def _constant(task: Task) -> Score:
    from sklearn.dummy import DummyClassifier, DummyRegressor

    model = DummyClassifier() if task.has_labels else DummyRegressor()
    return score(lambda: model.fit(task.x, task.y), task)


def _on_synthetic(method, rows: int, options: dict) -> Score:
    return method(tables.synthetic(rows), **options)


def for_trees(column: pd.Series) -> pd.Series:
    if pd.api.types.is_datetime64_any_dtype(column):
        return (column - pd.Timestamp(0)) / pd.Timedelta(days=1)
    if pd.api.types.is_numeric_dtype(column):
        return column
    return column.astype(object).fillna("?").astype(str).astype("category")


def _cell(found: Score) -> str:
    return f"{found.error:.4g} ({found.seconds:.1f} s)"
