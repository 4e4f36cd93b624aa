"""The hidden layer of a neuron with solved output weights, and the sums over rows that it needs.

Everything in a step is such a sum. So rows in memory, rows on disk and rows on other ranks are
three cases of one thing, and only this file tells them apart.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core import precision
from torch_psdca.core.rotation import unrotated
from torch_psdca.network.neurons import Kind


class Block(NamedTuple):
    """Some `rows`, their `inputs`, and the particles' `features` φ on them, `[M, rows]`."""

    rows: slice
    inputs: Tensor
    features: Tensor


@dataclass(frozen=True)
class Hidden:
    """A position is a particle's hidden weights, its K output weights, and the K intercepts.

    Attributes:
        parts: This rank's inputs, some rows at a time. With a `basis` they are in that basis, with
            a column of ones, and so are the hidden weights.
        inputs: An empty tensor of their width, dtype and device.
        summed: Adds up a tensor over the ranks.
        numbers: The most particles × rows in a block.
        room: The most particles × rows whose features may be kept from one sum to the next.
        intercept: Whether the outputs have one.
    """

    neuron: Kind
    parts: Iterable[Tensor]
    inputs: Tensor
    basis: Tensor | None
    outputs: int
    scale: float
    intercept: bool
    summed: Callable[[Tensor], Tensor] = torch.clone
    numbers: int = 2**21
    room: int = 2**27
    bfloat16: bool = field(init=False)

    def __post_init__(self) -> None:  # A compiled step cannot ask the hardware.
        object.__setattr__(self, "bfloat16", precision.bfloat16_pays(self.inputs))

    @property
    def width(self) -> int:
        """The length of the hidden weights."""
        if self.basis is None:
            return self.neuron.num_parameters(self.inputs.shape[1], self.outputs) - self.outputs
        return self.basis.shape[1]

    def blocks(self, weights: Tensor, stride: int = 1) -> Iterator[Block]:
        """With a `stride`, only every so many of a block's rows have `features`."""
        start, length = 0, stride * max(1, self.numbers // len(weights))
        for part in self.parts:
            for inputs in part.tensor_split(-(-len(part) // length)):
                rows, start = slice(start, start + len(inputs)), start + len(inputs)
                yield Block(rows, inputs, self._features(weights, inputs[::stride]))

    def sums(self, terms: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
        """Of each block's terms over all rows of all ranks, in one exchange."""
        totals: list[Tensor] = []
        for term in terms:
            totals = [a + b for a, b in zip(totals, term, strict=True)] if totals else list(term)
        flat = self.summed(torch.cat([total.flatten().double() for total in totals]))
        parts = flat.split([total.numel() for total in totals])
        return [part.view(total.shape) for part, total in zip(parts, totals, strict=True)]

    def pullback(self, weights: Tensor, block: Block, pulls: Tensor) -> Tensor:
        """The gradient of Σ `pulls`·φ by the hidden weights."""
        if self.basis is None:
            _, backward = torch.func.vjp(lambda w: self._features(w, block.inputs), weights)[:2]
            gradient: Tensor = backward(pulls)[0]
            return gradient
        slopes = self.neuron.built_in("rotation").times_slopes(pulls, block.features)
        if self.bfloat16:
            return (slopes.bfloat16() @ block.inputs.bfloat16()).to(weights.dtype)
        return slopes @ block.inputs

    def positions(self, particles: Tensor) -> Tensor:
        """From the user's coordinates, with intercepts of 0."""
        weights, outputs = particles.tensor_split([-self.outputs], 1)
        weights = weights if self.basis is None else weights @ self.basis
        return functional.pad(torch.cat([weights, outputs], 1), (0, self.outputs))

    def particles(self, positions: Tensor, prior_std: float, generator: torch.Generator) -> Tensor:
        weights, outputs, _ = positions.tensor_split([-2 * self.outputs, -self.outputs], 1)
        if self.basis is not None:
            weights = unrotated(weights, self.basis, prior_std, generator)
        return torch.cat([weights, outputs], 1)

    def intercepts(self, positions: Tensor) -> Tensor:
        return positions[:, -self.outputs :].mean(0)

    def _features(self, weights: Tensor, inputs: Tensor) -> Tensor:
        if self.basis is None:
            return self.neuron.hidden(weights, inputs)
        return (weights @ inputs.T).relu_()
