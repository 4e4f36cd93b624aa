"""When to search for a lost mode, what a search concludes, and what it cannot see."""

from dataclasses import dataclass

import torch

from torch_psdca.core.sizes import Proportional
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.modes.annealing import Annealer
from torch_psdca.solvers.bounded.modes.rescue import Rescue
from torch_psdca.solvers.bounded.modes.search import MEASURED_CHAINS, search
from torch_psdca.solvers.bounded.problem import BoundedProblem, Cloud

# Fresh chains follow the number of particles, so that searches stay a fixed share of a fit's work.
# More find a mode with a smaller basin.
FRESH_CHAINS = Proportional(1 / 16, least=8)
# A mode that is so many margins deep is lost, whatever it gains. Less rescues needless ones.
DEEP = 5.0
# The errors in the masses that a search let pass acted like up to 9 nats, against quadrature.
UNSEEN_NATS = 10.0


@dataclass(frozen=True)
class Verdict:
    """Whether the last search found a `lost` mode, or else the last epoch that it vouches for."""

    lost: bool = False
    clear_until: int = 0

    # A search vouches for this share of the epochs so far. Less notices a new fault sooner.
    clear_for = 0.5
    overdue = 100  # A run that is never calm is searched every so many epochs.

    @classmethod
    def at(cls, epoch: int, lost: bool) -> "Verdict":
        return cls(lost=True) if lost else cls(clear_until=int((1 + cls.clear_for) * epoch))

    def vouches_for(self, epoch: int) -> bool:
        return epoch <= self.clear_until

    def is_due(self, epoch: int, is_calm: bool) -> bool:
        """Whether it is time for another search."""
        return not self.vouches_for(epoch) and (is_calm or epoch % self.overdue == 0)

    def outdated(self) -> "Verdict":
        return Verdict(lost=self.lost)


def lost_mode(
    annealer: Annealer,
    cloud: Cloud,
    weights: Weights,
    *,
    particles: int,
    least_gain: float,
    noise_in_nats: float,
) -> Rescue | None:
    """Compare the cloud with the best among its own particles and fresh chains from the prior."""
    fresh = annealer.anneal(FRESH_CHAINS.count(particles)).cloud
    finding = search(annealer, cloud, weights, fresh, MEASURED_CHAINS.count(particles))
    if not finding.is_beyond_margin:
        return None
    rescue = Rescue.of(annealer.problem, cloud, weights, finding)
    # Under that gain, the mode is not what limits the model, unless no noise could be so deep.
    is_deep = finding.excess > max(DEEP * finding.margin, noise_in_nats)
    return rescue if is_deep or rescue.gain > least_gain else None


def unseen_error(problem: BoundedProblem) -> float:
    """How far off the predictions can be through errors in the modes' masses that no search finds.

    Only weights that follow p[g] all the way from the prior give each mode its right mass. Other
    particles can be off by some nats for good, since the duals shift to make up for it: by about
    λ2/R for each nat. The predictions then shift by that over ℓ″.
    """
    loss = problem.loss
    sharpest = loss.targets if loss.real else torch.zeros_like(loss.targets)
    curvature = loss.curvature(sharpest).mean()
    return float(UNSEEN_NATS * problem.lambda2 / (problem.scale * curvature))
