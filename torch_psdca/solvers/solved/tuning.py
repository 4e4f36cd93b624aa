"""The settings of the solver that the benchmarks, the tests and the certificate change."""

from dataclasses import dataclass, field

from torch_psdca.network.sizing import MOST_SNAPSHOTS
from torch_psdca.solvers.solved.batches.schedule import Schedule


@dataclass(frozen=True)
class SolvedTuning:
    """Its defaults are what users get.

    Attributes:
        pace: A factor on the steps. Less has less bias, and takes more of them.
        snapshots: The most that the model pools. More move fewer particles, with more bias.
        drift: The most that a run on its plateau drifts, over the variance of its predictions.
        second_run_epochs: The most for the certificate's second run. More bound harder problems.
        batches: Those of the mini-batch phase.
    """

    pace: float = 1.0
    snapshots: int = MOST_SNAPSHOTS
    drift: float = 1.0
    second_run_epochs: int = 400
    batches: Schedule = field(default_factory=Schedule)
