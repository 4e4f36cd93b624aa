"""The moving particles of transport, and an epoch of their motion.

Weights give M degrees of freedom, and positions give M·p. So transport fits problems that are too
stiff for re-weighting, and travels faster on the others.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.base import Epoch
from torch_psdca.solvers.bounded import monitor
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.duals.base import require_finite_duals
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.transport import dynamics, metric
from torch_psdca.solvers.bounded.transport.dynamics import Motion
from torch_psdca.solvers.state import Info, State
from torch_psdca.solvers.stopping import Drift

REBUILD = 3  # The growth of the run between builds of the metric. More spends less on them.
FIRST_RANK, RANK_GROWTH = 64, 4  # With each step. More spends more on a metric that soon dates.
PROBE_STEP = 0.02  # Measures the stiffness before any step is known. Less is lost in rounding.
HOT = 1.2  # The mean v², over its right value, that shortens the steps.
PROBED = 32  # Particles whose own curvature is measured.


class Moved(NamedTuple):
    """The result of an epoch's motion.

    Attributes:
        work: Single-particle gradients on all rows.
        level: Whether the energy has changed by less than its noise.
        hot: Whether the steps were too long.
        shift: With `variance`, what the `drift` measures.
    """

    motion: Motion
    duals: Tensor
    info: Info
    work: float
    level: bool
    hot: bool
    drift: Drift | None
    shift: float
    variance: float


def begin(epoch: Epoch, state: State) -> Motion:
    """With particles drawn from the state's, or from the prior if it has none."""
    problem, ranks, zeros = epoch.problem, epoch.ranks, torch.zeros_like(state.duals)
    share, feature_map = ranks.share(epoch.count), problem.feature_map
    draws = feature_map.inputs.new_empty(2, share.stop - share.start, feature_map.width)
    positions, velocity = draws.normal_(
        0, problem.prior_std, generator=ranks.own_stream(epoch.generator)
    )
    motion = Motion(epoch.count, positions, velocity, zeros, torch.ones_like(velocity[0]), zeros)
    if not state.active:
        return motion
    parents = ranks.own(state.weights.select(epoch.count, epoch.generator))
    motion = motion._replace(positions=ranks.gather(state.positions, state.active)[parents])
    return motion._replace(stiffness=_stiffness(epoch, motion, state.duals, PROBE_STEP))


def selected(epoch: Epoch, motion: Motion, parents: Tensor) -> Motion:
    ranks = epoch.ranks
    (parents,) = ranks.broadcast(parents)
    positions, velocity = (
        ranks.gather(values, motion.size).index_select(0, ranks.own(parents))
        for values in (motion.positions, motion.velocity)
    )
    return motion._replace(size=len(parents), positions=positions, velocity=velocity)


def move(epoch: Epoch, motion: Motion, duals: Tensor, length: int, drift: Drift | None) -> Moved:
    """Take `length` steps. The gap is that of these `duals`, which were not fitted to them."""
    problem, ranks = epoch.problem, epoch.ranks
    if motion.size != epoch.count:
        motion = selected(
            epoch,
            motion,
            Weights.equal(motion.size, problem.device).select(epoch.count, epoch.generator),
        )
    if motion.metric is None or motion.steps >= motion.expiry:
        motion = _rebuilt(epoch, motion)
    assert motion.metric is not None
    steps = motion.metric.steps.minimum(epoch.tuning.pace * metric.ANGLE * motion.stiffness.rsqrt())
    generator, curvature = ranks.own_stream(epoch.generator, 1), motion.metric.roots.square()
    course = dynamics.advance(problem, ranks, motion, duals, steps, length, epoch.lr, generator)
    motion, equal = course.motion, Weights.equal(motion.size, problem.device)
    problem.keep(Cloud(motion.positions, course.features))
    features = ranks.pooled(course.features, motion.size)
    squares = torch.stack([motion.positions.square().sum(), motion.velocity.square().sum()])
    drift = drift and drift.after(course.total, course.squares, length)
    measures = [
        *monitor.measure(problem, features, equal, duals),
        *ranks.sum(squares.double()) / motion.size,
        length * steps.min().double(),
        *(duals.new_zeros(2) if drift is None else drift.measure(curvature)),
    ]
    agreed, duals = ranks.broadcast(torch.stack(measures), course.duals)
    gap, noise, floor, loss, norms, heat, time, shift, variance = agreed.tolist()
    require_finite_duals(gap + norms)

    energy = (loss + problem.lambda1 * norms) / problem.lambda2
    fall, margin = motion.energy - energy, math.sqrt(len(steps) / motion.size)
    heat /= len(steps) * problem.prior_std**2
    # Heat is sound where it comes from a fall in energy. The second term is its own noise.
    hot = heat > HOT + 4 * (motion.size * len(steps)) ** -0.5 and fall < margin
    motion = motion._replace(
        stiffness=_stiffness(epoch, motion, duals, steps),
        metric=None if hot else motion.metric,
        steps=motion.steps + length,
        pace=motion.pace * epoch.tuning.slowing if hot else motion.pace,
        energy=energy,
    )
    info = Info(monitor.sound(gap), floor, noise, renewal=time, resolution=floor)
    work = (length + 0.5) * motion.size + 2 * min(motion.size, PROBED)
    return Moved(motion, duals, info, work, abs(fall) < margin, hot, drift, shift, variance)


def _rebuilt(epoch: Epoch, motion: Motion) -> Motion:
    problem, ranks, like = epoch.problem, epoch.ranks, motion.positions
    positions, equal = ranks.gather(like, motion.size), Weights.equal(motion.size, like.device)
    predictions = ranks.pooled(problem.cloud(like).features, motion.size).combine(equal.values)
    pace = motion.pace if motion.metric is None else min(motion.pace / epoch.tuning.slowing**0.5, 1)
    rank = min(FIRST_RANK + RANK_GROWTH * motion.steps, epoch.tuning.most_rank)
    generator = ranks.own_stream(epoch.generator, 2)
    built = ranks.on_first(
        lambda: metric.build_metric(
            problem,
            positions,
            predictions,
            stiffness=motion.stiffness,
            pace=epoch.tuning.pace * pace,
            most_rank=rank,
            generator=generator,
        ),
        problem.device,
    )
    return motion._replace(metric=built, expiry=REBUILD * max(motion.steps, 4), pace=pace)


def _stiffness(epoch: Epoch, motion: Motion, duals: Tensor, steps: Tensor | float) -> Tensor:
    potential = Potential(epoch.problem, duals)
    probed = _own_stiffness(potential, motion.positions, steps * motion.velocity)
    change, travel = epoch.ranks.sum(probed)
    stiffness: Tensor = 1 + (change / travel).sqrt().nan_to_num(0, 0)
    return stiffness


def _own_stiffness(potential: Potential, positions: Tensor, velocity: Tensor) -> Tensor:
    """Σ (Δ∇Φ)² and Σ (Δθ)² over a few particles' next step, `[2, p]`, in the prior's units."""
    stride = math.ceil(len(positions) / PROBED)
    here, shift = positions[::stride], velocity[::stride]
    before, after = potential.data_gradient(torch.cat([here, here + shift]))[1].chunk(2)
    change = potential.prior_std**2 * (after - before)
    return torch.stack([change.square().sum(0), shift.square().sum(0)])
