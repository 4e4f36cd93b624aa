"""A neuron bound to the training inputs: features and their gradient, by autograd or closed form.

A map also fixes the coordinates in which particles move. We call a particle in those coordinates a
position.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from torch_psdca.features import Features, FeatureSet
from torch_psdca.neurons import BuiltIn, Neuron, evaluate
from torch_psdca.randomness import normal

# Directions in which the inputs' mean square is under this leave the computation. The bound is
# absolute, so that one huge column cannot push the ordinary ones out.
UNSEEN = 1e-9
ROTATED_AT_ONCE = 2**20  # Numbers of the inputs. Fewer take less memory, in more operations.


class FeatureMap(Protocol):
    reuses_features: ClassVar[bool]

    @property
    def inputs(self) -> Tensor: ...

    @property
    def scale(self) -> float: ...

    @property
    def width(self) -> int:
        """The length of a position."""

    def on_rows(self, rows: Tensor | slice) -> "FeatureMap": ...

    def features(self, positions: Tensor) -> FeatureSet: ...

    def gradient(
        self, positions: Tensor, duals: Tensor, known: FeatureSet | None
    ) -> tuple[FeatureSet, Tensor]:
        """The features, which may be `known` already, and ∇ Σ_i g_i·h_i at each position."""

    def particles(self, positions: Tensor, prior_std: float, generator: torch.Generator) -> Tensor:
        """The positions in the user's coordinates."""


@dataclass(frozen=True)
class Autograd:
    """Any neuron, in the user's coordinates."""

    neuron: Neuron
    inputs: Tensor
    out_features: int
    scale: float
    reuses_features: ClassVar[bool] = False

    @property
    def width(self) -> int:
        return self.neuron.num_parameters(self.inputs.shape[1], self.out_features)

    def on_rows(self, rows: Tensor | slice) -> "Autograd":
        return replace(self, inputs=self.inputs[rows])

    def features(self, positions: Tensor) -> Features:
        return evaluate(self.neuron, positions, self.inputs, self.out_features, self.scale)

    def gradient(
        self, positions: Tensor, duals: Tensor, known: FeatureSet | None
    ) -> tuple[Features, Tensor]:
        with torch.enable_grad():
            leaf = positions.detach().requires_grad_()
            features = self.features(leaf)
            (gradient,) = torch.autograd.grad(features.pair(duals).sum(), leaf)
        return Features(features.activations.detach(), features.gates.detach()), gradient

    def particles(self, positions: Tensor, prior_std: float, generator: torch.Generator) -> Tensor:
        return positions


@dataclass(frozen=True)
class ClosedForm:
    """A built-in neuron, with (w, b) rotated to the principal directions of the inputs.

    `basis` is `[d + 1, rank]`, from `principal_directions`. `inputs` is `[n, rank]`: the user's
    inputs, with a column of ones, in that basis.
    """

    neuron: BuiltIn
    inputs: Tensor
    basis: Tensor
    tail_width: int
    scale: float
    reuses_features: ClassVar[bool] = True

    @staticmethod
    def rotate(
        neuron: BuiltIn, inputs: Tensor, basis: Tensor, out_features: int, scale: float
    ) -> "ClosedForm":
        rotated, precise = inputs.new_empty(len(inputs), basis.shape[1]), basis.double()
        for part, out in zip(_parts(inputs), rotated.split(_length(inputs)), strict=True):
            out.copy_(part @ precise)
        tail_width = neuron.num_parameters(inputs.shape[1], out_features) - len(basis)
        return ClosedForm(neuron, rotated, basis.to(inputs.dtype), tail_width, scale)

    @property
    def width(self) -> int:
        return self.inputs.shape[1] + self.tail_width

    def on_rows(self, rows: Tensor | slice) -> "ClosedForm":
        return replace(self, inputs=self.inputs[rows])

    def features(self, positions: Tensor) -> Features:
        heads, tails = self._split(positions)
        activations = _tanh_(heads @ self.inputs.T)
        return Features(activations[:, :, None], self.scale * self.neuron.gates(tails))

    def gradient(
        self, positions: Tensor, duals: Tensor, known: FeatureSet | None
    ) -> tuple[Features, Tensor]:
        features = known if isinstance(known, Features) else self.features(positions)
        by_activations, by_tails = self.neuron.backward(features, duals, self.scale)
        slopes = torch.ops.aten.tanh_backward(by_activations, features.activations[:, :, 0])
        return features, _joined(slopes @ self.inputs, by_tails)

    def particles(self, positions: Tensor, prior_std: float, generator: torch.Generator) -> Tensor:
        heads, tails = self._split(positions)
        size, rank = self.basis.shape
        if rank == size:
            return _joined(heads @ self.basis.T, tails)
        # The training rows say nothing about the other directions, so those follow the prior.
        draws = normal((len(positions), size), positions, generator).mul_(prior_std)
        missing = heads.addmm(draws, self.basis, alpha=-1)
        return _joined(draws.addmm_(missing, self.basis.T), tails)

    def _split(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        rank = self.inputs.shape[1]
        return positions[:, :rank], positions[:, rank:]


def _tanh_(values: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return values.tanh_()
    # PyTorch's CPU tanh can take eight times as long as its sigmoid, and longer than the products.
    return values.mul_(2).sigmoid_().mul_(2).sub_(1)


def _joined(heads: Tensor, tails: Tensor) -> Tensor:
    return torch.cat([heads, tails], dim=1) if tails.shape[1] else heads


def principal_directions(inputs: Tensor) -> Tensor:
    """The float64 eigenvectors of XᵀX that the rows reach, where X has a column of ones."""
    # The cost is cubic in the columns, and images have many empty ones.
    used = torch.stack([part.any(0) for part in _parts(inputs)]).any(0)
    parts = (part[:, used] for part in _parts(inputs))
    if len(inputs) >= used.sum():
        directions = _leading_eigenvectors(parts, len(inputs))
    else:  # Working in the rows' span keeps the cost linear in the number of features.
        design = torch.cat(list(parts))
        span = torch.linalg.qr(design.T).Q
        directions = span @ _leading_eigenvectors([design @ span], len(inputs))
    basis = directions.new_zeros(len(used), directions.shape[1])
    basis[used] = directions
    return basis


def _leading_eigenvectors(parts: Iterable[Tensor], rows: int) -> Tensor:
    products = reduce(torch.add, (part.T @ part for part in parts))
    mean_squares, vectors = torch.linalg.eigh(products / rows)
    leading: Tensor = vectors[:, mean_squares > UNSEEN]
    return leading


def _parts(inputs: Tensor) -> Iterator[Tensor]:
    """X in float64, some rows at a time."""
    for part in inputs.split(_length(inputs)):
        yield torch.nn.functional.pad(part.double(), (0, 1), value=1.0)


def _length(inputs: Tensor) -> int:
    return max(1, ROTATED_AT_ONCE // inputs.shape[1])
