"""An epoch of the particles' motion, and the solve that starts it."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core import records
from torch_psdca.core.randomness import normal
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.records import Role
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.problem import require_sound
from torch_psdca.solvers.solved import dynamics
from torch_psdca.solvers.solved.dynamics import Effort, Particles
from torch_psdca.solvers.solved.problem import SolvedProblem, require_finite
from torch_psdca.solvers.solved.ridge import (
    FIRST_ITERATIONS,
    FIRST_JITTER,
    JITTER_GROWTH,
    MOST_JITTER,
    Ridge,
)
from torch_psdca.solvers.solved.state import Moving, SolvedEpoch, SolvedInfo, SolvedState
from torch_psdca.solvers.stopping import Drift

STEPS = 5  # In an epoch. More make its snapshots more independent, and wait less for a GPU.
MOST_ITERATIONS = 40  # Of conjugate gradients in a step.


class Moved(NamedTuple):
    """The state after an epoch. The energy has had this `fall`, and the rest is a `Movement`."""

    state: SolvedState
    fall: float
    shift: float
    variance: float


def settle(epoch: SolvedEpoch, state: SolvedState, phase: type[Moving]) -> SolvedState:
    """Enter a phase by solving anew, for the model's newest particles or for the prior's."""
    problem = epoch.problem
    width = problem.hidden.width
    draws = normal((2, epoch.moving, width), problem.like, epoch.generator)
    weights, velocity = problem.prior_std * draws
    if state.active:
        newest = torch.arange(epoch.moving, device=problem.device) % state.active
        weights = state.positions[newest, :width]

    last = state.phase_state
    if isinstance(last, Moving):
        angle = last.particles.angle
        iterations = last.iterations
        jitter = last.jitter
        guess = last.particles.predictions
    else:
        angle = state.duals.new_full((), dynamics.CONTROL.first_angle)
        iterations = FIRST_ITERATIONS
        jitter = FIRST_JITTER
        guess = None
    ridge = Ridge(problem, weights)
    solution = ridge.solve(max(iterations, FIRST_ITERATIONS), guess)
    particles = dynamics.settled(ridge, solution, velocity, angle)
    require_finite(float(particles.force.sum() + particles.energy))
    return replace(
        state,
        positions=_positions(problem, particles),
        weights=Weights.equal(epoch.moving, problem.device),
        phase_state=phase(
            particles=particles,
            snapshots=particles.predictions[None],
            drift=Drift.start(state.duals),
            iterations=iterations,
            jitter=jitter,
        ),
        work=state.work + epoch.moving / epoch.ranks.total,
    )


def move(epoch: SolvedEpoch, state: SolvedState) -> Moved:
    """Take an epoch's steps. The model gains their snapshot, and keeps what it has room for."""
    problem = epoch.problem
    phase = type(state.moving)
    if len(state.moving.particles.positions) != epoch.moving:
        state = settle(epoch, state, phase)
    before = state.moving
    course = _advance(epoch, before)
    particles = _agreed(epoch.ranks, course.particles)

    curvature = problem.loss.curvature(particles.predictions)
    # A shorter step moves the predictions less, and its gap would hide the distance that is left.
    measured = _at_full_pace(epoch, before) if epoch.lr < 1 else course
    of_both_ends = 1 + 1 / len(before.snapshots)  # The duals have the noise of their snapshots.
    movement = problem.hidden.summed(torch.stack(course.drift.movement(curvature)))
    gap, floor, fall, time, steps_kept, needed, failures, shift, variance = epoch.ranks.agreed(
        problem.fenchel_gap(measured.particles.predictions, state.duals),
        of_both_ends * _noise(problem, measured.path),
        before.particles.energy - particles.energy,
        course.times.sum(),
        course.times.count_nonzero().double(),
        course.iterations_needed.double(),
        course.failures.double(),
        *movement,
    )
    require_sound(gap)
    require_finite(gap + fall)

    gradients = course.gradients if measured is course else course.gradients + measured.gradients
    positions, weights = epoch.pooled(_positions(problem, particles), state)
    snapshots = torch.cat([particles.predictions[None], before.snapshots])
    snapshots = snapshots[: len(weights) // epoch.moving]
    state = replace(
        state,
        positions=positions,
        weights=weights,
        duals=problem.loss.derivative(snapshots.mean(0)) if epoch.lr else state.duals,
        phase_state=phase(
            particles=particles,
            snapshots=snapshots,
            drift=course.drift,
            iterations=_next_iterations(before.iterations, int(needed)),
            jitter=min(before.jitter * JITTER_GROWTH, MOST_JITTER) if failures else before.jitter,
        ),
        work=state.work + gradients * epoch.moving / epoch.ranks.total,
        info=SolvedInfo(gap=gap, floor=floor, acceptance=steps_kept / STEPS, renewal=time),
    )
    if not steps_kept:  # Steps are all undone only if their start was not solved well enough.
        state = settle(epoch, state, phase)
    return Moved(state=state, fall=fall, shift=shift, variance=variance)


class _Course(NamedTuple):
    """An epoch's steps.

    Attributes:
        times: Each step's angle.
        failures: The steps whose factor had too little jitter.
        path: The predictions at the start, and after each step.
        gradients: The solves with a gradient.
    """

    particles: Particles
    drift: Drift
    times: Tensor
    iterations_needed: Tensor
    failures: Tensor
    path: Tensor
    gradients: int


def _advance(epoch: SolvedEpoch, start: Moving) -> _Course:
    problem = epoch.problem
    particles = start.particles
    drift = start.drift
    pace = min(epoch.lr, 1) * epoch.tuning.pace
    noise = partial(normal, particles.positions.shape, particles.positions, epoch.generator)
    can_stretch = problem.hidden.neuron.homogeneous and pace > 0
    gradients = STEPS
    effort = Effort(iterations=start.iterations, jitter=start.jitter)
    steps = []
    path = [particles.predictions]
    for index in range(STEPS):
        if can_stretch and index == STEPS // 2:
            particles = dynamics.stretch(problem, particles, noise(), effort)
            gradients += 1
        stepped = dynamics.step(problem, particles, noise(), pace, effort)
        particles = stepped.particles
        drift = drift.after_one(particles.predictions)
        path.append(particles.predictions)
        steps.append((stepped.time, stepped.iterations_needed, stepped.needs_jitter))
    times, needs, failures = map(torch.stack, zip(*steps, strict=True))
    return _Course(
        particles=particles,
        drift=drift,
        times=times,
        iterations_needed=needs.max(),
        failures=failures.sum(),
        path=torch.stack(path),
        gradients=gradients,
    )


def _at_full_pace(epoch: SolvedEpoch, start: Moving) -> _Course:
    """A trial from the same start. Rounding may have shrunk the angle of short steps."""
    angle = start.particles.angle.clamp(min=dynamics.CONTROL.first_angle)
    start = replace(start, particles=start.particles._replace(angle=angle))
    return _advance(replace(epoch, lr=1), start)


def _noise(problem: SolvedProblem, path: Tensor) -> Tensor:
    """Half the variance of these predictions around a straight line through time, times ℓ″."""
    count = len(path)
    times = torch.arange(count, dtype=path.dtype, device=path.device) - (count - 1) / 2
    offsets = path - path.mean(0)
    drift = torch.tensordot(times, offsets, dims=1) / times.square().sum()
    root = problem.loss.root(path[-1])
    residuals = offsets - times[:, None, None] * drift
    squares = torch.stack([root.transposed(part).square().sum(1) for part in residuals])
    return problem.mean(squares.sum(0)) / (2 * (count - 2))


def _agreed(ranks: Ranks, particles: Particles) -> Particles:
    """Ranks on unlike processors can round differently, and must not drift apart."""

    def is_shared(role: Role) -> bool:
        return Role.BY_ROW not in role

    agreed = ranks.broadcast(*records.tensors(particles, is_shared))
    return records.with_tensors(particles, is_shared, agreed)


def _next_iterations(taken: int, needed: int) -> int:
    """If those that were taken did not do, nothing shows how many would have."""
    return min(2 * taken if needed > taken else needed, MOST_ITERATIONS)


def _positions(problem: SolvedProblem, particles: Particles) -> Tensor:
    z = particles.z.to(particles.positions.dtype)
    output_weights = z[:-1] * (len(particles.positions) / problem.scale)
    intercepts = z[-1].expand_as(output_weights)
    return torch.cat([particles.positions, output_weights, intercepts], 1)
