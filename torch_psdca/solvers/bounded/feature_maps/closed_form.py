"""Features of a built-in neuron, with their gradient in closed form."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from torch_psdca.core import precision
from torch_psdca.core.rotation import rotated, unrotated
from torch_psdca.network.features import Features, FeatureSet
from torch_psdca.network.neurons import BuiltIn

TILE = 2**19  # Features worked on at once on a CPU. Fewer stay in a nearer cache, in more calls.


@dataclass(frozen=True)
class ClosedForm:
    """A built-in neuron, with (w, b) rotated to the principal directions of the inputs.

    `basis` is `[d + 1, rank]`, from `principal_directions`. `inputs` is `[n, rank]`: the user's
    inputs, with a column of ones, in that basis. With `bfloat16`, the two products take it.
    """

    neuron: BuiltIn
    inputs: Tensor
    basis: Tensor
    tail_width: int
    scale: float
    bfloat16: bool = False
    reuses_features: ClassVar[bool] = True
    needs_checks: ClassVar[bool] = False

    @staticmethod
    def rotate(
        neuron: BuiltIn, inputs: Tensor, basis: Tensor, out_features: int, scale: float
    ) -> "ClosedForm":
        tail_width = neuron.num_parameters(inputs.shape[1], out_features) - len(basis)
        return ClosedForm(neuron, rotated(inputs, basis), basis.to(inputs.dtype), tail_width, scale)

    @staticmethod
    def unrotated(neuron: BuiltIn, inputs: Tensor, out_features: int, scale: float) -> "ClosedForm":
        """Its positions are the user's particles, so it has no basis to convert them by."""
        design = torch.nn.functional.pad(inputs.T, (0, 0, 0, 1), value=1.0).contiguous().T
        tail_width = neuron.num_parameters(inputs.shape[1], out_features) - design.shape[1]
        return ClosedForm(neuron, design, inputs.new_empty(0, 0), tail_width, scale)

    @property
    def width(self) -> int:
        return self.inputs.shape[1] + self.tail_width

    @property
    def coarse(self) -> "ClosedForm":
        return self._coarse if not self.bfloat16 and precision.bfloat16_pays(self.inputs) else self

    def on_rows(self, rows: Tensor | slice) -> "ClosedForm":
        return replace(self, inputs=self.inputs[rows])

    def features(self, positions: Tensor, reuse: FeatureSet | None = None) -> Features:
        heads, tails = self._split(positions)
        doubled, factor = (2 * heads).to(self._factor.dtype), self._factor.T
        if isinstance(reuse, Features):
            activations = reuse.activations[:, :, 0]
        else:
            activations = positions.new_empty(len(positions), len(self.inputs))
        for tile in self._tiles(len(positions)):
            if self.bfloat16:
                sums = activations[tile].copy_(doubled[tile] @ factor)
            else:
                sums = torch.mm(doubled[tile], factor, out=activations[tile])
            self.neuron.activate_doubled_(sums)
        return Features(activations[:, :, None], self.scale * self.neuron.gates(tails))

    def gradient(
        self, positions: Tensor, duals: Tensor, known: FeatureSet | None
    ) -> tuple[Features, Tensor]:
        features = known if isinstance(known, Features) else self.features(positions)
        tiles, parts = self._tiles(len(positions)), []
        for tile in tiles:
            part = features if len(tiles) == 1 else Features(*(whole[tile] for whole in features))
            by_activations, by_tails = self.neuron.backward(part, duals, self.scale)
            slopes = self.neuron.times_slopes(by_activations, part.activations[:, :, 0])
            if self.bfloat16:
                by_heads = (slopes.bfloat16() @ self._factor).to(positions.dtype)
            else:
                by_heads = (self.inputs.T @ slopes.T).T
            parts.append(_joined(by_heads, by_tails))
        return features, parts[0] if len(parts) == 1 else torch.cat(parts)

    def positions(self, particles: Tensor) -> Tensor:
        size = len(self.basis)
        return _joined(particles[:, :size] @ self.basis, particles[:, size:])

    def particles(self, positions: Tensor, prior_std: float, generator: torch.Generator) -> Tensor:
        if not len(self.basis):
            return positions
        heads, tails = self._split(positions)
        return _joined(unrotated(heads, self.basis, prior_std, generator), tails)

    @cached_property
    def _coarse(self) -> "ClosedForm":
        return replace(self, bfloat16=True)

    @cached_property
    def _factor(self) -> Tensor:
        return self.inputs.bfloat16() if self.bfloat16 else self.inputs

    def _tiles(self, count: int) -> list[slice]:
        """Of the particles. A tile with fewer of them than directions makes the products slow."""
        rows, rank = self.inputs.shape
        tiles = count // max(TILE // rows, rank) if self.inputs.is_cpu else 1
        length = -(-count // max(tiles, 1))
        return [slice(start, start + length) for start in range(0, count, length)]

    def _split(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        rank = self.inputs.shape[1]
        return positions[:, :rank], positions[:, rank:]


def _joined(heads: Tensor, tails: Tensor) -> Tensor:
    return torch.cat([heads, tails], dim=1) if tails.shape[1] else heads
