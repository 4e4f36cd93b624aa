"""Problems with one input feature, whose optimum quadrature gives to ten digits."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from benchmarks.quadrature import Quadrature
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.losses import RowLoss, resolve_loss
from torch_psdca.network.neurons import Neuron, kind_of, resolve_neuron
from torch_psdca.solvers.bounded.duals import Newton
from torch_psdca.solvers.bounded.feature_maps import Autograd
from torch_psdca.solvers.bounded.problem import BoundedProblem


@dataclass(frozen=True, eq=False)
class Small:
    x: Tensor
    y: Tensor
    loss: str
    lambda1: float
    lambda2: float
    scale: float = 1.0
    neuron: str | Neuron = "tanh"

    def model(self, num_particles: int = 4096, **options) -> MeanFieldNet:
        return MeanFieldNet(
            1, num_particles=num_particles, scale=self.scale, neuron=self.neuron, **options
        )

    def optimizer(self, model: MeanFieldNet, data=None, kind=PSDCA, **options) -> PSDCA:
        settings = {"loss": self.loss, "lambda1": self.lambda1, "lambda2": self.lambda2, "seed": 0}
        return kind(model, (self.x, self.y) if data is None else data, **settings | options)

    @cached_property
    def problem(self) -> BoundedProblem:
        feature_map = Autograd(
            kind_of(resolve_neuron(self.neuron, 1)), self.x.double(), 1, self.scale
        )
        loss = RowLoss(resolve_loss(self.loss), self.y.double()[:, None])
        return BoundedProblem(
            feature_map=feature_map, loss=loss, lambda1=self.lambda1, lambda2=self.lambda2
        )

    @cached_property
    def quadrature(self) -> Quadrature:
        return Quadrature(self.problem)

    @cached_property
    def duals(self) -> Tensor:
        """The optimal g. Its exact gap vouches for it, whichever update found it."""
        start = torch.zeros_like(self.problem.loss.targets)
        undamped = Newton(damping=1)  # A grid has no Monte Carlo noise to guard against.
        for duals, gap in islice(self.quadrature.ascend(start, torch.Generator(), undamped), 500):
            if gap < 1e-12:
                return duals
        raise RuntimeError(f"the exact gap is still {gap:g}")

    @cached_property
    def predictions(self) -> Tensor:
        return self.quadrature.predictions(self.duals)[:, 0]

    def error(self, model: MeanFieldNet) -> float:
        """The root mean square distance from the optimum's training predictions."""
        outputs = model(self.x.to(model.particles.device)).detach().cpu()[:, 0]
        return float((outputs - self.predictions).square().mean().sqrt())


_X = torch.linspace(-1.8, 2.2, 14)[:, None]
_WAVE = 0.55 * torch.sin(1.6 * _X[:, 0]) - 0.1
_SIDES = torch.tensor([-1.0, -1, -1, -1, 1, -1, -1, 1, 1, 1, -1, 1, 1, 1])

SMALL = {
    "wave": Small(_X, _WAVE, "squared", 1e-2, 1e-2),
    "cold wave": Small(_X, _WAVE, "squared", 1.5e-3, 1e-3),
    "bowl": Small(_X, 0.5 * _X[:, 0].square() - 0.9, "squared", 2e-3, 4e-3, scale=3.0),
    "sides": Small(_X, _SIDES, "logistic", 6e-3, 1e-2),
    "wide sides": Small(_X, _SIDES, "logistic", 6e-3, 2e-2, scale=2.5),
}
