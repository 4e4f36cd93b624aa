"""Ratings from two identifiers, each with hundreds of levels."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from benchmarks import tabular
from benchmarks.jobs.scoring import error, from_r, means, shuffled
from benchmarks.large.tables import Task
from torch_psdca.sklearn import MeanFieldRegressor

TESTED = 10_000


def synthetic(rows: int, seed: int) -> Task:
    """Each of 400 people and 300 items has an effect. Some items are far commoner than others."""
    random = np.random.default_rng(seed)
    people = random.integers(400, size=rows + TESTED)
    items = (300 * random.random(rows + TESTED) ** 2).astype(int)
    effects = random.normal(0, 0.5, 400)[people] + random.normal(0, 0.7, 300)[items]
    x = pd.DataFrame({"person": people, "item": items}).map("no. {}".format)
    return shuffled(x, 3 + effects + random.normal(0, 0.6, len(x)), rows, seed)


def public(source: tuple[str, str], columns: list[str], target: str, rows: int, seed: int) -> Task:
    """Among the 500 commonest levels of each column."""
    frame = from_r(*source)
    for column in columns:
        frame = frame[frame[column].isin(frame[column].value_counts().index[:500])]
    return shuffled(frame[columns].map("no. {}".format), frame[target], rows, seed)


TASKS = {
    "Synthetic, 3,000 rows": partial(synthetic, 3000),
    "Synthetic, 20,000 rows": partial(synthetic, 20_000),
    "Lectures, 4,000 rows": partial(public, ("lme4", "InstEval"), ["s", "d"], "y", 4000),
    "Films, 20,000 rows": partial(
        public, ("dslabs", "movielens"), ["userId", "movieId"], "rating", 20_000
    ),
}


def ours(task: Task, seed: int) -> float:
    return error(MeanFieldRegressor(random_state=seed).fit(task.x, task.y), task)


def rivals(task: Task, seed: int) -> tuple[float, float]:
    catboost, _ = tabular.prepared(tabular.CATBOOST, task.x, labels=False, seed=seed)
    search = GridSearchCV(Ridge(), {"alpha": np.logspace(-1, 2, 10)}, cv=KFold(shuffle=True))
    ridge = make_pipeline(OneHotEncoder(handle_unknown="ignore"), search)
    return error(catboost.fit(task.x, task.y), task), error(ridge.fit(task.x, task.y), task)


def beside_catboost_and_ridge(args) -> Iterator[list[object]]:
    yield ["Ratings", "Our RMSE", "Over CatBoost's", "Over that of ridge on one-hot columns"]
    scored = means(TASKS, lambda *given: (ours(*given), *rivals(*given)), args.splits)
    for name, (own, catboost, ridge) in scored:
        yield [name, f"{own:.4f}", f"{own / catboost:.3f}", f"{own / ridge:.3f}"]
