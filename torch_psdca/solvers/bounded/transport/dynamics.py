"""Langevin steps in which the duals are solved against the particles' motion.

The particles have equal weights, and take BAOAB steps under the duals

    g + δ,  where  δ = (ρ·I + ℓ″·K̃)⁻¹·(ℓ′(f) + its last change − g).

K̃ says how a kick moves f, so δ is the kick that would bring ℓ′(f) to g + δ in one step. Each step
then adds a share of δ to g. So on average g = ℓ′(f), however rough K̃ is.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.ranks import Ranks
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.transport.metric import Metric
from torch_psdca.solvers.problem import Problem

FRICTION, LEAST_FRICTION = 0.6, 1.5  # Over a motion's frequency, and at least. Less mixes sooner.
DAMPING = 0.7  # The friction of a step over δ's share, at least. Less lets the duals overshoot.


class Motion(NamedTuple):
    """`size` particles move, of which this rank holds its share. Velocities are in θ's units.

    Attributes:
        trend: The last step's change of ℓ′(f).
        stiffness: A particle's own curvature in each direction, over the prior's, `[p]`.
        offset: f in full precision, less f as coarse features give it.
        metric: None if it has to be built. It also has to once the `steps` so far reach `expiry`.
        pace: Up to 1. It falls when the steps heat the particles.
        energy: The loss plus the λ1 term, in nats.
    """

    size: int
    positions: Tensor
    velocity: Tensor
    trend: Tensor
    stiffness: Tensor
    offset: Tensor
    metric: Metric | None = None
    steps: int = 0
    expiry: int = 0
    pace: float = 1.0
    energy: float = math.inf


class Course(NamedTuple):
    """The motion, duals and exact features after some steps, with their sums of f and f²."""

    motion: Motion
    duals: Tensor
    features: FeatureSet
    total: Tensor
    squares: Tensor


def advance(
    problem: Problem,
    ranks: Ranks,
    motion: Motion,
    duals: Tensor,
    steps: Tensor,
    count: int,
    lr: float,
    generator: torch.Generator,
) -> Course:
    """Take `count` steps, of these lengths in each direction."""
    loss, std, metric = problem.loss, problem.prior_std, motion.metric
    feature_map = problem.feature_map.coarse
    coarse = feature_map is not problem.feature_map
    offset = coarse * motion.offset
    assert metric is not None
    angles = steps * motion.stiffness.sqrt()
    friction = (FRICTION * angles).maximum(LEAST_FRICTION * steps).clamp(min=DAMPING * metric.gain)
    kept, halves, own = (-friction).exp(), steps / 2, len(motion.positions)
    # Noise that sums to zero leaves each particle's law as it is, and steadies their mean.
    centring = float(own > 1)
    noise = std * ((1 - kept.square()) * (own / (own - centring))).sqrt()
    gain = min(lr, 1) * metric.gain
    weights = duals.new_full((motion.size,), 1 / motion.size)

    def predict(features: FeatureSet) -> Tensor:
        return ranks.pooled(features, motion.size).combine(weights) + offset

    positions, velocity, trend = motion.positions.clone(), motion.velocity.clone(), motion.trend
    duals, total, squares = duals.clone(), torch.zeros_like(duals), torch.zeros_like(duals)
    features, draws = problem.coarse.cloud(motion.positions).features, torch.empty_like(velocity)
    slopes = loss.derivative(predictions := predict(features))
    for step in range(count):
        change = metric.solve(slopes + trend - duals)
        forces = (duals + change).mul_(problem.coupling * std**2).to(positions.dtype)
        duals.add_(change, alpha=gain)
        _, gradient = feature_map.gradient(positions, forces, features)
        velocity.addcmul_(steps, gradient.add_(positions), value=-1)
        positions.addcmul_(halves, velocity)
        draws.normal_(generator=generator)
        velocity.mul_(kept).addcmul_(noise, draws.sub_(draws.mean(0), alpha=centring))
        positions.addcmul_(halves, velocity)
        # The first features are the problem's own, and must not be overwritten.
        predictions = predict(
            features := feature_map.features(positions, features if step else None)
        )
        total += predictions
        squares.addcmul_(predictions, predictions)
        previous, slopes = slopes, loss.derivative(predictions)
        trend = slopes - previous
    if coarse:
        features = problem.feature_map.features(positions, reuse=features)
        offset = offset + ranks.pooled(features, motion.size).combine(weights) - predictions
    motion = motion._replace(positions=positions, velocity=velocity, trend=trend, offset=offset)
    return Course(motion, loss.project(duals), features, total, squares)
