"""The three states of a run that starts on mini-batches."""

from dataclasses import dataclass, replace

from torch_psdca.core.records import ByParticle, Float64
from torch_psdca.solvers.state import PhaseState, Start


@dataclass(frozen=True, kw_only=True)
class BeforeBatches(Start):
    """The run will lower λ1 while held-out rows gain by it. It stays within these two."""

    least_lambda1: float
    most_lambda1: float


@dataclass(frozen=True, kw_only=True)
class Batching(PhaseState):
    """The model is the `best` epoch's mean, and the run's λ1 is that epoch's.

    Attributes:
        chain: The positions that the last epoch ended on. The next goes on from them, at `lambda1`.
        cooling: The factor on `lambda1` from one epoch to the next.
        directions: So many of the leading ones are trained. The others' weights are 0.
        step_size: That of the next epoch.
        epochs: Those that have lengthened the next one.
        idle_epochs: How many in a row have gained too little. A slowed one counts in proportion.
        excess: How far the model's held-out loss lies above the lowest so far.
        loss: The model's, on some of the training rows.
        held_out_error: `[K]`. Nine in ten of the model's errors on held-out rows are smaller.
    """

    name = "batches"

    best: ByParticle
    best_lambda1: float
    chain: ByParticle
    lambda1: float
    least_lambda1: float
    cooling: float
    directions: int
    step_size: float
    epochs: int = 0
    idle_epochs: float = 0.0
    excess: float = 0.0
    loss: float = 0.0
    held_out_error: Float64 | None = None

    def for_new_inputs(self) -> "Batching":
        """Such as a backbone gives after each pass. While they change, epochs stay short."""
        return replace(self, epochs=min(self.epochs, 1), idle_epochs=0.0, excess=0.0)


@dataclass(frozen=True, kw_only=True)
class Solved(PhaseState):
    """The model's output weights are exact on all rows.

    Attributes:
        batching: As it stood. Unless it `is_over`, a budget ended it, and the next step goes on.
        held_out_error: As for `Batching`, before those rows came back.
        loss: The model's, on all rows.
    """

    name = "solved"

    batching: Batching
    is_over: bool
    held_out_error: Float64 | None
    loss: float
