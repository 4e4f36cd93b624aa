"""When to search for a lost mode, and what a search concludes."""

from typing import NamedTuple

import torch

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.modes.annealing import Annealer
from torch_psdca.solvers.bounded.modes.rescue import Rescue
from torch_psdca.solvers.bounded.modes.search import search
from torch_psdca.solvers.problem import Problem

# These follow the particle count, so that the searches stay a fixed share of a fit's work.
PARTICLES_PER_CHAIN = 16  # Fewer find a mode with a smaller basin.
FEWEST_CHAINS, MOST_MEASURED = 8, 32
KEPT_SAMPLE = 0.6  # In a stage of annealing. More finds a mode that appears late, in more stages.
CLEAR_FOR = 0.5  # Of the epochs so far. Less notices a new fault sooner, in a loop that goes on.
DEEP = 5.0  # Margins. A mode so deep is lost whatever it gains. Less rescues needless ones.
UNSEEN_NATS = 10.0  # Errors in masses that a search lets pass acted like up to 9, by quadrature.
OVERDUE = 100  # Epochs between searches in a run that never levels off.


class Verdict(NamedTuple):
    """Whether the last search found a `lost` mode, or else the last epoch that it vouches for."""

    lost: bool = False
    clear_until: int = 0

    def due(self, epoch: int, level: bool) -> bool:
        return epoch > self.clear_until and (level or epoch % OVERDUE == 0)

    def outdated(self) -> "Verdict":
        return Verdict(self.lost)

    @staticmethod
    def at(epoch: int, lost: bool) -> "Verdict":
        return Verdict(lost, 0 if lost else int((1 + CLEAR_FOR) * epoch))


def unseen_error(problem: Problem) -> float:
    """How far off the predictions can be through errors in the modes' masses that no search finds.

    Only weights that follow p[g] all the way from the prior give each mode its right mass. Other
    particles can be off by some nats for good, since the duals shift to make up for it: by about
    λ2/R for each nat. The predictions then shift by that over ℓ″.
    """
    loss = problem.loss
    sharpest = loss.targets if loss.real else torch.zeros_like(loss.targets)
    curvature = loss.curvature(sharpest).mean()
    return float(UNSEEN_NATS * problem.lambda2 / (problem.feature_map.scale * curvature))


def lost_mode(
    annealer: Annealer, cloud: Cloud, weights: Weights, particles: int, floor: float, noise: float
) -> Rescue | None:
    """Compare the cloud with the best among its own particles and fresh chains from the prior.

    `floor` is the Monte Carlo floor, and `noise` what it would be for independent particles.
    """
    chains = particles // PARTICLES_PER_CHAIN
    fresh, _, _ = annealer.anneal(max(FEWEST_CHAINS, chains), KEPT_SAMPLE)
    measured = min(max(FEWEST_CHAINS, chains // 2), MOST_MEASURED)
    finding = search(annealer, cloud, weights, fresh, measured)
    if not finding.excess > finding.margin:
        return None
    # Under the floor, the mode is not what limits the model, unless no noise could be so deep.
    deep = finding.excess > max(DEEP * finding.margin, noise / annealer.problem.lambda2)
    rescue = Rescue.of(annealer.problem, cloud, weights, finding)
    return rescue if deep or rescue.gain > floor else None
