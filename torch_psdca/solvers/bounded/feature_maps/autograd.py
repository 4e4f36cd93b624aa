"""Features of any neuron, with their gradient by autograd."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from torch_psdca.network.features import Features, FeatureSet
from torch_psdca.network.neurons import Kind, evaluate


@dataclass(frozen=True)
class Autograd:
    """Any neuron, in the user's coordinates."""

    neuron: Kind
    inputs: Tensor
    out_features: int
    scale: float
    reuses_features: ClassVar[bool] = False

    @property
    def may_break_bound(self) -> bool:
        return self.neuron.may_break_bound

    @property
    def width(self) -> int:
        return self.neuron.num_parameters(self.inputs.shape[1], self.out_features)

    @property
    def coarse(self) -> "Autograd":
        return self

    def on_rows(self, rows: Tensor | slice) -> "Autograd":
        return replace(self, inputs=self.inputs[rows])

    def features(self, positions: Tensor, reuse: FeatureSet | None = None) -> Features:
        return evaluate(self.neuron, positions, self.inputs, self.out_features, self.scale)

    def gradient(
        self, positions: Tensor, duals: Tensor, known: FeatureSet | None
    ) -> tuple[Features, Tensor]:
        with torch.enable_grad():
            leaf = positions.detach().requires_grad_()
            features = self.features(leaf)
            (gradient,) = torch.autograd.grad(features.pair(duals).sum(), leaf)
        return Features(features.activations.detach(), features.gates.detach()), gradient

    def positions(self, particles: Tensor) -> Tensor:
        return particles.clone()

    def particles(self, positions: Tensor, unseen_std: float, generator: torch.Generator) -> Tensor:
        return positions
