"""Runs a method on a task, and measures it on the way. Every finished run is kept on disk."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from benchmarks.cache import cached
from benchmarks.paper.methods import Method, Stepped
from benchmarks.paper.tasks import Task
from benchmarks.race import advance
from torch_psdca import MeanFieldNet

Measure = Callable[[MeanFieldNet, Task], dict[str, float]]
Run = dict[str, Tensor]  # "work", and each of a measure's values, at every mark.

STEP_GRID = [10 ** (half / 2) for half in range(-5, 6)]
PILOT_SEED = 1000  # No drawn run has it.


def marks(most: float, count: int = 40) -> list[float]:
    """0, and then amounts of work from 1 to `most`, evenly spread on a log scale."""
    return [0.0, *(most ** (index / (count - 1)) for index in range(count))]


@dataclass(frozen=True)
class Runner:
    cache: Path
    quick: bool
    data: Path | None

    def pick(self, full, quick):
        return quick if self.quick else full

    def run(
        self,
        task: Task,
        method: Method,
        measure: Measure,
        marks: Sequence[float],
        seed: int = 0,
        by_epoch: bool = False,
    ) -> Run:
        """Measure as soon as the work, or with `by_epoch` the count of steps, reaches each mark."""
        marks = [mark for mark in marks if by_epoch or mark <= method.most_work]
        key = (*astuple(task), method, measure.__name__, marks, seed, by_epoch)
        return cached(self.cache, key, lambda: _run(task, method, measure, marks, seed, by_epoch))

    def tune(
        self, kind: type[Stepped], task: Task, measure: Measure, value: str, work: float
    ) -> Stepped:
        """The grid's step that brings `value` lowest, at any time within `work`."""

        def lowest(method: Stepped) -> float:
            return float(self._pilot(task, method, measure, work)[value].nan_to_num(math.inf).min())

        return min(_grid(kind, task), key=lowest)

    def last_stable(
        self, kind: type[Stepped], task: Task, measure: Measure, value: str, work: float
    ) -> Stepped:
        """The grid's step before the first that takes `value` above its start."""

        def unstable(method: Stepped) -> bool:
            values = self._pilot(task, method, measure, work)[value]
            return not (values <= values[0]).all()

        grid = _grid(kind, task)
        stable = next((this for this, larger in pairwise(grid) if unstable(larger)), grid[-1])
        return replace(stable, tuned=False)

    def _pilot(self, task: Task, method: Method, measure: Measure, work: float) -> Run:
        return self.run(task, method, measure, marks(work, self.pick(12, 3)), PILOT_SEED)


def _grid(kind: type[Stepped], task: Task) -> list[Stepped]:
    # A step changes the outputs in proportion to the square of the scale.
    unit = kind(1.0).scale(task) ** -2
    return [kind(step * unit, tuned=True) for step in STEP_GRID]


@torch.no_grad()
def _run(
    task: Task, method: Method, measure: Measure, marks: Sequence[float], seed: int, by_epoch: bool
) -> Run:
    rows: list[dict[str, float]] = []
    done, steps, sound = 0, 0, True
    bar = tqdm(desc=f"{method.label}, seed {seed}", total=round(marks[-1]), leave=False)
    with warnings.catch_warnings(), bar:
        warnings.filterwarnings("ignore", "targets reach")
        model, optimizer = method.start(task, seed)
        for mark in marks:
            if rows and done >= mark:
                rows.append(rows[-1])
                continue
            while done < mark and (sound := sound and advance(optimizer)):
                steps += 1
                done = steps if by_epoch else optimizer.gradient_evaluations
                bar.update(min(int(done), bar.total) - bar.n)
            if sound and model.particles.square().sum().isfinite():
                values = measure(model, task)
            else:  # It has diverged.
                values = dict.fromkeys(rows[0], math.nan)
            rows.append(values | {"work": optimizer.gradient_evaluations})
    return {name: torch.tensor([row[name] for row in rows], dtype=torch.double) for name in rows[0]}
