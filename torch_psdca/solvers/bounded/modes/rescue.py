"""Weighs a mode that the particles have lost, and brings them back to it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.duals.newton_system import NewtonSystem
from torch_psdca.solvers.bounded.modes.search import Finding
from torch_psdca.solvers.bounded.problem import BoundedProblem, Cloud

BORN = 0.02  # The share of the particles that is born in the mode. Later epochs correct it.
# The iterations for the change of g. Fewer disturb the modes' shapes, and more fit their noise.
ITERATIONS = 10


class Rescue(NamedTuple):
    """The mode would draw level with the others where g has made this `change`.

    `gain` is the gap that the change stands for. A deep mode that needs little mass gains little.
    """

    finding: Finding
    change: Tensor
    gain: float

    @staticmethod
    def of(problem: BoundedProblem, old: Cloud, weights: Weights, finding: Finding) -> "Rescue":
        """By a Newton step for the mode's pull on the predictions, which hardly bends any mode."""
        equal = Weights.equal(len(finding.cloud.positions), problem.device)
        system = NewtonSystem(problem, old.features, weights, problem.loss)
        pull = finding.cloud.features.combine(equal.values) - system.predictions
        direction = system.response(pull, ITERATIONS)
        size = system.root.solve(direction).norm()
        rise_of_energy = problem.coupling * (direction * pull).sum()
        to_draw_level = finding.excess / rise_of_energy
        to_take_all_mass = system.root.transposed(pull).norm() / size
        length = to_draw_level.minimum(to_take_all_mass).nan_to_num()
        gain = float(length * size) ** 2 / (2 * problem.rows)
        return Rescue(finding=finding, change=length * direction, gain=gain)

    def positions(self, old: Tensor, energy: Tensor, generator: torch.Generator) -> Tensor:
        """With those of the highest `energy` U born again in the mode."""
        in_mode = self.finding.cloud.positions
        worst = energy.topk(math.ceil(BORN * len(old))).indices
        parents = Weights.equal(len(in_mode), generator.device).select(len(worst), generator)
        return old.index_copy(0, worst, in_mode[parents])
