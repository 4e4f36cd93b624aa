"""What training reports."""

from dataclasses import asdict, dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Record:
    """One epoch's values, as `docs/reference/tensorboard.md` describes them.

    The validation scores are None without held-out rows, and the accuracy also without labels.
    Only bounded neurons have a `dual_rise` and an `acceptance_rate`.
    """

    epoch: int
    phase: str
    duality_gap: float
    gap_floor: float
    loss: float
    dual_rise: float | None = None
    effective_sample_size: float
    active_particles: int
    acceptance_rate: float | None = None
    gradient_evaluations: float
    validation_loss: float | None = None
    validation_accuracy: float | None = None

    def scalars(self) -> dict[str, float]:
        """Those that go to TensorBoard, by their tags."""
        measured = {name: value for name, value in asdict(self).items() if value is not None}
        del measured["epoch"], measured["phase"]
        return measured


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """`epochs` and `history` cover this call of `fit`. `gap` is the last epoch's.

    It has `converged` if the `reason` is a rule of the run's own, and not a budget.
    """

    converged: bool
    reason: str
    epochs: int
    gap: float
    history: list[Record] = field(repr=False)


class PathPoint(NamedTuple):
    """One setting on a path. The work is this point's own."""

    lambda1: float
    lambda2: float
    validation_loss: float
    gradient_evaluations: float


class PathResult(NamedTuple):
    best: PathPoint
    points: list[PathPoint]
