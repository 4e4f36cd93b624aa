"""The objective: P(p) = (1/n) Σ ℓ_i(E_p[h_i]) + λ1·E_p‖θ‖² + λ2·E_p[log p]."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import TypeVar

from torch_psdca.losses import RowLoss
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.feature_maps import FeatureMap

F = TypeVar("F", default=FeatureMap, covariant=True)


@dataclass(frozen=True)
class Problem(Generic[F]):
    """`loss` is on the device of the feature map.

    Where ranks share the rows, it has this rank's. The others hold the rows `elsewhere`, and
    `summed` adds up a tensor over all of them.
    """

    feature_map: F
    loss: RowLoss
    lambda1: float
    lambda2: float
    elsewhere: int = 0
    summed: Callable[[Tensor], Tensor] = torch.clone
    _latest: list[Cloud] = field(default_factory=list, repr=False)

    def cloud(self: "Problem", positions: Tensor) -> Cloud:
        """These positions with their features. Those of the latest call are kept."""
        if not self._latest or self._latest[0].positions is not positions:
            self._latest.clear()
            self.keep(Cloud(positions, self.feature_map.features(positions)))
        return self._latest[0]

    def keep(self, cloud: Cloud) -> None:
        """Spare `cloud` its work. The features must have the bits that it would give them."""
        self._latest[:] = [cloud]

    def mean(self, values: Tensor) -> Tensor:
        """Over the rows."""
        return self.summed(values.sum(0)) / self.rows

    def through(self: "Problem", feature_map: FeatureMap) -> "Problem":
        same = feature_map is self.feature_map
        return self if same else replace(self, feature_map=feature_map, _latest=[])

    @property
    def coarse(self: "Problem") -> "Problem":
        """With the feature map that steers moves."""
        return self.through(self.feature_map.coarse)

    @property
    def scale(self: "Problem") -> float:
        return self.feature_map.scale

    @property
    def like(self: "Problem") -> Tensor:
        return self.feature_map.inputs

    @property
    def rows(self) -> int:
        return len(self.loss) + self.elsewhere

    @property
    def device(self) -> torch.device:
        return self.loss.targets.device

    @property
    def coupling(self) -> float:
        """1/(nλ2), the factor on Σ g_i·h_i in the potential."""
        return 1 / (self.rows * self.lambda2)

    @property
    def prior_std(self) -> float:
        return math.sqrt(self.lambda2 / (2 * self.lambda1))

    @property
    def lambdas(self) -> tuple[float, float]:
        return self.lambda1, self.lambda2
