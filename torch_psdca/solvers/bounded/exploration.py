"""Tells when the particles cannot explore their space, so that no check of the gap can be believed.

Along a direction in which w·x spreads over s ≫ 1, a neuron is a step, and has no gradient. It
responds to the other inputs only in a slab that holds about 1/s of the prior. The optimum may lie
in that slab, and neither the moves nor chains annealed from the prior will find it.
"""

import math

import torch
from torch import Tensor

from torch_psdca.core.randomness import fixed_stream, normal
from torch_psdca.solvers.bounded.feature_maps import Autograd, unchunked
from torch_psdca.solvers.bounded.problem import BoundedProblem

RESPONSIVE = 8.0  # A spread of w·x that a few chains still cross.
# The slabs may hold so many times less of the prior than at that spread. More risks a missed mode.
RAREST = 4.0
ORDINARY = 0.98  # The share of the rows that counts. A neuron can fit the others by its sign alone.


def steepest_column(problem: BoundedProblem, inputs: Tensor, rows_seen: int = 512) -> int | None:
    """The column of `inputs` that most keeps the particles from exploring, if they cannot."""
    rows = problem.prior_std * inputs[:: math.ceil(len(inputs) / rows_seen)].double()
    rows = torch.nn.functional.pad(rows, (0, 1), value=problem.prior_std)  # For the bias.
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    longest = float(norms.quantile(ORDINARY, interpolation="lower"))
    if longest <= 2 * RESPONSIVE:
        return None
    rows = rows * (longest / norms).clamp(max=1)
    spreads = torch.linalg.svdvals(rows) / math.sqrt(len(rows))
    log_rarity = (spreads / RESPONSIVE).clamp(min=1).log().sum()
    if log_rarity < math.log(RAREST) or _rescales_its_inputs(problem):
        return None
    return int(rows[:, :-1].square().sum(0).argmax())


def _rescales_its_inputs(problem: BoundedProblem, sample_size: int = 64) -> bool:
    """Whether a user's neuron scales them down itself. Then smaller particles quieten it."""
    feature_map = unchunked(problem.feature_map)
    if not isinstance(feature_map, Autograd) or feature_map.neuron.closed_form:
        return False
    feature_map = feature_map.on_rows(slice(None, None, math.ceil(problem.rows / sample_size)))
    generator = fixed_stream(problem.device)
    draws = problem.prior_std * normal((sample_size, feature_map.width), problem.like, generator)
    wide = feature_map.features(draws).dense().var(0).mean()
    narrow = feature_map.features(draws / (3 * RESPONSIVE)).dense().var(0).mean()
    return bool(narrow < wide / 2)
