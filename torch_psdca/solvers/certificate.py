"""What the independent check of a run gives. `docs/background/gap.md` says what it assumes.

For the particles' distribution q, with predictions f,
P(q) − D(g) = (1/n) Σ [ℓ_i(f_i) + ℓ*_i(g_i) − f_i·g_i] + λ2·KL(q ‖ p[g]).
"""

import math
from typing import NamedTuple, Protocol

from torch import Tensor

MOVES = 4  # The gap's terms are measured after each of so many. More make them steadier.


class Estimate(NamedTuple):
    value: float
    standard_error: float

    @staticmethod
    def of(series: Tensor) -> "Estimate":
        """The mean over successive moves. They are correlated, so two count as one."""
        independent = len(series) / 2
        return Estimate(float(series.mean()), float(series.std()) / math.sqrt(independent))

    def plus(self, other: "Estimate") -> "Estimate":
        error = math.hypot(self.standard_error, other.standard_error)
        return Estimate(self.value + other.value, error)


class Certificate(NamedTuple):
    """A statistical estimate of how far a run is from the optimum.

    Attributes:
        gap: P(q) − D(g), the sum of the two terms.
        prediction_error: A bound on the root mean square distance between the training predictions
            and the optimum's. It is the lesser of the gap's bound and a second run's.
        loss_term: The part due to duals that do not match the predictions.
        sampling_term: λ2·KL(q ‖ p[g]), the part due to particles that do not match the duals.
        gradient_evaluations: The check's own work, which the optimizer does not count.
    """

    gap: float
    prediction_error: float
    loss_term: float
    sampling_term: float
    gap_standard_error: float
    loss_term_standard_error: float
    sampling_term_standard_error: float
    gradient_evaluations: float

    @staticmethod
    def of(
        *, loss_term: Estimate, sampling_term: Estimate, prediction_error: float, work: float
    ) -> "Certificate":
        gap = loss_term.plus(sampling_term)
        return Certificate(
            gap=gap.value,
            prediction_error=prediction_error,
            loss_term=loss_term.value,
            sampling_term=sampling_term.value,
            gap_standard_error=gap.standard_error,
            loss_term_standard_error=loss_term.standard_error,
            sampling_term_standard_error=sampling_term.standard_error,
            gradient_evaluations=work,
        )


class Bound(NamedTuple):
    """On the predictions' root mean square `error`. The `work` is in single-particle gradients."""

    error: float = math.inf
    work: float = 0.0


class Witness(Protocol):
    """A second opinion on a run's predictions, which does not rest on the gap."""

    @property
    def shares(self) -> Tensor:
        """The rows' sample weights, `[n, 1]`, with a mean of 1."""

    def bound(self, predictions: Tensor) -> Bound: ...
