"""Tells when the particles cannot explore their space, so that no check of the gap can be believed.

Along a direction in which w·x spreads over s ≫ 1, a neuron is a step, and has no gradient. It
responds to the other inputs only in a slab that holds about 1/s of the prior. The optimum may lie
in that slab, and neither the moves nor chains annealed from the prior will find it.
"""

import math

import torch
from torch import Tensor

from torch_psdca.core.randomness import normal
from torch_psdca.solvers.bounded.feature_maps import Autograd
from torch_psdca.solvers.bounded.feature_maps.chunked import unchunked
from torch_psdca.solvers.problem import Problem

RESPONSIVE = 8.0  # A spread of w·x that a few chains still cross.
RAREST = 4.0  # One over the slabs' share of the prior, relative to that. More risks a missed mode.
ROWS = 512  # More see a rarer kind of large row.
ORDINARY = 0.98  # Of the rows. A neuron can fit a few others by its sign alone.


def steepest_column(problem: Problem, inputs: Tensor) -> int | None:
    """The column of `inputs` that most keeps the particles from exploring, if they cannot."""
    rows = problem.prior_std * inputs[:: math.ceil(len(inputs) / ROWS)].double()
    rows = torch.nn.functional.pad(rows, (0, 1), value=problem.prior_std)
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    longest = float(norms.quantile(ORDINARY, interpolation="lower"))
    if longest <= RESPONSIVE * 2:
        return None
    rows = rows * (longest / norms).clamp(max=1)
    spreads = torch.linalg.svdvals(rows) / math.sqrt(len(rows))
    if (spreads / RESPONSIVE).clamp(min=1).log().sum() < math.log(RAREST) or _rescales(problem):
        return None
    return int(rows[:, :-1].square().sum(0).argmax())


def _rescales(problem: Problem) -> bool:
    """Whether a user's neuron scales its inputs down itself: then smaller particles quieten it."""
    feature_map = unchunked(problem.feature_map)
    if not isinstance(feature_map, Autograd) or feature_map.neuron.closed_form:
        return False
    feature_map = feature_map.on_rows(slice(None, None, math.ceil(problem.rows / 64)))
    generator = torch.Generator(feature_map.inputs.device).manual_seed(0)
    draws = problem.prior_std * normal((64, feature_map.width), feature_map.inputs, generator)
    wide, narrow = (
        feature_map.features(draws / by).dense().var(0).mean() for by in (1, 3 * RESPONSIVE)
    )
    return bool(narrow < wide / 2)
