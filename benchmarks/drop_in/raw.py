"""`scale="auto"` on raw rows, beside a tuned MLP on standardised ones."""

import math
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch
from torch import nn

from benchmarks import command
from benchmarks.drop_in.splits import Split, splits
from torch_psdca import PSDCA, MeanFieldNet

HEADER = ["Data", "ReLU", "Bounded", "Tuned MLP", "Converged", "Seconds, ReLU and bounded"]
SETS = ("diabetes", "breast_cancer", "wine", "concrete", "energy", "yacht")
SPLITS = 6
HIDDEN, BATCH, MOST_STEPS, SCORED_EVERY = 100, 64, 4000, 100
GRID = list(product((1e-2, 2e-3), (0, 1e-3, 3e-2)))  # Adam's step, and its weight decay.


def adam(split: Split, step: float, decay: float, seed: int) -> Iterator[nn.Module]:
    """The network, after every few steps."""
    torch.manual_seed(seed)
    layers = nn.Linear(split.x.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, split.outputs)
    model, criterion = nn.Sequential(*layers), split.criterion
    optimizer = torch.optim.Adam(model.parameters(), step, weight_decay=decay, fused=True)
    for count, rows in enumerate(torch.randint(len(split.x), (MOST_STEPS, BATCH)), 1):
        optimizer.zero_grad()
        criterion(model(split.x[rows]), split.y[rows]).backward()
        optimizer.step()
        if count % SCORED_EVERY == 0:
            yield model


def tuned_mlp(parts: list[Split]) -> list[float]:
    """The step, decay and length with the best mean test error, which flatters it a little."""
    best = torch.tensor([math.inf])
    for step, decay in GRID:
        errors = []
        for seed, (split, unit) in enumerate(map(Split.standardised, parts)):
            errors.append([unit * split.error(model) for model in adam(split, step, decay, seed)])
        best = min(best, *torch.tensor(errors).T, key=torch.mean)
    return best.tolist()


def swapped(neuron: str | None, split: Split, seed: int) -> tuple[float, bool, float]:
    start = time.perf_counter()
    model = MeanFieldNet(split.x.shape[1], split.outputs, neuron=neuron, scale="auto")
    result = PSDCA(model, split[:2], loss=split.criterion, seed=seed).fit(progress=False)
    return split.error(model), result.converged, time.perf_counter() - start


def rows(folder: Path | None) -> Iterator[list[object]]:
    for name in SETS:
        parts = list(splits(folder, name, SPLITS))
        runs = [[swapped(n, part, seed) for seed, part in enumerate(parts)] for n in ("relu", None)]
        errors, converged, seconds = torch.tensor(runs).movedim(2, 0)
        cells = map(command.mean_and_error, (*errors.tolist(), tuned_mlp(parts)))
        times = " and ".join(f"{mean:.1f}" for mean in seconds.mean(1))
        yield [name, *cells, f"{converged.sum():.0f} of {2 * SPLITS}", times]
