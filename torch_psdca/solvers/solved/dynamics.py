"""One Langevin step on the hidden weights, with the output weights at their best throughout.

The energy E of the particles is known, so the step's error in it sets the next step's length, and
undoes a step that went wrong. A step is a pure function of tensors, and decides by `torch.where`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.records import ByParticle, ByRow, Float64, Working
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.ridge import Ridge, Solution
from torch_psdca.solvers.solved.step_control import StepControl

CONTROL = StepControl()
STRETCH_TIME = 0.25  # The length of a step along the rays. More would pass the point of balance.


class Particles(NamedTuple):
    """The moving particles. Positions and velocities are the hidden weights', in θ's units.

    Attributes:
        z: With `predictions` and `duals`, the solution of their ridge problem.
        force: The gradient of the ridge problem's value, which is part of the `energy`.
        curvature: A running mean of (∂_j E)² in the prior's units. At the optimum that is the mean
            curvature in direction j, so its root is a frequency.
        angle: The step, times that frequency.
    """

    positions: ByParticle
    velocity: ByParticle
    z: Float64
    predictions: ByRow
    duals: ByRow
    force: ByParticle
    energy: Float64
    curvature: Working
    angle: Float64


class Stepped(NamedTuple):
    """`time` is the angle that was turned, or 0 if the step was undone."""

    particles: Particles
    time: Tensor
    iterations_needed: Tensor
    needs_jitter: Tensor


class Effort(NamedTuple):
    """For a step's solves: the `iterations` of conjugate gradients, and their factor's `jitter`."""

    iterations: int
    jitter: float


def settled(ridge: Ridge, solution: Solution, velocity: Tensor, angle: Tensor) -> Particles:
    """The particles at the ridge problem's hidden weights, given its solution."""
    positions = ridge.weights
    std = ridge.problem.prior_std
    force = ridge.gradient(solution)
    return Particles(
        positions=positions,
        velocity=velocity,
        z=solution.z,
        predictions=solution.predictions,
        duals=solution.duals,
        force=force,
        energy=ridge.energy(solution.z, solution.predictions) + _quadratic(positions, std),
        curvature=(std * force + positions / std).square().mean(0).clamp(min=1),
        angle=angle,
    )


def step(
    problem: SolvedProblem, old: Particles, noise: Tensor, pace: float, effort: Effort
) -> Stepped:
    """Friction and `noise`, half a kick, a turn under the prior, and half a kick.

    `pace` is a factor on the step.
    """
    std = problem.prior_std
    frequency = old.curvature.sqrt()
    steps = (pace * old.angle / frequency).clamp(max=pace * CONTROL.most_turn).to(noise.dtype)
    half_kick = std**2 / 2 * steps

    kept = (-steps * frequency.sqrt()).exp()
    first_velocity = kept * old.velocity + std * (1 - kept.square()).sqrt() * noise
    velocity = first_velocity - half_kick * old.force

    cos = steps.cos()
    sin = steps.sin()
    positions = cos * old.positions + sin * velocity
    velocity = cos * velocity - sin * old.positions

    ridge = Ridge(problem, positions)
    factor = ridge.factor(old.predictions, effort.jitter)
    solution = ridge.newton(old.z, old.predictions, factor.lower, effort.iterations)
    first_solution = solution
    if not problem.loss.base.quadratic:
        solution = ridge.newton(solution.z, solution.predictions, factor.lower, effort.iterations)
    new = settled(ridge, solution, velocity, old.angle)
    new = new._replace(
        velocity=velocity - half_kick * new.force, curvature=(old.curvature + new.curvature) / 2
    )

    fall = old.energy - new.energy
    kinetic_gain = _quadratic(new.velocity, std) - _quadratic(first_velocity, std)
    error = (kinetic_gain - fall).nan_to_num(torch.inf)
    allowed_at_rest = CONTROL.allowed_at_rest(noise.shape[1], pace)
    # On the way down a larger error does no harm.
    allowed = allowed_at_rest + fall.nan_to_num(0).clamp(min=0) / 2
    is_kept = error < CONTROL.undo_above * allowed

    undone = old._replace(velocity=-first_velocity)
    chosen = _either(is_kept, new, undone)
    unsolved = first_solution.residuals > allowed_at_rest / CONTROL.solve_margin
    return Stepped(
        particles=chosen._replace(angle=CONTROL.next_angle(old.angle, error, allowed)),
        time=torch.where(is_kept, pace * old.angle, 0),
        iterations_needed=1 + unsolved.count_nonzero(),
        needs_jitter=factor.has_failed,
    )


def stretch(problem: SolvedProblem, old: Particles, noise: Tensor, effort: Effort) -> Particles:
    """A long Langevin step on the length of each ReLU neuron, which its output weights undo.

    The predictions hardly feel it, so it needs no short step. Along its own ray a particle has the
    potential κ·‖w‖²/(2σ²), with κ = 1 − ‖a‖²/‖w‖², and that is integrated exactly. A step
    whose solve goes wrong is undone.
    """
    std = problem.prior_std
    weights = old.positions
    squares = weights.square().sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)
    imbalance = -(std**2) * (weights * old.force).sum(1, keepdim=True) / squares  # ‖a‖²/‖w‖².
    kappa = (1 - imbalance).clamp(min=1e-4)
    # Where κ would be negative, the particle grows only until its two layers balance.
    kept = torch.where(imbalance > 1, imbalance**STRETCH_TIME, (-STRETCH_TIME * kappa).exp())
    variance = -(-2 * STRETCH_TIME * kappa).expm1() / kappa
    moved = kept * weights + std * variance.sqrt() * noise
    growth = (moved.square().sum(1, keepdim=True) / squares).sqrt()

    ridge = Ridge(problem, growth * weights)
    z = torch.cat([old.z[:-1] / growth, old.z[-1:]])
    factor = ridge.factor(old.predictions, effort.jitter)
    solution = ridge.newton(z, old.predictions, factor.lower, effort.iterations)
    new = settled(ridge, solution, old.velocity, old.angle)._replace(curvature=old.curvature)
    # The noise alone gives a particle under half a nat for each direction.
    most_rise = noise.shape[1] / 2 + CONTROL.undo_above * CONTROL.most_error
    return _either(new.energy - old.energy < most_rise, new, old)


def _either(is_first: Tensor, first: Particles, second: Particles) -> Particles:
    return Particles(*[torch.where(is_first, *pair) for pair in zip(first, second, strict=True)])


def _quadratic(values: Tensor, std: float) -> Tensor:
    """The particles' mean of ‖·‖²/(2σ²): the prior's energy of positions, or the kinetic one."""
    return values.square().sum(1).double().mean() / (2 * std**2)
