"""New subjects, after a few rows for each of the others."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.jobs.scoring import converted, covered, error, from_r, means, split
from benchmarks.large.boosting import lightgbm
from benchmarks.large.tables import Task
from torch_psdca.sklearn import MeanFieldRegressor

VISITS = 6
TESTED = 1000  # Subjects.


class Panel(NamedTuple):
    """`groups` are the training rows' subjects."""

    task: Task
    groups: np.ndarray

    @staticmethod
    def of(x: pd.DataFrame, y: np.ndarray, subjects: np.ndarray, count: int, seed: int) -> "Panel":
        chosen = np.random.default_rng(seed).permutation(np.unique(subjects))[:count]
        is_training = np.isin(subjects, chosen)
        return Panel(split(x, y, is_training), subjects[is_training])


def synthetic(count: int, seed: int) -> Panel:
    """Five columns tell the subjects apart, and three vary between visits. The truth is linear."""
    random = np.random.default_rng(seed)
    subjects = np.arange(count + TESTED).repeat(VISITS)
    fixed = random.normal(size=(count + TESTED, 5))[subjects]
    varying = random.normal(size=(len(subjects), 3))
    signal = 0.5 * fixed[:, 0] - 0.3 * fixed[:, 1] + 0.5 * varying[:, 0] + 0.2 * varying[:, 1]
    noise = random.normal(size=count + TESTED)[subjects] + random.normal(0, 0.4, len(subjects))
    return Panel.of(pd.DataFrame(np.c_[fixed, varying]), signal + noise, subjects, count, seed)


def workers(seed: int) -> Panel:
    x = from_r("AER", "PSID7682")
    wages = x.pop("wage")
    subjects = x.pop("id").to_numpy()
    return Panel.of(x, np.log(wages), subjects, 300, seed)


def pupils(seed: int) -> Panel:
    x = from_r("mlmRev", "egsingle").astype({"schoolid": "category"})
    scores = x.pop("math")
    subjects = x.pop("childid").to_numpy()
    return Panel.of(x, scores, subjects, 1400, seed)


TASKS = {
    "Synthetic, 100": partial(synthetic, 100),
    "Synthetic, 300": partial(synthetic, 300),
    "Synthetic, 2,000": partial(synthetic, 2000),
    "Workers, 300": workers,
    "Pupils, 1,400": pupils,
}


def ours(panel: Panel, seed: int) -> tuple[float, float]:
    task, groups = panel
    model = MeanFieldRegressor(random_state=seed).fit(task.x, task.y, groups=groups)
    return error(model, task), covered(model, task)


def rivals(panel: Panel, seed: int) -> tuple[float, float]:
    """The linear model has the ridge that turns out best on the test rows."""
    task = converted(panel.task, pd.get_dummies)
    task = task._replace(x=task.x.to_numpy(float), x_test=task.x_test.to_numpy(float))
    ridges = (make_pipeline(StandardScaler(), Ridge(alpha)) for alpha in np.logspace(-1, 4, 11))
    linear = min(error(ridge.fit(task.x, task.y), task) for ridge in ridges)
    return linear, lightgbm(panel.task).error


def beside_linear_models(args) -> Iterator[list[object]]:
    yield ["Subjects", "Our RMSE", "Over the best linear model's", "Over LightGBM's", "In the band"]
    scored = means(TASKS, lambda *given: (*ours(*given), *rivals(*given)), args.splits)
    for name, (own, share, linear, trees) in scored:
        yield [name, f"{own:.4f}", f"{own / linear:.3f}", f"{own / trees:.3f}", f"{share:.1%}"]
