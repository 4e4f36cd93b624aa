"""The state of a run with solved output weights, and what its phases have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch_psdca.core.records import ByRow
from torch_psdca.solvers.base import Epoch
from torch_psdca.solvers.solved.dynamics import Particles
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.tuning import SolvedTuning
from torch_psdca.solvers.state import Info, PhaseState, Start, State
from torch_psdca.solvers.stopping import Drift


@dataclass(frozen=True, kw_only=True)
class SolvedInfo(Info):
    """`response` is how far the particles' motion makes a prediction follow its own target."""

    response: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SolvedEpoch(Epoch):
    problem: SolvedProblem
    tuning: SolvedTuning


@dataclass(frozen=True, kw_only=True)
class Moving(PhaseState, ABC):
    """A phase in which `particles` take Langevin steps.

    Attributes:
        snapshots: The predictions of each that the model holds, `[snapshots, n, K]`, newest first.
        iterations: Of conjugate gradients, for the next steps.
    """

    particles: Particles
    snapshots: ByRow
    drift: Drift
    iterations: int

    @abstractmethod
    def step(self, epoch: SolvedEpoch, state: "SolvedState") -> "SolvedState":
        """One epoch, from the state that holds this phase."""


@dataclass(frozen=True, kw_only=True)
class SolvedState(State):
    info: SolvedInfo = SolvedInfo()
    phase_state: Start | Moving = field(default_factory=Start)

    @property
    def moving(self) -> Moving:
        assert isinstance(self.phase_state, Moving), "the run has not started"
        return self.phase_state
