"""The hidden layer of a neuron with solved output weights, and the sums over rows that it needs.

Everything in a step is such a sum. So rows in memory, rows on disk and rows on other ranks are
three cases of one thing, and only this file tells them apart.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core import precision
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.sparse import Inputs, SparseRows, evenly_split
from torch_psdca.data.blocks import Blocks
from torch_psdca.network.neurons import Kind


class Block(NamedTuple):
    """Some `rows`, and the particles' `features` φ on them, `[M, rows]`."""

    rows: slice
    features: Tensor


@dataclass(frozen=True, kw_only=True)
class Hidden:
    """A neuron's hidden weights, `[M, width]`, bound to this rank's rows.

    Attributes:
        parts: The inputs, some rows at a time.
        like: A tensor with no rows, of the inputs' width, dtype and device.
        basis: A built-in neuron's inputs have a column of ones. They and the hidden weights are in
            this basis, unless they are sparse.
        ranks: Those that share out the rows.
        block_size: The most particles × rows in a block.
        kept_size: The most particles × rows whose features may be kept from one sum to the next.
    """

    neuron: Kind
    parts: Blocks
    like: Tensor
    basis: Tensor | None
    outputs: int
    ranks: Ranks
    block_size: int = 2**21
    kept_size: int = 2**27
    bfloat16: bool = field(init=False)

    def __post_init__(self) -> None:  # A compiled step cannot ask the hardware.
        object.__setattr__(self, "bfloat16", precision.bfloat16_pays(self.like))

    @staticmethod
    def held(neuron: Kind, inputs: Inputs, basis: Tensor | None, outputs: int) -> "Hidden":
        """On a few rows in one process."""
        return Hidden(
            neuron=neuron,
            parts=Blocks.held([inputs]),
            like=torch.empty(0, inputs.shape[1], dtype=inputs.dtype, device=inputs.device),
            basis=basis,
            outputs=outputs,
            ranks=Ranks(total=0),
        )

    @property
    def width(self) -> int:
        if self.neuron.closed_form:
            return self.like.shape[1]
        return self.neuron.num_parameters(self.like.shape[1], self.outputs) - self.outputs

    def pieces(self, particles: int, stride: int = 1) -> Iterator[tuple[slice, Inputs]]:
        """The rows and inputs of each block, for so many particles."""
        length = stride * max(1, self.block_size // particles)
        start = 0
        for index in range(len(self.parts.lengths)):
            part = self.parts.read(index)  # A rank with no rows here must still join each sum.
            for inputs in evenly_split(part, length):
                stop = start + len(inputs)
                yield slice(start, stop), inputs
                start = stop

    def blocks(self, weights: Tensor, stride: int = 1) -> Iterator[Block]:
        """With a `stride`, only every so many of a block's rows have `features`."""
        for rows, inputs in self.pieces(len(weights), stride):
            yield Block(rows, self.features(weights, inputs[::stride]))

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
                totals = [part.double() for part in parts]
        return self.summed_together(*totals)

    def summed(self, values: Tensor) -> Tensor:
        """Over the ranks."""
        return self.ranks.sum_over_rows(values)

    def summed_together(self, *tensors: Tensor) -> list[Tensor]:
        """Each over the ranks, in one exchange."""
        if not self.ranks.share_rows:
            return list(tensors)
        flat = self.summed(torch.cat([values.flatten() for values in tensors]))
        pieces = flat.split([values.numel() for values in tensors])
        return [piece.view(values.shape) for piece, values in zip(pieces, tensors, strict=True)]

    def laid_out(self, weights: Tensor) -> Tensor:
        """In memory as the products take them fastest. Unrotated inputs look up whole columns."""
        if self.neuron.closed_form and self.basis is None:
            return weights.T.contiguous().T
        return weights.contiguous()

    def features(self, weights: Tensor, inputs: Inputs) -> Tensor:
        if not self.neuron.closed_form:
            return self.neuron.hidden(weights, inputs)
        sums = (inputs @ weights.T).T if isinstance(inputs, SparseRows) else weights @ inputs.T
        return self.neuron.built_in("a closed form").activate_(sums)

    def pullback(self, weights: Tensor, inputs: Inputs, features: Tensor, pulls: Tensor) -> Tensor:
        """The gradient of Σ `pulls`·φ by the hidden weights. It may overwrite the `pulls`."""
        if not self.neuron.closed_form:
            backward = torch.func.vjp(lambda own: self.features(own, inputs), weights)[1]
            gradient: Tensor = backward(pulls)[0]
            return gradient
        slopes = self.neuron.built_in("a closed form").times_slopes(pulls, features)
        if isinstance(inputs, SparseRows):
            return (inputs.T @ slopes.T.contiguous()).T
        if self.bfloat16:
            return (slopes.bfloat16() @ inputs.bfloat16()).to(weights.dtype)
        return slopes @ inputs
