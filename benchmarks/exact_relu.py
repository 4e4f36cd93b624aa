"""The optimum of a ReLU network on one feature, by quadrature. It shares no code with the package.

The output weight is Gaussian given w and b, and ReLU is homogeneous, so one angle is left to
integrate. With u the neuron on the unit circle, an angle has a mass of 1/κ, where
κ = 1 − (s·Σ g_i·u_i/(nλ2))² and s = R·λ2/(2λ1). Newton's method then maximises the dual.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_psdca import PSDCA, MeanFieldNet

ANGLES, MOST_STEPS = 20_000, 300


@dataclass(frozen=True, eq=False)
class ExactReLU:
    x: Tensor
    y: Tensor
    loss: str
    lambda1: float
    lambda2: float
    scale: float = 10.0

    def start(self, particles=1000, seed=0, kind=PSDCA, neuron="relu", device=None, **options):
        size = {"num_particles": particles, "scale": self.scale, "device": device}
        model = MeanFieldNet(1, neuron=neuron, **size)
        settings = {"loss": self.loss, "lambda1": self.lambda1, "lambda2": self.lambda2}
        return model, kind(model, (self.x, self.y), **settings | options, seed=seed)

    @torch.no_grad()
    def distance(self, model: MeanFieldNet) -> float:
        outputs = model(self.x.to(model.particles.device)).cpu()[:, 0]
        return float((outputs - self.predictions).square().mean().sqrt())

    def error(self, model: MeanFieldNet) -> float:
        """As a share of the optimum's root mean square."""
        return self.distance(model) / float(self.predictions.square().mean().sqrt())

    @cached_property
    def predictions(self) -> Tensor:
        return self.predict(self.x)

    def predict(self, x: Tensor) -> Tensor:
        pulls = self._units(self.x) @ self.duals / (len(self.x) * self.lambda2)
        masses = 1 / (1 - pulls**2)
        return (-2 * (masses**2 * pulls) @ self._units(x) / masses.sum()).float()

    @cached_property
    def duals(self) -> Tensor:
        y, units = self.y.double(), self._units(self.x) / (len(self.x) * self.lambda2)

        def negative_dual(g: Tensor) -> Tensor:
            room, p = 1 - (units @ g) ** 2, -g * y
            conjugate = p * p.log() + (1 - p) * (-p).log1p()
            conjugate = g**2 / 2 + g * y if self.loss == "squared" else conjugate
            return conjugate.mean() + self.lambda2 * (-room.log()).logsumexp(0)

        g = -1e-6 * y
        for _ in range(MOST_STEPS):
            slope = torch.func.grad(negative_dual)(g)
            step = torch.linalg.solve(torch.func.jacrev(torch.func.grad(negative_dual))(g), slope)
            if slope @ step < 1e-13:
                return g
            while not negative_dual(g - step) <= negative_dual(g):
                step = step / 2
            g = g - step
        raise RuntimeError("Newton's method did not converge")

    def _units(self, x: Tensor) -> Tensor:
        angles = (torch.arange(ANGLES).double()[:, None] + 0.5) * (2 * math.pi / ANGLES)
        size = self.scale * self.lambda2 / (2 * self.lambda1)
        return size * (angles.cos() * x.double().T + angles.sin()).relu()


def _rows(count: int, frequency: float, noise: float, seed: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    x = 4 * torch.rand(count, 1, generator=generator) - 2
    return x, (frequency * x[:, 0]).sin() + noise * torch.randn(count, generator=generator)


_X, _Y = _rows(30, 2, 0.5, 2)
EXACT = {
    "wave": ExactReLU(*_rows(20, 2, 0.1, 0), "squared", 5e-3, 1e-2),
    "cold wave": ExactReLU(*_rows(30, 3, 0.05, 1), "squared", 5e-4, 1e-3),
    "labels": ExactReLU(_X, _Y.sign(), "logistic", 1e-2, 2e-2),
}
