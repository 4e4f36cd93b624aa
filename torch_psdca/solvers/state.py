"""Everything that a run carries from one step to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torch_psdca.core.records import mapped
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.modes.watch import Verdict


class Info(NamedTuple):
    """What an epoch measured. The gap is that of duals which were not fitted to its particles.

    Attributes:
        noise: The Monte Carlo floor that the moving particles would have if they were independent.
        resolution: The floor that is left once they are fitted together.
        renewal: From 0 if the particles were frozen, to 1 if they are as new.
        rise: That of the dual, in the epoch's re-weighting.
        judged: Whether the phase has just ended a stretch, after which another may take over.
        level: Whether the predictions have stopped drifting.
        steady: Whether little is left to gain.
        response: How far the particles' motion makes a prediction follow its own target.
    """

    gap: float = 0.0
    floor: float = 0.0
    noise: float = 0.0
    acceptance: float = 1.0
    renewal: float = 0.0
    rise: float = 0.0
    judged: bool = False
    level: bool = False
    steady: bool = False
    resolution: float = 0.0
    response: float = 0.0


@dataclass(frozen=True)
class State:
    """A step returns a new state and never writes to an old one's tensors, so it cannot half fail.

    Attributes:
        positions: This rank's share of the model's active particles. Empty before the first epoch.
        weights: Those of all active particles.
        duals: g, float64, `[n, K]`.
        phase: The name of the phase, and `own` its record, which only it reads.
        held: Whether the last step could not choose its phase.
        epoch: The number of resamplings so far.
        lambdas: λ1 and λ2 at the last one.
        work: Gradient evaluations.
    """

    positions: Tensor
    weights: Weights
    duals: Tensor
    phase: str = "start"
    own: Any = None
    held: bool = False
    epoch: int = 0
    lambdas: tuple[float, float] = (0.0, 0.0)
    work: float = 0.0
    info: Info = field(default_factory=Info)
    verdict: Verdict = field(default_factory=Verdict)

    @staticmethod
    def initial(duals: Tensor) -> "State":
        return State(duals.new_empty(0, 0), Weights(duals.new_empty(0)), duals)

    @property
    def active(self) -> int:
        return len(self.weights)

    def map_particles(self, function: Callable[[Tensor], Tensor]) -> "State":
        """With `function` applied to each tensor that has a row for each of a rank's particles."""
        names = ("positions", "velocity") if self.active else ()
        return mapped(self, lambda name, values: function(values) if name in names else values)

    def to(self, like: Tensor) -> "State":
        """On `like`'s device, and but for what must be float64, in its dtype."""
        narrow = ("positions", "velocity", "stiffness", "steps", "basis", "force", "curvature")
        return mapped(self, lambda name, values: values.to(like if name in narrow else like.device))
