"""What the samplers and solvers ask of a feature map."""

from typing import ClassVar, Protocol

import torch
from torch import Tensor

from torch_psdca.network.features import FeatureSet


class FeatureMap(Protocol):
    """`reuses_features` is whether a gradient costs less if the features are known."""

    reuses_features: ClassVar[bool]

    @property
    def inputs(self) -> Tensor: ...

    @property
    def scale(self) -> float: ...

    @property
    def may_break_bound(self) -> bool:
        """Whether the neuron promises to stay within ±1, and might not."""

    @property
    def width(self) -> int:
        """The length of a position."""

    def on_rows(self, rows: Tensor | slice) -> "FeatureMap": ...

    @property
    def coarse(self) -> "FeatureMap":
        """A faster map of lower precision to steer moves with, or else this one."""

    def features(self, positions: Tensor, reuse: FeatureSet | None = None) -> FeatureSet:
        """It may overwrite the features in `reuse`, which are of as many positions."""

    def gradient(
        self, positions: Tensor, duals: Tensor, known: FeatureSet | None
    ) -> tuple[FeatureSet, Tensor]:
        """The features, which may be `known` already, and ∇ Σ_i g_i·h_i at each position."""

    def positions(self, particles: Tensor) -> Tensor:
        """From the user's coordinates."""

    def particles(self, positions: Tensor, unseen_std: float, generator: torch.Generator) -> Tensor:
        """In the user's coordinates. Directions that no row reaches are drawn with `unseen_std`."""
