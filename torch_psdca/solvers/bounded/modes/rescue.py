"""Weighs a mode that the particles have lost, and brings them back to it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.duals.newton_system import NewtonSystem
from torch_psdca.solvers.bounded.modes.search import Finding
from torch_psdca.solvers.problem import Problem

BORN = 0.02  # The share of the particles. Later epochs correct it either way.
CG_STEPS = 10  # Fewer disturb the modes' shapes, and more fit the particles' noise.


class Rescue(NamedTuple):
    """The mode would draw level with the others where g has made this `change`.

    `gain` is the gap that the change stands for. A deep mode that needs little mass gains little.
    """

    finding: Finding
    change: Tensor
    gain: float

    @staticmethod
    def of(problem: Problem, old: Cloud, weights: Weights, finding: Finding) -> "Rescue":
        """By a Newton step for the mode's pull on the predictions, which hardly bends any mode."""
        equal = Weights.equal(len(finding.cloud.positions), problem.device)
        system = NewtonSystem(problem, old.features, weights, problem.loss)
        pull = finding.cloud.features.combine(equal.values) - system.predictions
        direction = system.response(pull, CG_STEPS)
        size = system.root.solve(direction).norm()
        rise = problem.coupling * (direction * pull).sum()
        # At most the change that giving the mode all the mass would make.
        length = (
            (finding.excess / rise).minimum(system.root.transposed(pull).norm() / size).nan_to_num()
        )
        return Rescue(finding, length * direction, float(length * size) ** 2 / (2 * problem.rows))

    def positions(self, old: Tensor, energy: Tensor, generator: torch.Generator) -> Tensor:
        """With those of the highest `energy` U born again in the mode."""
        born, worst = self.finding.cloud.positions, energy.topk(math.ceil(BORN * len(old))).indices
        parents = Weights.equal(len(born), generator.device).select(len(worst), generator)
        return old.index_copy(0, worst, born[parents])
