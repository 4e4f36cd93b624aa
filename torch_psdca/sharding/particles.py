"""Clouds and features that hold one rank's particles, and answer for those of all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from torch_psdca.feature_maps import FeatureMap
from torch_psdca.features import Features, FeatureSet
from torch_psdca.potential import Cloud
from torch_psdca.sharding.ranks import Ranks


@dataclass(frozen=True)
class Shard:
    """This rank's part of `count` particles. It is also their feature map."""

    ranks: Ranks
    count: int
    feature_map: FeatureMap

    def __getattr__(self, name: str) -> Any:
        return getattr(self.feature_map, name)

    def own(self, values: Tensor) -> Tensor:
        return values[self.ranks.share(self.count)]

    def gather(self, own: Tensor) -> Tensor:
        return self.ranks.gather(own, self.count)

    def features(self, positions: Tensor) -> "ShardedFeatures":
        return ShardedFeatures(self, self.feature_map.features(positions))

    def gradient(
        self, positions: Tensor, duals: Tensor, known: "ShardedFeatures"
    ) -> tuple["ShardedFeatures", Tensor]:
        features, gradient = self.feature_map.gradient(positions, duals, known.local)
        return ShardedFeatures(self, features), gradient

    def cloud(self, local: Cloud) -> "ShardedCloud":
        return ShardedCloud(local.positions, ShardedFeatures(self, local.features))


@dataclass(frozen=True)
class ShardedFeatures:
    """Every product is collective. Its arguments and results cover all the particles."""

    shard: Shard
    local: FeatureSet

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.local)

    def like(self, parts: Iterator[Tensor]) -> "ShardedFeatures":
        return replace(self, local=self.local.like(parts))

    @property
    def num_rows(self) -> int:
        return self.local.num_rows

    def blocks(self) -> Iterator[tuple[slice, Features]]:
        return self.local.blocks()

    def combine(self, coefficients: Tensor) -> Tensor:
        return self.shard.ranks.sum(self.local.combine(self.shard.own(coefficients)))

    def pair(self, duals: Tensor) -> Tensor:
        return self.shard.gather(self.local.pair(duals))

    def mean_square(self, weights: Tensor) -> Tensor:
        return self.shard.ranks.sum(self.local.mean_square(self.shard.own(weights)))

    def row(self, index: int) -> Tensor:
        return self.shard.gather(self.local.row(index))

    def rows(self, indices: Tensor | slice) -> "ShardedFeatures":
        return replace(self, local=self.local.rows(indices))

    def dense(self) -> Tensor:
        return self.shard.gather(self.local.dense())


class ShardedCloud(Cloud):
    """`positions` are this rank's. Particles cross between ranks only when they are selected."""

    features: ShardedFeatures

    def take(self, parents: Tensor) -> "ShardedCloud":
        shard = replace(self.features.shard, count=len(parents))
        positions = self.follow(self.positions, parents)
        # Making the features again is cheaper than sending them.
        return ShardedCloud(positions, shard.features(positions))

    def follow(self, values: Tensor, parents: Tensor) -> Tensor:
        shard = self.features.shard
        return shard.gather(values)[parents[shard.ranks.share(len(parents))]]

    def norms(self) -> Tensor:
        return self.features.shard.gather(super().norms())

    def local(self) -> Cloud:
        return Cloud(self.positions, self.features.local)

    def whole(self) -> Cloud:
        gather, local = self.features.shard.gather, self.features.local
        return Cloud(gather(self.positions), local.like(map(gather, local)))
