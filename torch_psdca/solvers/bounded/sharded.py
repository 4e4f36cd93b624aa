"""Features that hold one rank's particles, and answer for those of all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from torch_psdca.core.ranks import Ranks
from torch_psdca.network.features import Features, FeatureSet


@dataclass(frozen=True)
class ShardedFeatures:
    """Every product is collective. Its arguments and results cover all the particles."""

    ranks: Ranks
    count: int
    local: FeatureSet

    def take(self, parents: Tensor) -> FeatureSet:
        return self.local.take(parents)

    @property
    def num_rows(self) -> int:
        return self.local.num_rows

    def blocks(self) -> Iterator[tuple[slice, Features]]:
        return self.local.blocks()

    def combine(self, coefficients: Tensor) -> Tensor:
        return self.ranks.sum(self.local.combine(self.ranks.own(coefficients)))

    def pair(self, duals: Tensor) -> Tensor:
        return self.ranks.gather(self.local.pair(duals), self.count)

    def mean_square(self, weights: Tensor) -> Tensor:
        return self.ranks.sum(self.local.mean_square(self.ranks.own(weights)))

    def rows(self, indices: Tensor | slice) -> "ShardedFeatures":
        return replace(self, local=self.local.rows(indices))

    def dense(self) -> Tensor:
        return self.ranks.gather(self.local.dense(), self.count)
