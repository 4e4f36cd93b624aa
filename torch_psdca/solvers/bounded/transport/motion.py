"""The moving particles of transport, and an epoch of their motion.

Weights give M degrees of freedom, and positions give M·p. So transport fits problems that are too
stiff for re-weighting, and travels faster on the others.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.sizes import Proportional
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded import monitor, sharded
from torch_psdca.solvers.bounded.duals.base import require_finite_duals
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.problem import Cloud
from torch_psdca.solvers.bounded.state import BoundedEpoch, BoundedInfo, BoundedState
from torch_psdca.solvers.bounded.transport import dynamics
from torch_psdca.solvers.bounded.transport.dynamics import Motion
from torch_psdca.solvers.bounded.transport.metric import Metric, build_metric, stable_steps
from torch_psdca.solvers.problem import require_sound
from torch_psdca.solvers.stopping import Drift

# A metric lasts until the run's steps reach this, by the steps at its build. More builds fewer.
EXPIRY = Proportional(3, least=12)
# A metric's rank starts at this, and grows with each step. More spends more on one that soon dates.
FIRST_RANK = 64
RANK_GROWTH = 4
PROBED = 32  # The stiffness is measured on so many particles.
PROBE_STEP = 0.02  # It is measured over this step before any is known. Less is lost in rounding.
HOT = 1.2  # The steps are shortened once the mean v² is so many times its right value.


class Moved(NamedTuple):
    """The result of an epoch's motion.

    Attributes:
        work: Single-particle gradients on all rows.
        is_level: Whether the energy has changed by less than its noise.
        is_hot: Whether the steps were too long.
        drift: With the epoch's samples. `shift` and `variance` are its `Movement`.
    """

    motion: Motion
    duals: Tensor
    info: BoundedInfo
    work: float
    is_level: bool
    is_hot: bool
    drift: Drift
    shift: float
    variance: float


def begin(epoch: BoundedEpoch, state: BoundedState, parents: Tensor | None = None) -> Motion:
    """With these of the state's particles, or with some drawn from them, or from the prior."""
    problem = epoch.problem
    ranks = epoch.ranks
    draws = problem.like.new_empty(2, ranks.own_count(epoch.moving), problem.feature_map.width)
    draws.normal_(0, problem.prior_std, generator=ranks.own_stream(epoch.generator))
    positions, velocity = draws
    zeros = torch.zeros_like(state.duals)
    motion = Motion(
        size=epoch.moving,
        positions=positions,
        velocity=velocity,
        trend=zeros,
        stiffness=torch.ones_like(velocity[0]),
        offset=zeros,
    )
    if not state.active:
        return motion
    if parents is None:
        parents = state.weights.select(epoch.moving, epoch.generator)
    positions = ranks.gather(state.positions, state.active)[ranks.own(parents)]
    motion = motion._replace(positions=positions)
    return motion._replace(stiffness=_stiffness(epoch, motion, state.duals, PROBE_STEP))


def selected(epoch: BoundedEpoch, motion: Motion, parents: Tensor) -> Motion:
    """With copies of these particles, which may be on any rank."""
    ranks = epoch.ranks
    (parents,) = ranks.broadcast(parents)
    own = ranks.own(parents)
    return motion._replace(
        size=len(parents),
        positions=ranks.gather(motion.positions, motion.size).index_select(0, own),
        velocity=ranks.gather(motion.velocity, motion.size).index_select(0, own),
    )


def move(
    epoch: BoundedEpoch,
    motion: Motion,
    duals: Tensor,
    count: int,
    drift: Drift,
    least_gain: float = 0.0,
) -> Moved:
    """Take `count` steps. The gap is that of these `duals`, which were not fitted to them."""
    problem = epoch.problem
    ranks = epoch.ranks
    if motion.size != epoch.moving:
        parents = Weights.equal(motion.size, problem.device).select(epoch.moving, epoch.generator)
        motion = selected(epoch, motion, parents)
    motion, metric = _with_metric(epoch, motion)
    lengths = metric.steps.minimum(stable_steps(motion.stiffness))
    steering = metric._replace(gain=max(metric.gain, least_gain))
    course = dynamics.advance(epoch, motion, steering, duals, lengths, count)
    motion = course.motion
    problem.keep(Cloud(motion.positions, course.features))

    features = sharded.of_all_ranks(ranks, course.features, motion.size)
    reading = monitor.measure(problem, features, Weights.equal(motion.size, problem.device), duals)
    own_squares = torch.stack([motion.positions.square().sum(), motion.velocity.square().sum()])
    drift = drift.after(course.total, course.squares, count)
    measures = [
        *reading,
        *ranks.sum(own_squares.double()) / motion.size,
        count * lengths.min().double(),
        *drift.movement(metric.roots.square()),
    ]
    agreed, duals = ranks.broadcast(torch.stack(measures), course.duals)
    gap, independent_floor, floor, loss, norm, speed, time, shift, variance = agreed.tolist()
    require_finite_duals(gap + norm)
    require_sound(gap)

    width = len(lengths)
    energy = (loss + problem.lambda1 * norm) / problem.lambda2
    fall = motion.energy - energy
    energy_noise = math.sqrt(width / motion.size)
    heat = speed / (width * problem.prior_std**2)
    heat_noise = (motion.size * width) ** -0.5
    # Heat is sound where it comes from a fall in energy.
    is_hot = heat > HOT + 4 * heat_noise and fall < energy_noise
    motion = motion._replace(
        stiffness=_stiffness(epoch, motion, duals, lengths),
        steps=motion.steps + count,
        energy=energy,
    )
    if is_hot:
        motion = motion._replace(metric=None, pace=motion.pace * epoch.tuning.slowing)
    return Moved(
        motion=motion,
        duals=duals,
        info=BoundedInfo(
            gap=gap,
            floor=floor,
            fitted_floor=floor,
            independent_floor=independent_floor,
            renewal=time,
        ),
        # The steps, the features at their start, and two gradients for the stiffness.
        work=(count + 0.5) * motion.size + 2 * min(motion.size, PROBED),
        is_level=abs(fall) < energy_noise,
        is_hot=is_hot,
        drift=drift,
        shift=shift,
        variance=variance,
    )


def _with_metric(epoch: BoundedEpoch, motion: Motion) -> tuple[Motion, Metric]:
    """The motion and its metric, which is built anew if it is missing or has expired."""
    if motion.metric is not None and motion.steps < motion.expiry:
        return motion, motion.metric
    problem = epoch.problem
    ranks = epoch.ranks
    pace = motion.pace
    if motion.metric is not None:  # It lasted without heat, so half of a slowing is taken back.
        pace = min(pace / epoch.tuning.slowing**0.5, 1)
    positions = ranks.gather(motion.positions, motion.size)
    features = sharded.of_all_ranks(ranks, problem.cloud(motion.positions).features, motion.size)
    predictions = features.combine(Weights.equal(motion.size, problem.device).values)

    def build() -> Metric:
        return build_metric(
            problem,
            positions,
            predictions,
            stiffness=motion.stiffness,
            pace=pace,
            most_rank=min(FIRST_RANK + RANK_GROWTH * motion.steps, epoch.tuning.most_rank),
            generator=ranks.own_stream(epoch.generator, use=2),
        )

    metric = ranks.on_first(build, problem.device)
    return motion._replace(metric=metric, expiry=EXPIRY.count(motion.steps), pace=pace), metric


def _stiffness(
    epoch: BoundedEpoch, motion: Motion, duals: Tensor, lengths: Tensor | float
) -> Tensor:
    """From how ∇Φ changes over a few particles' next step, in the prior's units."""
    potential = Potential(epoch.problem, duals)
    stride = math.ceil(len(motion.positions) / PROBED)
    here = motion.positions[::stride]
    shift = lengths * motion.velocity[::stride]
    _, gradients = potential.data_gradient(torch.cat([here, here + shift]))
    before, after = gradients.chunk(2)
    change = potential.prior_std**2 * (after - before)
    own_squares = torch.stack([change.square().sum(0), shift.square().sum(0)])
    square_change, square_shift = epoch.ranks.sum(own_squares)
    stiffness: Tensor = 1 + (square_change / square_shift).sqrt().nan_to_num(0, 0)
    return stiffness
