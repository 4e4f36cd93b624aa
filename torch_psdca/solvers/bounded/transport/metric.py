"""Chooses the transport's step in each direction, and the preconditioner that goes with it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.randomness import normal
from torch_psdca.solvers.bounded.feature_maps import ClosedForm
from torch_psdca.solvers.bounded.feature_maps.chunked import Chunked, unchunked
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.transport.nystrom import Nystrom, factorise, inverted
from torch_psdca.solvers.bounded.transport.tangent import TangentKernel
from torch_psdca.solvers.problem import Problem

ANGLE = 0.9  # A step's turn in a particle's stiffest motion. More risks one that was not foreseen.
REACH, MOST_REACH = 0.9, 0.5  # How far a step moves w·x, over ∛ridge and at most. More adds noise.
GAIN = 7.0  # δ's share, over the ridge. More is sooner, and noisier.
LEAST_GAIN, MOST_GAIN = 0.03, 0.8
SAFETY = 2.0  # On the kernel, which changes between builds. More reacts more slowly.
MOST_REST = 4.0  # Of ρ. More keeps longer steps where the rank falls short, but the duals lag.
COVER = 8  # The kernel's particles' parameters, over its rank. Fewer miss directions, and heat up.
FEWEST_SAMPLED, MOST_SAMPLED = 64, 512  # Those particles.
BLUR = 0.3  # Their shift, over their thermal spread.
PROBED = 32  # Particles whose own curvature is measured.
LEAST_CURVATURE = 1e-6  # Keeps the rows' scaling invertible where the loss is flat.


class Metric(NamedTuple):
    """`steps`, `[p]`, are the longest that `inverse` allows. It acts on rows scaled by `roots`."""

    steps: Tensor
    roots: Tensor
    inverse: Nystrom
    gain: float

    def solve(self, residuals: Tensor) -> Tensor:
        """(ρ·I + ℓ″·K̃)⁻¹ times these, `[n, K]`."""
        return self.roots * self.inverse.solve(residuals / self.roots)


def build_metric(
    problem: Problem,
    positions: Tensor,
    predictions: Tensor,
    stiffness: Tensor,
    pace: float,
    rank: int,
    generator: torch.Generator,
) -> Metric:
    """For these moving particles. `pace`, up to 1, shortens all steps."""
    feature_map, std = unchunked(problem.feature_map), problem.prior_std
    assert isinstance(feature_map, ClosedForm)
    curvature = problem.loss.curvature(predictions).amax(1, keepdim=True)
    curvature = curvature.maximum(curvature.mean()).clamp(min=LEAST_CURVATURE)

    # The kernel is linear in a step. What it misses is noise in f, which a small ridge amplifies.
    ridge = 1 / (problem.coupling * feature_map.scale**2 * float(curvature.mean()))
    reach = min(REACH * ridge ** (1 / 3), MOST_REACH)
    sizes = torch.linalg.vector_norm(feature_map.inputs, dim=0) * (std / math.sqrt(problem.rows))
    sizes = torch.nn.functional.pad(sizes, (0, feature_map.tail_width), value=std)
    steps = pace * (reach * (sizes * sizes.sum()).rsqrt()).minimum(ANGLE * stiffness.rsqrt())

    most = min(problem.rows, rank, max(1, positions.numel() // 2))
    count = min(max(COVER * most // len(steps), FEWEST_SAMPLED), MOST_SAMPLED)
    if isinstance(problem.feature_map, Chunked):
        most, count = (min(size, problem.feature_map.columns) for size in (most, count))
    # The kernel must also hold for where the particles will be, so it takes them a little moved.
    sampled = positions[torch.arange(count, device=positions.device) * len(positions) // count]
    sampled.addcmul_(normal(sampled.shape, sampled, generator), stiffness.rsqrt(), value=BLUR * std)
    roots = curvature.sqrt()
    factors = (math.sqrt(SAFETY * problem.coupling) * std * roots[:, 0]).to(positions.dtype)
    factor, rest = factorise(TangentKernel(feature_map, sampled, steps, factors), most, generator)
    shrink = math.sqrt(MOST_REST / max(rest, MOST_REST))
    inverse = inverted(shrink * factor, max(1, shrink**2 * rest))
    return Metric(shrink * steps, roots, inverse, min(max(GAIN * ridge, LEAST_GAIN), MOST_GAIN))


def own_stiffness(potential: Potential, positions: Tensor, velocity: Tensor) -> Tensor:
    """Σ (Δ∇Φ)² and Σ (Δθ)² over a few particles' next step, `[2, p]`, in the prior's units."""
    stride = math.ceil(len(positions) / PROBED)
    here, shift = positions[::stride], velocity[::stride]
    before, after = potential.data_gradient(torch.cat([here, here + shift]))[1].chunk(2)
    change = potential.prior_std**2 * (after - before)
    return torch.stack([change.square().sum(0), shift.square().sum(0)])
