"""A user's Langevin sampler as the first stage of an epoch."""

from dataclasses import dataclass
from itertools import islice

import torch

from torch_psdca.samplers.langevin import Langevin, Unadjusted
from torch_psdca.solvers.bounded.moves.base import Moved
from torch_psdca.solvers.bounded.moves.potential_sum import PotentialSum
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.problem import Cloud


@dataclass(frozen=True)
class Explicit:
    """A stage is the sampler's `steps`, at its own fixed step size."""

    langevin: Langevin
    least_renewal = 0.0  # A fixed step may leave the particles frozen.

    @property
    def name(self) -> str:
        return self.langevin.name

    @property
    def step_size(self) -> float:
        return self.langevin.step_size

    def move(
        self, potential: Potential, cloud: Cloud, step_size: float, generator: torch.Generator
    ) -> Moved:
        self._require_stable(potential)
        positions = cloud.positions
        acceptance = positions.new_zeros(())
        chain = self.langevin.chain(PotentialSum(potential), positions, generator)
        for step in islice(chain, self.langevin.steps):
            positions = step.positions
            acceptance += step.acceptance.mean()
        potential.work += len(positions) / 2  # Their features are still to be made.
        return Moved(positions, acceptance / self.langevin.steps)

    def adapt(self, step_size: float, acceptance: float) -> float:
        return self.step_size

    def _require_stable(self, potential: Potential) -> None:
        # The neurons are bounded, so far from the origin only the prior acts. Past this limit the
        # chain is sure to diverge, though it may take many epochs to overflow.
        limit = 2 * potential.prior_std**2
        if isinstance(self.langevin, Unadjusted) and self.step_size >= limit:
            raise RuntimeError(
                f"{type(self.langevin).__name__} diverges at step_size={self.step_size:g}. Lower "
                f"it to well under lambda2/lambda1 = {limit:g}"
            )
