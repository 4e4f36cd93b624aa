"""The one layout of `--data DIR`. `docs/background/benchmarks.md` says where each file is from."""

from pathlib import Path

import numpy as np
from torchvision.datasets import MNIST

LAYOUT = (
    "the data folder, with MNIST/raw/ as torchvision keeps it, and uci_NAME.npz, pima.npz, "
    "mushroom.npz, eeg.npz, resnet18_mnist.npz and posteriordb_kidiq_momiq.json beside that. A "
    "benchmark reads only what it needs"
)


def file(folder: Path | None, name: str) -> Path:
    if folder is None or not (folder / name).exists():
        raise SystemExit(f"error: this benchmark needs {name}. --data is {LAYOUT}")
    return folder / name


def arrays(folder: Path | None, name: str):
    return np.load(file(folder, f"{name}.npz"))


def mnist(folder: Path | None, train: bool) -> MNIST:
    """All ten digits. torchvision downloads them if the folder lacks them."""
    return MNIST(folder or file(folder, "MNIST"), train=train, download=True)
