"""Tells when the predictions have stopped drifting.

A small gap is not enough: particles that barely move, or whose duals follow them, give one
anywhere. So a run is cut into windows that grow with it, and two windows' mean predictions are
compared, as split R-hat does. It is level when they differ by less than the model's own noise.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WINDOW = 0.3  # Of the run so far. More sees a slower drift, and stops later.


class Drift(NamedTuple):
    """The open window's sums of f and of f², and the last window's mean.

    Attributes:
        samples: Those in the open window. `age` counts those of the whole run.
        renewal: How far the window has renewed the particles. It cannot close before 1.
        excess: Its sum of a measure that must not be positive, such as the gap over its floor.
        ratio: The last drift that was measured, over the model's noise.
    """

    total: Tensor
    squares: Tensor
    previous: Tensor | None = None
    age: int = 0
    samples: int = 0
    renewal: float = 0.0
    excess: float = 0.0
    ratio: float = math.inf

    @staticmethod
    def start(like: Tensor, age: int = 0, previous: Tensor | None = None) -> "Drift":
        return Drift(torch.zeros_like(like), torch.zeros_like(like), previous, age)

    @property
    def level(self) -> bool:
        return self.ratio <= 1

    def after(self, total: Tensor, squares: Tensor, samples: int) -> "Drift":
        total, squares, age = self.total + total, self.squares + squares, self.age + samples
        return self._replace(total=total, squares=squares, age=age, samples=self.samples + samples)

    def measure(self, curvature: Tensor) -> Tensor:
        """Σ ℓ″·(the shift of the mean)², and Σ ℓ″·(the variance within the window)."""
        mean = self.total / self.samples
        shift = mean if self.previous is None else mean - self.previous
        parts = torch.stack([shift.square(), self.squares / self.samples - mean.square()])
        return (curvature * parts).sum((1, 2))

    def judged(self, shift: float, noise: float, renewal: float, excess: float) -> "Drift":
        """After one more epoch. A window that is long enough is closed."""
        renewal, excess = self.renewal + renewal, self.excess + excess
        if self.samples < WINDOW * self.age or renewal < 1:
            return self._replace(renewal=renewal, excess=excess)
        ratio = math.inf if self.previous is None or excess > 0 else shift / max(noise, 1e-300)
        return Drift.start(self.total, self.age, self.total / self.samples)._replace(ratio=ratio)
