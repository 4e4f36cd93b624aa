"""The objective, for particles whose features come from a feature map."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.feature_maps import FeatureMap
from torch_psdca.solvers.problem import Problem


class Cloud(NamedTuple):
    """Positions `[M, p]` with their features, kept together so that neither goes stale."""

    positions: Tensor
    features: FeatureSet

    def take(self, parents: Tensor) -> "Cloud":
        return Cloud(self.positions.index_select(0, parents), self.features.take(parents))


@dataclass(frozen=True, kw_only=True)
class BoundedProblem(Problem):
    """`loss` is on the device of the feature map."""

    feature_map: FeatureMap
    _latest: list[Cloud] = field(default_factory=list, repr=False)

    @property
    def like(self) -> Tensor:
        return self.feature_map.inputs

    @property
    def scale(self) -> float:
        return self.feature_map.scale

    def positions(self, particles: Tensor) -> Tensor:
        return self.feature_map.positions(particles)

    def particles(self, positions: Tensor, unseen_std: float, generator: torch.Generator) -> Tensor:
        return self.feature_map.particles(positions, unseen_std, generator)

    def cloud(self, positions: Tensor) -> Cloud:
        """These positions with their features. Those of the latest call are kept."""
        if not self._latest or self._latest[0].positions is not positions:
            self._latest.clear()  # First, so that two sets of features never exist at once.
            self.keep(Cloud(positions, self.feature_map.features(positions)))
        return self._latest[0]

    def keep(self, cloud: Cloud) -> None:
        """Spare `cloud` its work. The features must have the bits that it would give them."""
        self._latest[:] = [cloud]

    def through(self, feature_map: FeatureMap) -> "BoundedProblem":
        if feature_map is self.feature_map:
            return self
        return replace(self, feature_map=feature_map, _latest=[])

    @property
    def coarse(self) -> "BoundedProblem":
        """With the feature map that steers moves."""
        return self.through(self.feature_map.coarse)
