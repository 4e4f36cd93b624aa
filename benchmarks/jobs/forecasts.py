"""The rows after the last training date."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.jobs.scoring import converted, covered, error, from_r, means, split
from benchmarks.large.boosting import for_trees
from benchmarks.large.tables import Task
from torch_psdca.sklearn import MeanFieldRegressor

HOURS = 2000
FOUR_WEEKS = 4 * 7 * 24
YEAR = 365  # Days.


def window(x: pd.DataFrame, y: np.ndarray, start: int, rows: int, later: int) -> Task:
    taken = slice(start, start + rows + later)
    return split(x[taken], np.asarray(y)[taken], np.arange(rows + later) < rows)


def synthetic(seed: int) -> Task:
    """A day's and a week's pattern, the weather, and a level that wanders."""
    random = np.random.default_rng(seed)
    time = pd.date_range("2024-02-01", periods=HOURS + FOUR_WEEKS, freq="h")
    weather = random.normal(size=len(time))
    pattern = np.sin(2 * np.pi * time.hour / 24) - 0.8 * (time.day_of_week >= 5)
    level = random.normal(0, 0.015, len(time)).cumsum()
    y = pattern + 0.5 * abs(weather) + level + random.normal(0, 0.2, len(time))
    return window(pd.DataFrame({"time": time, "weather": weather}), y, 0, HOURS, FOUR_WEEKS)


def electricity(seed: int) -> Task:
    """Victoria's demand in 2014. Each seed starts later in the year."""
    x = from_r("fpp2", "elecdemand")[::2]
    demand = x.pop("Demand")
    x["time"] = pd.date_range("2014", periods=len(x), freq="h")
    return window(x, demand, 1000 * seed, HOURS, FOUR_WEEKS)


def births(seed: int) -> Task:
    frame = from_r("mosaicData", "Births")
    x = pd.DataFrame({"date": pd.to_datetime(frame["date"])})
    return window(x, frame["births"], 2 * YEAR * seed, 6 * YEAR, 2 * YEAR)


TASKS = {
    "Synthetic, four weeks": synthetic,
    "Electricity, four weeks": electricity,
    "Births, two years": births,
}


def ours(task: Task, seed: int) -> tuple[float, float]:
    model = MeanFieldRegressor(random_state=seed).fit(task.x, task.y)
    return error(model, task), covered(model, task)


def rivals(task: Task, seed: int) -> tuple[float]:
    """LightGBM's defaults, with the calendar's parts as further columns."""
    from lightgbm import LGBMRegressor

    task = converted(task, _with_calendar)
    return (error(LGBMRegressor(n_jobs=1, verbose=-1).fit(task.x, task.y), task),)


def beside_lightgbm(args) -> Iterator[list[object]]:
    """The errors on one stretch go together, so it takes twice as many."""
    yield ["Forecast", "Our RMSE", "Over LightGBM's", "In the band"]
    scored = means(TASKS, lambda *given: (*ours(*given), *rivals(*given)), 2 * args.splits)
    for name, (own, share, trees) in scored:
        yield [name, f"{own:.4g}", f"{own / trees:.3f}", f"{share:.1%}"]


def _with_calendar(x: pd.DataFrame) -> pd.DataFrame:
    time = x.select_dtypes("datetime").squeeze(axis=1).dt
    parts = {"hour": time.hour, "weekday": time.day_of_week, "day": time.day_of_year}
    return x.assign(**parts).apply(for_trees)
