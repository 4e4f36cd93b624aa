"""The hidden layer of a neuron with solved output weights, and the sums over rows that it needs.

Everything in a step is such a sum. So rows in memory, rows on disk and rows on other ranks are
three cases of one thing, and only this file tells them apart.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core import precision
from torch_psdca.core.sizes import divided_up
from torch_psdca.network.neurons import Kind


class Block(NamedTuple):
    """Some `rows`, their `inputs`, and the particles' `features` φ on them, `[M, rows]`."""

    rows: slice
    inputs: Tensor
    features: Tensor


@dataclass(frozen=True, kw_only=True)
class Hidden:
    """A neuron's hidden weights, `[M, width]`, bound to this rank's rows.

    Attributes:
        parts: The inputs, some rows at a time.
        like: A tensor with no rows, of the inputs' width, dtype and device.
        basis: That of a built-in neuron. The inputs, with a column of ones, and the hidden weights
            are in this basis.
        summed: Adds up a tensor over the ranks.
        block_size: The most particles × rows in a block.
        kept_size: The most particles × rows whose features may be kept from one sum to the next.
    """

    neuron: Kind
    parts: Iterable[Tensor]
    like: Tensor
    basis: Tensor | None
    outputs: int
    summed: Callable[[Tensor], Tensor] = torch.clone
    block_size: int = 2**21
    kept_size: int = 2**27
    bfloat16: bool = field(init=False)

    def __post_init__(self) -> None:  # A compiled step cannot ask the hardware.
        object.__setattr__(self, "bfloat16", precision.bfloat16_pays(self.like))

    @staticmethod
    def held(neuron: Kind, inputs: Tensor, basis: Tensor | None, outputs: int) -> "Hidden":
        """On a few rows in one process."""
        return Hidden(neuron=neuron, parts=[inputs], like=inputs[:0], basis=basis, outputs=outputs)

    @property
    def width(self) -> int:
        if self.basis is None:
            return self.neuron.num_parameters(self.like.shape[1], self.outputs) - self.outputs
        return self.basis.shape[1]

    def blocks(self, weights: Tensor, stride: int = 1) -> Iterator[Block]:
        """With a `stride`, only every so many of a block's rows have `features`."""
        length = stride * max(1, self.block_size // len(weights))
        start = 0
        for part in self.parts:
            for inputs in part.tensor_split(divided_up(len(part), length)):
                stop = start + len(inputs)
                yield Block(slice(start, stop), inputs, self._features(weights, inputs[::stride]))
                start = stop

    def sum(self, terms: Iterable[Tensor]) -> Tensor:
        """Of each block's term over all rows of all ranks, in float64."""
        (total,) = self.sums((term,) for term in terms)
        return total

    def sums(self, terms: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
        """Of several terms for each block, in one exchange among the ranks."""
        totals: list[Tensor] = []
        for parts in terms:
            if totals:
                totals = [total + part for total, part in zip(totals, parts, strict=True)]
            else:
                totals = list(parts)
        flat = self.summed(torch.cat([total.flatten().double() for total in totals]))
        pieces = flat.split([total.numel() for total in totals])
        return [piece.view(total.shape) for piece, total in zip(pieces, totals, strict=True)]

    def pullback(self, weights: Tensor, block: Block, pulls: Tensor) -> Tensor:
        """The gradient of Σ `pulls`·φ by the hidden weights."""
        if self.basis is None:
            backward = torch.func.vjp(lambda own: self._features(own, block.inputs), weights)[1]
            gradient: Tensor = backward(pulls)[0]
            return gradient
        slopes = self.neuron.built_in("rotation").times_slopes(pulls, block.features)
        if self.bfloat16:
            return (slopes.bfloat16() @ block.inputs.bfloat16()).to(weights.dtype)
        return slopes @ block.inputs

    def _features(self, weights: Tensor, inputs: Tensor) -> Tensor:
        if self.basis is None:
            return self.neuron.hidden(weights, inputs)
        return self.neuron.built_in("rotation").activate_(weights @ inputs.T)
