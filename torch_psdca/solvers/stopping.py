"""Why a run stops, and the test of whether its predictions have stopped drifting.

A small gap is not enough: particles that barely move, or whose duals follow them, give one
anywhere. So a run is cut into windows that grow with it, and two windows' mean predictions are
compared, as split R-hat does. It has plateaued when they differ by less than the model's own noise.
"""

import math
import sys
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.records import ByRow

WINDOW = 0.3  # A window's share of the run so far. More sees a slower drift, and stops later.


class Stop(Enum):
    """A value is what `fit` gives as its `reason`."""

    PLATEAU = "optimum"  # The predictions have stopped drifting.
    HELD_OUT = "held_out"  # Held-out rows have stopped gaining.
    TOLERANCE = "tol"  # The duality gap is under the tolerance.
    STALLED = "stalled"  # Progress has ended, but the state cannot be trusted.
    EPOCHS = "max_epochs"
    SECONDS = "max_seconds"
    INTERRUPTED = "interrupted"  # An estimator keeps the model that Ctrl-C leaves.
    # These end only the loops within a path and a certificate.
    STEADY = "steady"  # Little is left to gain.
    RENEWED = "renewed"  # The particles are as new.

    @property
    def is_convergence(self) -> bool:
        return self in (Stop.PLATEAU, Stop.HELD_OUT, Stop.TOLERANCE)


class Movement(NamedTuple):
    """Sums over the rows, weighted by ℓ″.

    Attributes:
        shift: The square of the change in the mean predictions since the last window.
        variance: That of the predictions within the open window.
    """

    shift: Tensor
    variance: Tensor


@dataclass(frozen=True, kw_only=True)
class Drift:
    """The open window, and what the last one showed.

    Attributes:
        total: The open window's sum of the predictions f, and `squares` its sum of f².
        previous: The last window's mean of f, or None in the first window.
        age: The samples of f in the whole run, and `samples` those in the open window.
        renewal: How far the open window has renewed the particles. It cannot close before 1.
        excess: Its sum of a measure that must not be positive, such as the gap over its floor.
        ratio: The last shift that was measured, over the model's noise.
    """

    total: ByRow
    squares: ByRow
    previous: ByRow | None = None
    age: int = 0
    samples: int = 0
    renewal: float = 0.0
    excess: float = 0.0
    ratio: float = math.inf

    @staticmethod
    def start(like: Tensor, *, age: int = 0, previous: Tensor | None = None) -> "Drift":
        zeros = torch.zeros_like(like)
        return Drift(total=zeros, squares=zeros, previous=previous, age=age)

    @property
    def has_plateaued(self) -> bool:
        return self.ratio <= 1

    def after_one(self, predictions: Tensor) -> "Drift":
        return self.after(predictions, predictions.square(), 1)

    def after(self, total: Tensor, squares: Tensor, samples: int) -> "Drift":
        """With the sums of so many more samples."""
        return replace(
            self,
            total=self.total + total,
            squares=self.squares + squares,
            age=self.age + samples,
            samples=self.samples + samples,
        )

    def movement(self, curvature: Tensor) -> Movement:
        mean = self.total / self.samples
        change = mean if self.previous is None else mean - self.previous
        variances = self.squares / self.samples - mean.square()
        return Movement(
            shift=(curvature * change.square()).sum(), variance=(curvature * variances).sum()
        )

    def judged(self, *, shift: float, noise: float, renewal: float, excess: float = 0) -> "Drift":
        """After one more epoch. A window that is long enough is closed, and the next one opens."""
        renewal += self.renewal
        excess += self.excess
        if self.samples < WINDOW * self.age or renewal < 1:
            return replace(self, renewal=renewal, excess=excess)
        following = Drift.start(self.total, age=self.age, previous=self.total / self.samples)
        if self.previous is None or excess > 0:
            return following
        return replace(following, ratio=shift / max(noise, sys.float_info.min))
