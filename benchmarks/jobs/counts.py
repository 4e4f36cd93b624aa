"""Counts with exposure. The target is the rate, and the exposure is its weight."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import mean_poisson_deviance

from benchmarks.jobs.scoring import converted, from_r, means, shuffled
from benchmarks.large.boosting import for_trees
from benchmarks.large.tables import Task
from torch_psdca.sklearn import MeanFieldRegressor

TESTED = 20_000
EXPOSURE = "exposure"  # The column that holds it, until a model is fitted.


def claims(rows: int, seed: int) -> Task:
    """About one policy in six has a claim."""
    random = np.random.default_rng(seed)
    count = rows + TESTED
    x = pd.DataFrame(
        {
            "age": random.uniform(18, 85, count),
            "power": random.lognormal(4.4, 0.3, count),
            "region": pd.Categorical(random.integers(20, size=count)),
            "bonus": random.integers(10, size=count),
            "colour": pd.Categorical(random.integers(8, size=count)),
            EXPOSURE: random.uniform(0.02, 1, count),
        }
    )
    of_region = random.normal(0, 0.3, 20)[x["region"].astype(int)]
    of_youth = np.exp((18 - x["age"]) / 8) * x["power"] / 60
    rate = np.exp(-1.2 + of_youth + of_region - 0.08 * x["bonus"])
    return shuffled(x, random.poisson(rate * x[EXPOSURE]) / x[EXPOSURE], rows, seed)


def home_runs(rows: int, seed: int) -> Task:
    """For each time at bat."""
    x = from_r("plyr", "baseball").query("ab > 0").rename(columns={"ab": EXPOSURE})
    return shuffled(x[["id", "year", "team", "lg", EXPOSURE]], x["hr"] / x[EXPOSURE], rows, seed)


def visits(seed: int) -> Task:
    """To a doctor. All have the same exposure, and the counts vary more than Poisson's."""
    x = from_r("AER", "NMES1988").assign(**{EXPOSURE: 1.0})
    return shuffled(x.drop(columns="visits"), x["visits"], 3000, seed)


TASKS = {
    "Claims, 3,000 rows": partial(claims, 3000),
    "Claims, 50,000 rows": partial(claims, 50_000),
    "Home runs, 3,000 rows": partial(home_runs, 3000),
    "Home runs, 15,000 rows": partial(home_runs, 15_000),
    "Visits, 3,000 rows": visits,
}


def deviance(model, task: Task) -> float:
    predictions = model.predict(task.x_test.drop(columns=EXPOSURE))
    return mean_poisson_deviance(task.y_test, predictions, sample_weight=task.x_test[EXPOSURE])


def ours(task: Task, seed: int) -> float:
    model = MeanFieldRegressor(loss="poisson", random_state=seed)
    return deviance(model.fit(task.x.drop(columns=EXPOSURE), task.y, task.x[EXPOSURE]), task)


def rivals(task: Task, seed: int) -> tuple[float]:
    """The better of LightGBM's defaults, and of small steps until a tenth of the rows stop them."""
    import lightgbm

    task = converted(task, lambda x: x.apply(for_trees))
    x = task.x.drop(columns=EXPOSURE)
    weights = task.x[EXPOSURE]
    kind = partial(lightgbm.LGBMRegressor, objective="poisson", n_jobs=1, verbose=-1)
    held = np.random.default_rng(seed).random(len(x)) < 0.1
    stopped = kind(n_estimators=2000, learning_rate=0.05).fit(
        x[~held],
        task.y[~held],
        weights[~held],
        eval_X=x[held],
        eval_y=task.y[held],
        eval_sample_weight=[weights[held]],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    return (min(deviance(model, task) for model in (stopped, kind().fit(x, task.y, weights))),)


def beside_lightgbm(args) -> Iterator[list[object]]:
    yield ["Counts", "Our deviance", "Over LightGBM's"]
    scored = means(TASKS, lambda *given: (ours(*given), *rivals(*given)), args.splits)
    for name, (own, trees) in scored:
        yield [name, f"{own:.4g}", f"{own / trees:.3f}"]
