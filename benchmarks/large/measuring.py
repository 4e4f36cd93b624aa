"""A fit's test error, its seconds and its memory."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.large.tables import Task
from benchmarks.memory import resident
from torch_psdca.sklearn import MeanFieldClassifier, MeanFieldRegressor

GIB = 2**30


class Score(NamedTuple):
    """`error` is the test RMSE or log loss. The process has `before` bytes, then its `peak`."""

    error: float
    seconds: float
    peak: int
    before: int


def score(fit: Callable[[], object], task: Task) -> Score:
    """`fit` returns an estimator."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
    before = resident("VmRSS")
    start = time.perf_counter()
    model = fit()
    seconds = time.perf_counter() - start
    if task.has_labels:
        error = log_loss(task.y_test, model.predict_proba(task.x_test), labels=model.classes_)
    else:
        error = root_mean_squared_error(task.y_test, model.predict(task.x_test))
    return Score(error=float(error), seconds=seconds, peak=resident("VmHWM"), before=before)


def ours(task: Task, seed: int = 0, **options) -> Score:
    load_late_imports(options.get("device", "cpu"))
    kind = MeanFieldClassifier if task.has_labels else MeanFieldRegressor
    return score(lambda: kind(random_state=seed, **options).fit(task.x, task.y), task)


def load_late_imports(device: str = "cpu") -> None:
    """PyTorch takes seconds for them when a process makes its first optimizer."""
    line = np.linspace(0, 1, 20)
    MeanFieldRegressor(num_particles=50, device=device).fit(line[:, None], line)
