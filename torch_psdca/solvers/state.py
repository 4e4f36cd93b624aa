"""What every run carries from one step to the next. Each family adds its own fields."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor

from torch_psdca.core.records import ByParticle, ByRow, Role, mapped
from torch_psdca.core.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Info:
    """What an epoch measured.

    Attributes:
        gap: The duality gap's first term, for duals that were not fitted to the epoch's particles.
        floor: What Monte Carlo noise alone would make the gap.
        acceptance: The share of the moves that were kept.
        renewal: From 0 if the particles were frozen, to 1 or more if they are as new.
        ends_stretch: Whether the phase has come to a point where another may take over.
        is_steady: Whether little is left to gain.
        has_plateaued: Whether the predictions have stopped drifting.
    """

    gap: float = 0.0
    floor: float = 0.0
    acceptance: float = 1.0
    renewal: float = 0.0
    ends_stretch: bool = False
    is_steady: bool = False
    has_plateaued: bool = False

    def in_new_phase(self) -> Self:
        """What the last phase concluded does not hold for the next."""
        return replace(self, ends_stretch=False, has_plateaued=False)

    def further_scalars(self) -> dict[str, float]:
        """The fields of an epoch's record that only this family measures."""
        return {}


@dataclass(frozen=True, kw_only=True)
class PhaseState:
    """The phase that a run is in, with what that phase alone needs to go on."""

    name: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class Start(PhaseState):
    """No solver has worked on the state's particles, if it has any."""

    name = "start"


@dataclass(frozen=True, kw_only=True)
class State:
    """A step returns a new state and never writes to an old one's tensors, so it cannot half fail.

    Attributes:
        positions: This rank's share of the model's active particles. Empty before the first epoch.
        weights: Those of all active particles.
        duals: g, `[n, K]`.
        epoch: The number of resamplings so far.
        lambdas: λ1 and λ2 at the last one.
        work: Gradient evaluations.
    """

    positions: ByParticle
    weights: Weights
    duals: ByRow
    info: Info = Info()
    phase_state: PhaseState = Start()
    epoch: int = 0
    lambdas: tuple[float, float] = (0.0, 0.0)
    work: float = 0.0

    @classmethod
    def without_particles(cls, duals: Tensor) -> Self:
        nothing = duals.new_empty(0, 0)
        return cls(positions=nothing, weights=Weights(nothing.flatten()), duals=duals)

    @property
    def active(self) -> int:
        """The number of particles that carry weight, on all ranks."""
        return len(self.weights)

    @property
    def phase(self) -> str:
        return self.phase_state.name

    @property
    def awaits_adoption(self) -> bool:
        """Whether it holds particles that `Solver.adopt` must take over before the next step."""
        return self.active > 0 and isinstance(self.phase_state, Start)

    @property
    def chosen_lambdas(self) -> tuple[float, float] | None:
        """The λ, if the run has chosen them itself."""
        return None

    def map_particles(self, function: Callable[[Tensor], Tensor]) -> Self:
        """With `function` applied to each tensor that has a row for each of a rank's particles."""
        if not self.active:
            return self
        return mapped(
            self, lambda role, values: function(values) if Role.BY_PARTICLE in role else values
        )

    def to(self, like: Tensor) -> Self:
        """On `like`'s device, and but for what must be float64, in its dtype."""
        return mapped(
            self, lambda role, values: values.to(like if Role.WORKING in role else like.device)
        )

    def with_history_of(self, later: Self) -> Self:
        """These particles and duals, with the counts and conclusions of a later state."""
        return replace(self, epoch=later.epoch, work=later.work, info=later.info)
