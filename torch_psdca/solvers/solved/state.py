"""The state of a run with solved output weights, and what its phases have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch_psdca.core.records import ByRow
from torch_psdca.solvers.base import Epoch
from torch_psdca.solvers.solved.batches.state import Batching, Solved
from torch_psdca.solvers.solved.dynamics import Particles
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.ridge import FIRST_JITTER
from torch_psdca.solvers.solved.tuning import SolvedTuning
from torch_psdca.solvers.state import Info, PhaseState, Start, State
from torch_psdca.solvers.stopping import Drift


@dataclass(frozen=True, kw_only=True)
class SolvedInfo(Info):
    """What an epoch measured besides.

    Attributes:
        response: How far the particles' motion makes a prediction follow its own target.
        held_out_loss: The model's, in a phase that holds out rows.
    """

    response: float = 0.0
    held_out_loss: float | None = None

    def further_scalars(self) -> dict[str, float]:
        return {} if self.held_out_loss is None else {"validation_loss": self.held_out_loss}


@dataclass(frozen=True, kw_only=True)
class SolvedEpoch(Epoch):
    problem: SolvedProblem
    tuning: SolvedTuning


@dataclass(frozen=True, kw_only=True)
class Moving(PhaseState, ABC):
    """A phase in which `particles` take Langevin steps.

    Attributes:
        snapshots: The predictions of each that the model holds, `[snapshots, n, K]`, newest first.
        iterations: Of conjugate gradients, for the next steps, with this `jitter` in their factor.
    """

    particles: Particles
    snapshots: ByRow
    drift: Drift
    iterations: int
    jitter: float = FIRST_JITTER

    @abstractmethod
    def step(self, epoch: SolvedEpoch, state: "SolvedState") -> "SolvedState":
        """One epoch, from the state that holds this phase."""


@dataclass(frozen=True, kw_only=True)
class SolvedState(State):
    info: SolvedInfo = SolvedInfo()
    phase_state: Start | Batching | Solved | Moving = field(default_factory=Start)

    @property
    def chosen_lambdas(self) -> tuple[float, float] | None:
        return self.lambdas if isinstance(self.phase_state, (Batching, Solved)) else None

    @property
    def batching(self) -> Batching:
        assert isinstance(self.phase_state, Batching), "the run is in another phase"
        return self.phase_state

    @property
    def moving(self) -> Moving:
        assert isinstance(self.phase_state, Moving), "the run has not started"
        return self.phase_state
