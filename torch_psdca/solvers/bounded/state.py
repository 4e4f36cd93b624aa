"""The state of a run with bounded neurons, and what its phases have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.base import Epoch
from torch_psdca.solvers.bounded import sharded
from torch_psdca.solvers.bounded.duals.base import DualUpdate
from torch_psdca.solvers.bounded.modes.watch import Verdict
from torch_psdca.solvers.bounded.moves.base import Sampler
from torch_psdca.solvers.bounded.problem import BoundedProblem
from torch_psdca.solvers.bounded.transitions import Event
from torch_psdca.solvers.bounded.tuning import BoundedTuning
from torch_psdca.solvers.state import Info, PhaseState, Start, State


@dataclass(frozen=True, kw_only=True)
class BoundedInfo(Info):
    """`floor` is one of the two floors here: the one that applies to the phase.

    Attributes:
        independent_floor: That which the moving particles would have if they were independent.
        fitted_floor: That which is left once they are fitted together.
        rise: That of the dual, in the epoch's re-weighting.
    """

    independent_floor: float = 0.0
    fitted_floor: float = 0.0
    rise: float = 0.0

    def noise_in_nats(self, lambda2: float) -> float:
        """Of the moving particles, if they were independent."""
        return self.independent_floor / lambda2

    def further_scalars(self) -> dict[str, float]:
        return {"dual_rise": self.rise, "acceptance_rate": self.acceptance}


@dataclass(frozen=True, kw_only=True)
class Method:
    """The two stages of a re-weighting epoch, and what happens around them.

    Attributes:
        carries_weights: Whether the weights last into the next epoch. Algorithm 2 drops them.
        calibrates: Whether a fit ends on weights that cancel the particles' noise.
        may_travel: Whether the phases of transport are open to the run.
        rescues: Whether it searches for lost modes by itself, and brings them back. Otherwise it
            only reports them, and only when a fit is about to stop.
    """

    sampler: Sampler
    dual_update: DualUpdate
    carries_weights: bool
    calibrates: bool
    may_travel: bool
    rescues: bool


@dataclass(frozen=True, kw_only=True)
class BoundedEpoch(Epoch):
    problem: BoundedProblem
    method: Method
    tuning: BoundedTuning

    def features(self, state: State) -> FeatureSet:
        """Those of the model's particles on all ranks."""
        own = self.problem.cloud(state.positions).features
        return sharded.of_all_ranks(self.ranks, own, state.active)

    def predictions(self, state: State) -> Tensor:
        return self.features(state).combine(state.weights.values)


@dataclass(frozen=True, kw_only=True)
class Running(PhaseState, ABC):
    """A phase that runs epochs. Its methods take the state that holds it."""

    @classmethod
    @abstractmethod
    def enter(cls, epoch: BoundedEpoch, state: "BoundedState", event: Event) -> "BoundedState":
        """Take over from the state's phase, which may be this one."""

    @abstractmethod
    def step(self, epoch: BoundedEpoch, state: "BoundedState") -> "BoundedState":
        """One epoch, with its info."""

    def finish(self, epoch: BoundedEpoch, state: "BoundedState") -> "BoundedState":
        """The state to end a fit on."""
        return state

    @property
    def floors_of_noise(self) -> float:
        """A mode that is not very deep counts as lost only if it would gain more."""
        return 1.0

    @property
    def is_far_off(self) -> bool:
        """Whether it was entered as near the optimum, and has turned out not to be."""
        return False

    def best_duals(self, problem: BoundedProblem, state: "BoundedState") -> Tensor:
        """The best estimate of the optimal g."""
        return state.duals


@dataclass(frozen=True, kw_only=True)
class BoundedState(State):
    """`is_held` tells that the last step could not choose its phase, and had to re-weight."""

    info: BoundedInfo = BoundedInfo()
    phase_state: Start | Running = field(default_factory=Start)
    is_held: bool = False
    verdict: Verdict = field(default_factory=Verdict)

    @property
    def running(self) -> Running:
        assert isinstance(self.phase_state, Running), "the run has not started"
        return self.phase_state

    def with_history_of(self, later: Self) -> Self:
        return replace(super().with_history_of(later), verdict=later.verdict)
