"""A backbone under a mean-field head, beside the same one under a linear head."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import command, datasets
from benchmarks.drop_in.splits import Split, splits
from torch_psdca import PSDCA, MeanFieldNet

HEADER = ["Data", "Head", "Test error", "Seconds"]
WIDTH, IMAGES = 32, 10_000


def dense() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, WIDTH), nn.LayerNorm(WIDTH))


def convolutional() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, WIDTH), nn.ReLU()),
    )


def train(
    split: Split, layers: Callable, batch: int, epochs: int, ours: bool, seed: int
) -> tuple[float, float]:
    """The test error, and the seconds."""
    torch.manual_seed(seed)
    start, backbone, criterion = time.perf_counter(), layers(), split.criterion
    loader = DataLoader(TensorDataset(split.x, split.y), batch, shuffle=True)
    if ours:
        head = MeanFieldNet(WIDTH, split.outputs, neuron="relu", scale="auto")
        own = PSDCA(head, loader, loss=criterion, seed=seed, backbone=backbone)
        optimizers = [torch.optim.Adam(backbone.parameters()), own]
    else:
        head = nn.Linear(WIDTH, split.outputs)
        optimizers = [torch.optim.Adam([*backbone.parameters(), *head.parameters()])]
    model = nn.Sequential(backbone, head)
    for _ in range(epochs):
        for x, y in loader:
            model.zero_grad()
            criterion(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    seconds = time.perf_counter() - start
    return split.error(model.eval()), seconds


def cases(folder: Path | None) -> Iterator[tuple[str, list[tuple[Split, float]], tuple]]:
    parts = [split.standardised() for split in splits(folder, "concrete", 3)]
    yield "concrete", parts, (dense, 32, 100)
    train, test = (datasets.mnist(folder, train) for train in (True, False))
    x, x_test = train.data[:IMAGES, None] / 255, test.data[:, None] / 255
    images = Split(x, train.targets[:IMAGES], x_test, test.targets)
    yield "MNIST", 2 * [(images, 1.0)], (convolutional, 64, 10)


def rows(folder: Path | None) -> Iterator[list[object]]:
    for name, parts, settings in cases(folder):
        for head, ours in (("ReLU", True), ("Linear", False)):
            runs = [train(split, *settings, ours, seed) for seed, (split, _) in enumerate(parts)]
            errors = [unit * error for (_, unit), (error, _) in zip(parts, runs, strict=True)]
            seconds = sum(seconds for _, seconds in runs) / len(runs)
            yield [name, head, command.mean_and_error(errors), f"{seconds:.1f}"]
