"""Sparse parity: the label is the product of 3 of 20 random signs."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from sklearn.svm import SVC

from benchmarks import command
from torch_psdca import PSDCA, MeanFieldNet

HEADER = ["Method", "Test accuracy, %", "Seconds"]
ROWS, SEEDS = 800, 5


def mean_field(x: torch.Tensor, y: torch.Tensor):
    model = MeanFieldNet(20, scale="auto")
    PSDCA(model, (x, y), loss="logistic", seed=0).fit(progress=False)
    return lambda rows: model(rows)[:, 0].sign()


def kernel(x: torch.Tensor, y: torch.Tensor):
    machine = SVC(C=100).fit(x, y)
    return lambda rows: torch.as_tensor(machine.predict(rows))


def rows(folder: Path | None) -> Iterator[list[object]]:
    for name, method in (("PSDCA", mean_field), ("Gaussian-kernel SVM", kernel)):
        scores, start = [], time.perf_counter()
        for seed in range(SEEDS):
            x = torch.randn(ROWS + 2000, 20, generator=torch.Generator().manual_seed(seed)).sign()
            y = x[:, :3].prod(1)
            predict = method(x[:ROWS], y[:ROWS])
            scores.append(100 * float((predict(x[ROWS:]) == y[ROWS:]).double().mean()))
        yield [name, command.mean_and_error(scores), f"{(time.perf_counter() - start) / SEEDS:.1f}"]
