"""One Langevin step on the hidden weights, with the output weights at their best throughout.

The energy E of the particles is known, so the step's error in it sets the next step's length, and
undoes a step that went wrong. A step is a pure function of tensors, and decides by `torch.where`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.solvers.solved.ridge import Ridge, Solution

ERROR, MOST_ERROR = 0.015, 0.3  # Of E in a step: for each direction, and in all. More adds bias.
UNDONE = 10.0  # Times the allowed error. Less undoes more steps, each of them wasted.
UNSOLVED = 30.0  # That error over what a solve may leave. More takes more conjugate gradients.
FIRST_ANGLE, MOST_ANGLE = 0.4, 0.8  # Of a step. The prior is integrated exactly, so they are wide.
SHRINK, GROWTH = 0.3, 1.3  # Of the angle from one step to the next, at most.
STRETCH = 0.25  # The time of a step along the rays. More would pass the point of balance.


class Particles(NamedTuple):
    """The moving particles. Positions and velocities are the hidden weights', in θ's units.

    Attributes:
        z: With `predictions` and `duals`, the solution of their ridge problem.
        force: The gradient of the ridge problem's value, which is part of the `energy`.
        curvature: A running mean of (∂_j E)² in the prior's units. At the optimum that is the mean
            curvature in direction j, so its root is a frequency.
        angle: The step, times that frequency.
        mean_square: That of the features h, for each output.
    """

    positions: Tensor
    velocity: Tensor
    z: Tensor
    predictions: Tensor
    duals: Tensor
    force: Tensor
    energy: Tensor
    curvature: Tensor
    angle: Tensor
    mean_square: Tensor


class Stepped(NamedTuple):
    """`time` is the angle that was turned, or 0. `needed` counts conjugate-gradient steps."""

    particles: Particles
    time: Tensor
    needed: Tensor


def settled(ridge: Ridge, solution: Solution, velocity: Tensor, angle: Tensor) -> Particles:
    positions, std = ridge.weights, ridge.problem.prior_std
    force, mean_square = ridge.gradient(solution)
    energy = ridge.energy(solution.z, solution.predictions) + _kinetic(positions, std)
    curvature = (std * force + positions / std).square().mean(0).clamp(min=1)
    z, predictions, duals, _ = solution
    return Particles(
        positions, velocity, z, predictions, duals, force, energy, curvature, angle, mean_square
    )


def step(
    problem: Problem[Hidden], old: Particles, noise: Tensor, pace: float, iterations: int
) -> Stepped:
    """Friction and `noise`, half a kick, a turn under the prior, and half a kick.

    `pace` is a factor on the step, and `iterations` are those of the conjugate gradients.
    """
    std, frequency = problem.prior_std, old.curvature.sqrt()
    steps = (pace * old.angle / frequency).clamp(max=pace * MOST_ANGLE).to(noise.dtype)
    kept, cos, sin = (-steps * frequency.sqrt()).exp(), steps.cos(), steps.sin()
    start = kept * old.velocity + std * (1 - kept.square()).sqrt() * noise
    halfway = start - std**2 / 2 * steps * old.force
    ridge = Ridge(problem, cos * old.positions + sin * halfway)
    factor = ridge.factor(old.predictions)
    solution = ridge.newton(old.z, old.predictions, factor, iterations)
    residuals = solution.residuals
    if not problem.loss.base.quadratic:
        solution = ridge.newton(solution.z, solution.predictions, factor, iterations)
    new = settled(ridge, solution, cos * halfway - sin * old.positions, old.angle)
    velocity = new.velocity - std**2 / 2 * steps * new.force
    new = new._replace(velocity=velocity, curvature=(old.curvature + new.curvature) / 2)

    fall = old.energy - new.energy
    error = (_kinetic(velocity, std) - _kinetic(start, std) - fall).nan_to_num(torch.inf)
    # On the way down a larger error does no harm. A leapfrog step's grows as its fourth power.
    least = min(ERROR * noise.shape[1], MOST_ERROR) * pace**4
    allowed = least + fall.nan_to_num(0).clamp(min=0) / 2
    sound = error < UNDONE * allowed
    angle = (old.angle * (allowed / error.abs()).pow(0.25).clamp(SHRINK, GROWTH)).clamp(max=1)
    undone = old._replace(velocity=-start)
    chosen = Particles(*[torch.where(sound, a, b) for a, b in zip(new, undone, strict=True)])
    needed = 1 + (residuals > least / UNSOLVED).sum()
    return Stepped(chosen._replace(angle=angle), sound * pace * old.angle, needed)


def stretch(problem: Problem[Hidden], old: Particles, noise: Tensor, iterations: int) -> Particles:
    """A long Langevin step on the length of each ReLU neuron, which its output weights undo.

    The predictions hardly feel it, so it needs no short step. Along its own ray a particle has the
    potential κ·‖w‖²/(2σ²), with κ = 1 − ‖a‖²/‖w‖², and that is integrated exactly.
    """
    std, weights = problem.prior_std, old.positions
    squares = weights.square().sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)
    ratios = -(std**2) * (weights * old.force).sum(1, keepdim=True) / squares
    rates = (1 - ratios).clamp(min=1e-4)
    # Where κ is negative, the particle grows only until its two layers balance.
    kept = torch.where(ratios > 1, ratios**STRETCH, (-STRETCH * rates).exp())
    moved = kept * weights + std * (-(-2 * STRETCH * rates).expm1() / rates).sqrt() * noise
    factors = (moved.square().sum(1, keepdim=True) / squares).sqrt()
    ridge, z = Ridge(problem, factors * weights), torch.cat([old.z[:-1] / factors, old.z[-1:]])
    solution = ridge.newton(z, old.predictions, ridge.factor(old.predictions), iterations)
    return settled(ridge, solution, old.velocity, old.angle)._replace(curvature=old.curvature)


def _kinetic(values: Tensor, std: float) -> Tensor:
    """The particles' mean of ‖·‖²/(2σ²)."""
    return values.square().sum(1).double().mean() / (2 * std**2)
