"""Features and selection, where each rank holds a share of the particles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_psdca.core.ranks import Ranks
from torch_psdca.network.features import Features, FeatureSet
from torch_psdca.solvers.bounded.problem import BoundedProblem, Cloud


def of_all_ranks(ranks: Ranks, own: FeatureSet, count: int) -> FeatureSet:
    """The features of all `count` particles, as far as products with them go."""
    return ShardedFeatures(ranks, count, own) if ranks.share_particles else own


def selected(
    ranks: Ranks, problem: BoundedProblem, own: Tensor, count: int, parents: Tensor
) -> Cloud:
    """This rank's share of the `parents`, which index all `count` particles."""
    if not ranks.share_particles:
        return problem.cloud(own).take(parents)
    if torch.equal(parents, torch.arange(count, device=parents.device)):
        return problem.cloud(own)
    # Making the features again is cheaper than sending them.
    return problem.cloud(ranks.gather(own, count)[ranks.own(parents)])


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
