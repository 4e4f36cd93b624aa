"""Problems too wide for quadrature. Their optima come from `references.py`."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import datasets
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.baselines import MFLD
from torch_psdca.mnist import digits


@dataclass(frozen=True, eq=False)
class Large:
    """A run has reached the optimum when its test predictions are within `tolerance`, ε, of it.

    Attributes:
        slow_step: An MFLD step that is about half its best, and so has little bias.
        slow_steps: How many of those settle it several times over.
        momentum_step: For a stiff problem, the reference takes that many steps with momentum.
    """

    x: Tensor
    y: Tensor
    x_test: Tensor
    lambda1: float
    lambda2: float
    tolerance: float
    slow_step: float
    slow_steps: int
    loss: str = "squared"
    particles: int = 1000
    scale: float = 1.0
    momentum_step: float = 0.0
    neuron: str = "tanh"

    @property
    def objective(self) -> dict:
        return {"loss": self.loss, "lambda1": self.lambda1, "lambda2": self.lambda2}

    def to(self, device: str) -> "Large":
        return replace(self, **{k: getattr(self, k).to(device) for k in ("x", "y", "x_test")})

    def model(self, num_particles: int | None = None) -> MeanFieldNet:
        size = {"num_particles": num_particles or self.particles, "scale": self.scale}
        return MeanFieldNet(self.x.shape[1], neuron=self.neuron, device=self.x.device, **size)

    def optimizer(self, model: MeanFieldNet, seed: int = 0, kind=PSDCA, **options) -> PSDCA:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "targets reach")  # The teachers' noise does.
            return kind(model, (self.x, self.y), **self.objective, seed=seed, **options)

    def mfld(self, model: MeanFieldNet, step_size: float, seed: int = 0) -> MFLD:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "targets reach")
            return MFLD(model, (self.x, self.y), **self.objective, lr=step_size, seed=seed)


def teacher(activation, rows: int, width: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gaussian inputs, one neuron with unit weights, and noise of deviation 0.1."""
    generator = torch.Generator().manual_seed(seed)
    weights = torch.nn.functional.normalize(torch.randn(width, generator=generator), dim=0)
    x, x_test = torch.randn(rows + 1000, width, generator=generator).split([rows, 1000])
    return x, activation(x @ weights) + 0.1 * torch.randn(rows, generator=generator), x_test


def sign(seed: int = 0) -> Large:
    return Large(*teacher(torch.sign, 1000, 50, seed), 1e-3, 1e-4, 0.01, 2.0, 3000)


def relu(seed: int = 0) -> Large:
    """Its optimum has two modes, which moves hardly ever cross."""
    return Large(*teacher(torch.relu, 500, 50, seed), 1e-4, 1e-4, 0.05, 20.0, 30_000)


def warm(seed: int = 0) -> Large:
    """Algorithm 2's home ground, where λ2 is large and everything mixes fast."""
    return Large(*teacher(torch.relu, 100, 10, seed), 1e-2, 1e-2, 0.02, 0.2, 6000)


def two_against_four(folder: Path | None) -> list[digits.Split]:
    """Training and test images, with pixels from 0 to 1. Without a folder, mlxtend's sample."""
    if folder is None:
        splits = digits.from_mlxtend((2, 4), None)
    else:
        splits = digits.from_folder(folder, (2, 4), None)
    return [
        digits.Split((255 * (x * digits.PIXEL_STD + digits.PIXEL_MEAN)).round() / 255, y)
        for x, y in splits
    ]


def mnist(folder: Path | None) -> Large:
    train, test = two_against_four(folder)
    return Large(*train, test.x, 1e-2, 1e-4, 0.005, 0.3, 1200, particles=2500)


def mnist_logistic(folder: Path | None) -> Large:
    return replace(mnist(folder), loss="logistic", slow_step=1.0)


def cars() -> Large:
    """Auto MPG (Quinlan, UCI repository) as mlxtend ships it, standardised."""
    from mlxtend.data import autompg_data

    x, y = autompg_data()
    table = torch.cat([torch.as_tensor(x[:, :7]), torch.as_tensor(y)[:, None]], 1).float()
    table = (table - table.mean(0)) / table.std(0)
    test = torch.arange(len(table)) % 4 == 0
    x, y, x_test = table[~test, :7], table[~test, 7], table[test, :7]
    return Large(x, y, x_test, 1e-3, 1e-3, 0.05, 0.05, 20_000, scale=4.0, momentum_step=0.02)


def table(folder: Path | None, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor, float]:
    """Split 0 of a UCI set, standardised: x, y, their test rows, and the targets' deviation."""
    file = datasets.arrays(folder, f"uci_{name}")
    rows = torch.tensor(np.column_stack([file["x"], file["y"]]))
    test = torch.zeros(len(rows), dtype=torch.bool).index_fill(
        0, torch.tensor(file["test_index"][0]).long(), True
    )
    spread = rows[~test].std(0, correction=0)
    rows = ((rows - rows[~test].mean(0)) / spread).float()
    return rows[~test, :-1], rows[~test, -1], rows[test, :-1], rows[test, -1], float(spread[-1])


def stiff(folder: Path | None) -> dict[str, Large]:
    """Real tables, with more effective dimensions than re-weighting can resolve."""
    if folder is None:
        return {}
    shared = {"particles": 2000, "scale": 15.0}
    concrete, energy = (table(folder, name)[:3] for name in ("concrete", "energy"))
    return {
        "concrete": Large(
            *concrete, 6e-4, 2.4e-3, 0.04, 0.003, 16_000, **shared, momentum_step=0.005
        ),
        "energy": Large(
            *energy, 3.3e-4, 3.3e-4, 0.015, 0.002, 20_000, **shared, momentum_step=0.002
        ),
    }


def power_plant(folder: Path | None) -> Large:
    """It has no reference optimum, and is judged by its test error."""
    return Large(*table(folder, "power_plant")[:3], 2.1e-5, 1.05e-3, 0, 0, 0, scale=30.0)


def standard(folder: Path | None) -> dict[str, Large]:
    """The four problems that the targets are stated on."""
    return {
        "mnist": mnist(folder),
        "mnist_logistic": mnist_logistic(folder),
        "sign": sign(),
        "relu": relu(),
    }


def extra() -> dict[str, Large]:
    return {"warm": warm(), "cars": cars()}


def named(folder: Path | None, names: list[str] | None) -> dict[str, Large]:
    """All by default. Only those that are named need their data."""
    if names is None:
        return standard(folder) | extra() | stiff(folder)
    makers = {"sign": sign, "relu": relu, "warm": warm, "cars": cars}
    makers |= {"mnist": lambda: mnist(folder), "mnist_logistic": lambda: mnist_logistic(folder)}
    return {name: makers[name]() if name in makers else stiff(folder)[name] for name in names}
