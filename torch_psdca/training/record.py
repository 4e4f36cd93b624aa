"""What training reports."""

from typing import NamedTuple, Self


class _Scalars(NamedTuple):
    epoch: int
    duality_gap: float
    gap_floor: float
    loss: float
    dual_rise: float
    effective_sample_size: float
    active_particles: int
    acceptance_rate: float
    gradient_evaluations: float


class _Phased:
    """The phase stands beside the tuple, whose length is public."""

    phase = ""

    def in_phase(self, phase: str) -> Self:
        self.phase = phase
        return self


class Record(_Scalars, _Phased):
    """One epoch's values. All but `epoch` and `phase` go to TensorBoard, under these names."""


class _Scores(NamedTuple):
    epoch: int
    duality_gap: float
    gap_floor: float
    loss: float
    dual_rise: float
    effective_sample_size: float
    active_particles: int
    acceptance_rate: float
    gradient_evaluations: float
    validation_loss: float
    validation_accuracy: float | None


class Validated(_Scores, _Phased):
    """A `Record`, and the scores on `fit`'s held-out rows. The accuracy is None without labels."""


class FitResult(NamedTuple):
    """`epochs` and `history` cover this call of `fit`. `gap` is the last epoch's."""

    converged: bool
    epochs: int
    gap: float
    history: list[Record | Validated]

    def __repr__(self) -> str:
        return f"FitResult(converged={self.converged}, epochs={self.epochs}, gap={self.gap:.3g})"


class PathPoint(NamedTuple):
    """One setting on a path. The work is this point's own."""

    lambda1: float
    lambda2: float
    validation_loss: float
    gradient_evaluations: float


class PathResult(NamedTuple):
    best: PathPoint
    points: list[PathPoint]
