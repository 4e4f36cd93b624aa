"""Works through the rows in chunks, so that no array of particles × rows has to exist."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_psdca.network.features import Features, FeatureSet
from torch_psdca.solvers.bounded.feature_maps.autograd import Autograd
from torch_psdca.solvers.bounded.feature_maps.base import FeatureMap
from torch_psdca.solvers.bounded.feature_maps.closed_form import ClosedForm


@dataclass(frozen=True)
class Chunked:
    """A feature map whose features are made again for every product.

    Attributes:
        numbers: The particles × rows in a chunk.
        columns: The most that any other array with an entry for every row may have.
    """

    whole: Autograd | ClosedForm
    numbers: int
    columns: int = 16
    reuses_features: ClassVar[bool] = False

    @property
    def inputs(self) -> Tensor:
        return self.whole.inputs

    @property
    def scale(self) -> float:
        return self.whole.scale

    @property
    def may_break_bound(self) -> bool:
        return self.whole.may_break_bound

    @property
    def width(self) -> int:
        return self.whole.width

    @property
    def coarse(self) -> "Chunked":
        whole = self.whole.coarse
        return self if whole is self.whole else replace(self, whole=whole)

    def on_rows(self, rows: Tensor | slice) -> "Chunked":
        return replace(self, whole=self.whole.on_rows(rows))

    def features(self, positions: Tensor, reuse: FeatureSet | None = None) -> "Streamed":
        return Streamed(self, positions)

    def gradient(
        self, positions: Tensor, duals: Tensor, known: FeatureSet | None
    ) -> tuple["Streamed", Tensor]:
        gradient = torch.zeros_like(positions)
        paired = positions.new_zeros(len(positions))
        for rows in self.chunks(len(positions)):
            features, part = self.whole.on_rows(rows).gradient(positions, duals[rows], None)
            gradient += part
            paired += features.pair(duals[rows])
        return Streamed(self, positions, {"pair": Product(duals, paired)}), gradient

    def positions(self, particles: Tensor) -> Tensor:
        return self.whole.positions(particles)

    def particles(self, positions: Tensor, unseen_std: float, generator: torch.Generator) -> Tensor:
        return self.whole.particles(positions, unseen_std, generator)

    def chunks(self, particles: int) -> Iterator[slice]:
        length = max(1, self.numbers // particles)
        return (slice(start, start + length) for start in range(0, len(self.inputs), length))


class Product(NamedTuple):
    argument: Tensor
    result: Tensor


@dataclass(frozen=True)
class Streamed:
    """The features at `positions`, as a recipe.

    A product is a pass over all rows, so `last` keeps the latest of each kind with its argument.
    """

    feature_map: Chunked
    positions: Tensor
    last: dict[str, Product] = field(default_factory=dict)

    def take(self, parents: Tensor) -> "Streamed":
        return Streamed(self.feature_map, self.positions[parents])

    @property
    def num_rows(self) -> int:
        return len(self.feature_map.inputs)

    def blocks(self) -> Iterator[tuple[slice, Features]]:
        for rows in self.feature_map.chunks(len(self.positions)):
            yield rows, self.feature_map.whole.on_rows(rows).features(self.positions)

    def combine(self, coefficients: Tensor) -> Tensor:
        if not self._knows("combine", coefficients):
            (combined,) = self._by_rows(coefficients, Features.combine)
            self.last["combine"] = Product(coefficients, combined)
        return self.last["combine"].result

    def pair(self, duals: Tensor) -> Tensor:
        if not self._knows("pair", duals):
            total = duals.new_zeros(len(self.positions))
            for rows, block in self.blocks():
                total += block.pair(duals[rows])
            self.last["pair"] = Product(duals, total)
        return self.last["pair"].result.clone()

    def mean_square(self, weights: Tensor) -> Tensor:
        """The same pass gives the predictions, which every caller wants next."""
        combined, squares = self._by_rows(weights, Features.combine, Features.mean_square).unbind()
        self.last["combine"] = Product(weights, combined)
        return squares

    def rows(self, indices: Tensor | slice) -> "Streamed":
        return Streamed(self.feature_map.on_rows(indices), self.positions)

    def dense(self) -> Tensor:
        return self.feature_map.whole.features(self.positions).dense()

    def _by_rows(self, argument: Tensor, *products: Callable[[Features, Tensor], Tensor]) -> Tensor:
        """These products in one pass. They are written in place, since small results kept
        among the chunks would fragment the heap.
        """
        for rows, block in self.blocks():
            if rows.start == 0:
                results = argument.new_empty(len(products), self.num_rows, block.gates.shape[1])
            for result, product in zip(results, products, strict=True):
                result[rows] = product(block, argument)
        return results

    def _knows(self, product: str, argument: Tensor) -> bool:
        return product in self.last and self.last[product].argument is argument


def unchunked(feature_map: FeatureMap) -> FeatureMap:
    return feature_map.whole if isinstance(feature_map, Chunked) else feature_map
