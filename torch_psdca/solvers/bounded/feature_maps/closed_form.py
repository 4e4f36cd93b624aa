"""Features of a built-in neuron, with their gradient in closed form."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from torch_psdca.core import precision
from torch_psdca.core.rotation import rotated, unrotated
from torch_psdca.core.sizes import divided_up
from torch_psdca.network.features import Features, FeatureSet
from torch_psdca.network.neurons import BuiltIn

TILE = 2**19  # Features worked on at once on a CPU. Fewer stay in a nearer cache, in more calls.


@dataclass(frozen=True)
class ClosedForm:
    """A built-in neuron, with (w, b) rotated to the principal directions of the inputs.

    `basis` is `[d + 1, rank]`, from `principal_directions`. `inputs` is `[n, rank]`: the user's
    inputs, with a column of ones, in that basis. A position's last `tail_width` entries give the
    gates. With `bfloat16`, the two matrix products run in that dtype.
    """

    neuron: BuiltIn
    inputs: Tensor
    basis: Tensor
    tail_width: int
    scale: float
    bfloat16: bool = False
    reuses_features: ClassVar[bool] = True
    may_break_bound: ClassVar[bool] = False

    @staticmethod
    def rotate(
        neuron: BuiltIn, inputs: Tensor, basis: Tensor, out_features: int, scale: float
    ) -> "ClosedForm":
        tail_width = neuron.num_parameters(inputs.shape[1], out_features) - len(basis)
        return ClosedForm(
            neuron=neuron,
            inputs=rotated(inputs, basis),
            basis=basis.to(inputs.dtype),
            tail_width=tail_width,
            scale=scale,
        )

    @staticmethod
    def unrotated(neuron: BuiltIn, inputs: Tensor, out_features: int, scale: float) -> "ClosedForm":
        """Its positions are the user's particles, so it has no basis to convert them by."""
        # With a column of ones, and stored by columns as rotated inputs are.
        design = torch.nn.functional.pad(inputs.T, (0, 0, 0, 1), value=1.0).contiguous().T
        tail_width = neuron.num_parameters(inputs.shape[1], out_features) - design.shape[1]
        no_basis = inputs.new_empty(0, 0)
        return ClosedForm(
            neuron=neuron, inputs=design, basis=no_basis, tail_width=tail_width, scale=scale
        )

    @property
    def width(self) -> int:
        return self.inputs.shape[1] + self.tail_width

    @property
    def coarse(self) -> "ClosedForm":
        if self.bfloat16 or not precision.bfloat16_pays(self.inputs):
            return self
        return self._coarse

    def on_rows(self, rows: Tensor | slice) -> "ClosedForm":
        return replace(self, inputs=self.inputs[rows])

    def features(self, positions: Tensor, reuse: FeatureSet | None = None) -> Features:
        heads, tails = self._split(positions)
        inputs = self._product_inputs
        doubled = (2 * heads).to(inputs.dtype)
        if isinstance(reuse, Features):
            activations = reuse.activations[:, :, 0]
        else:
            activations = positions.new_empty(len(positions), len(inputs))
        for tile in self._tiles(len(positions)):
            if self.bfloat16:
                sums = activations[tile].copy_(doubled[tile] @ inputs.T)
            else:
                sums = torch.mm(doubled[tile], inputs.T, out=activations[tile])
            self.neuron.activate_doubled_(sums)
        return Features(activations[:, :, None], self.scale * self.neuron.gates(tails))

    def gradient(
        self, positions: Tensor, duals: Tensor, known: FeatureSet | None
    ) -> tuple[Features, Tensor]:
        features = known if isinstance(known, Features) else self.features(positions)
        tiles = self._tiles(len(positions))
        if len(tiles) == 1:
            return features, self._gradient(features, duals)
        parts = (Features(features.activations[tile], features.gates[tile]) for tile in tiles)
        return features, torch.cat([self._gradient(part, duals) for part in parts])

    def positions(self, particles: Tensor) -> Tensor:
        size = len(self.basis)
        return _joined(particles[:, :size] @ self.basis, particles[:, size:])

    def particles(self, positions: Tensor, unseen_std: float, generator: torch.Generator) -> Tensor:
        if not len(self.basis):
            return positions
        heads, tails = self._split(positions)
        return _joined(unrotated(heads, self.basis, unseen_std, generator), tails)

    @cached_property
    def _coarse(self) -> "ClosedForm":
        return replace(self, bfloat16=True)

    @cached_property
    def _product_inputs(self) -> Tensor:
        return self.inputs.bfloat16() if self.bfloat16 else self.inputs

    def _gradient(self, features: Features, duals: Tensor) -> Tensor:
        by_activations, by_tails = self.neuron.backward(features, duals, self.scale)
        by_sums = self.neuron.times_slopes(by_activations, features.activations[:, :, 0])
        if self.bfloat16:
            by_heads = (by_sums.bfloat16() @ self._product_inputs).to(by_sums.dtype)
        else:
            by_heads = (self.inputs.T @ by_sums.T).T
        return _joined(by_heads, by_tails)

    def _tiles(self, count: int) -> list[slice]:
        """Slices of the particles. One with fewer of them than directions slows the products."""
        rows, rank = self.inputs.shape
        tiles = max(count // max(TILE // rows, rank), 1) if self.inputs.is_cpu else 1
        length = divided_up(count, tiles)
        return [slice(start, start + length) for start in range(0, count, length)]

    def _split(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The heads, which are w and b, and the tails, which give the gates."""
        rank = self.inputs.shape[1]
        return positions[:, :rank], positions[:, rank:]


def _joined(heads: Tensor, tails: Tensor) -> Tensor:
    return torch.cat([heads, tails], dim=1) if tails.shape[1] else heads
