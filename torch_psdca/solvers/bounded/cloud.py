"""Particles with their features."""

from typing import NamedTuple

from torch import Tensor

from torch_psdca.network.features import FeatureSet


class Cloud(NamedTuple):
    """Positions `[M, p]` with their features, kept together so that neither goes stale."""

    positions: Tensor
    features: FeatureSet

    def take(self, parents: Tensor) -> "Cloud":
        return Cloud(self.positions.index_select(0, parents), self.features.take(parents))
