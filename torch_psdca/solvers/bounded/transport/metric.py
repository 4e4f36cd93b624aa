"""Chooses the transport's step in each direction, and the preconditioner that goes with it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.randomness import normal
from torch_psdca.core.records import ByRow, Working
from torch_psdca.core.sizes import Proportional
from torch_psdca.losses.hessian import MIN_CURVATURE
from torch_psdca.solvers.bounded.feature_maps import Chunked, ClosedForm, unchunked
from torch_psdca.solvers.bounded.problem import BoundedProblem
from torch_psdca.solvers.bounded.transport.nystrom import Nystrom, factorise
from torch_psdca.solvers.bounded.transport.tangent import TangentKernel

# A step turns a particle's stiffest motion by this angle. More risks one that was not foreseen.
ANGLE = 0.9
# How far a step moves w·x, by the cube root of the ridge. More adds noise.
REACH = Proportional(0.9, most=0.5)
# The share of δ that g takes in a step, by the ridge. More is sooner, and noisier.
GAIN = Proportional(7.0, least=0.03, most=0.8)
# The particles that the kernel is taken on, by its rank over their width. Fewer miss directions,
# and the motion heats up.
SAMPLED = Proportional(8, least=64, most=512)
BLUR = 0.3  # They are shifted by this share of their thermal spread, towards where they will be.
SAFETY = 2.0  # A factor on the kernel, which changes between builds. More reacts more slowly.
MOST_REST = (
    4.0  # The most ρ. More keeps longer steps where the rank falls short, but the duals lag.
)


class Metric(NamedTuple):
    """`steps`, `[p]`, are the longest that `inverse` allows.

    Attributes:
        roots: √ℓ″, `[n, 1]`. `inverse` acts on rows that are scaled by it.
        gain: The share of δ that g takes in a step.
    """

    steps: Working
    roots: ByRow
    inverse: Nystrom
    gain: float

    def solve(self, residuals: Tensor) -> Tensor:
        """(ρ·I + ℓ″·K̃)⁻¹ times these, `[n, K]`."""
        return self.roots * self.inverse.solve(residuals / self.roots)


def build_metric(
    problem: BoundedProblem,
    positions: Tensor,
    predictions: Tensor,
    *,
    stiffness: Tensor,
    pace: float,
    most_rank: int,
    generator: torch.Generator,
) -> Metric:
    """For these moving particles. `pace`, up to 1, shortens all steps."""
    feature_map = unchunked(problem.feature_map)
    assert isinstance(feature_map, ClosedForm), "only built-in neurons travel"
    std = problem.prior_std
    curvature = problem.loss.curvature(predictions).amax(1, keepdim=True)
    curvature = curvature.maximum(curvature.mean()).clamp(min=MIN_CURVATURE)

    # The kernel is linear in a step. What it misses is noise in f, which a small ridge amplifies.
    ridge = 1 / (problem.coupling * problem.scale**2 * float(curvature.mean()))
    spreads = torch.linalg.vector_norm(feature_map.inputs, dim=0) * (std / math.sqrt(problem.rows))
    spreads = torch.nn.functional.pad(spreads, (0, feature_map.tail_width), value=std)
    within_reach = REACH.of(ridge ** (1 / 3)) * (spreads * spreads.sum()).rsqrt()
    steps = pace * within_reach.minimum(stable_steps(stiffness))

    rank = min(problem.rows, most_rank, max(1, positions.numel() // 2))
    count = SAMPLED.count(rank / len(steps))
    if isinstance(problem.feature_map, Chunked):
        rank = min(rank, problem.feature_map.columns)
        count = min(count, problem.feature_map.columns)
    sampled = positions[torch.arange(count, device=positions.device) * len(positions) // count]
    sampled.addcmul_(normal(sampled.shape, sampled, generator), stiffness.rsqrt(), value=BLUR * std)

    roots = curvature.sqrt()
    row_weights = (math.sqrt(SAFETY * problem.coupling) * std * roots[:, 0]).to(positions.dtype)
    kernel = TangentKernel(feature_map, sampled, steps, row_weights)
    factor, rest = factorise(kernel, rank, generator)
    # The kernel grows with the square of the steps, so shorter ones leave less of it out.
    shortening = math.sqrt(MOST_REST / max(rest, MOST_REST))
    inverse = Nystrom.of(shortening * factor, rest=max(1, shortening**2 * rest))
    return Metric(steps=shortening * steps, roots=roots, inverse=inverse, gain=GAIN.of(ridge))


def stable_steps(stiffness: Tensor) -> Tensor:
    """The longest steps that a particle's own curvature allows."""
    return ANGLE * stiffness.rsqrt()
