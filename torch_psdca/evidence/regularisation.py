"""The ridge, by MacKay's update of the marginal likelihood, and R, by held-out rows.

At a fixed ridge nλ2/R², R sets only how strongly features are learnt. It is measured here by the
temperature: R² over the square of the output weights that the evidence expects. Cooler learns more.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.ranks import Ranks
from torch_psdca.evidence.measuring import best_constant
from torch_psdca.evidence.relevance import LEAST_RIDGE
from torch_psdca.losses import RowLoss
from torch_psdca.solvers.automatic import TRIAL_PARTICLES
from torch_psdca.solvers.bounded.tuning import Tuning
from torch_psdca.solvers.build import build_solver
from torch_psdca.solvers.loop import run
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.solved.dynamics import Particles
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.solvers.solved.phases import FIRST_ITERATIONS
from torch_psdca.solvers.solved.ridge import Ridge
from torch_psdca.solvers.state import State

ROUNDS, SETTLED = 8, 0.15  # Of MacKay's update, and the change of the ridge that ends them.
SHRINKAGE = 0.02  # Of the best constant, in logits, at most. Less needs smaller inputs.
TEMPERATURE, COOLING = 50.0, 4.0  # The likeliest beforehand, and the ratio of two that are tried.
LEVELS = 2  # Tried under it, besides one above. The ridge is eased by as many.
EPOCHS = 2  # At each. More show its overfitting better.


class Fit(NamedTuple):
    """What the evidence makes of the rows.

    Attributes:
        amplitude: The root mean square output weight that it expects.
        weights: A factor on each output's loss, with which one ridge suits them all.
        largest: Prediction, of the fit on particles from the prior.
        crowding: The effective dimensions of that fit, over its particles.
        most_ridge: That under which a model with no intercept still reaches the best constant.
    """

    ridge: float
    amplitude: float
    weights: Tensor
    largest: float
    crowding: float
    most_ridge: float


def problem(hidden: Hidden, loss: RowLoss, ridge: float, scale: float) -> Problem[Hidden]:
    """With a prior deviation of 1."""
    lambda2 = ridge * scale**2 / len(loss)
    return Problem(replace(hidden, scale=scale), loss, lambda2 / 2, lambda2)


def mackay(hidden: Hidden, loss: RowLoss, most_dimensions: float = math.inf) -> Fit:
    """The ridge is the noise's variance over the weights', each counted in effective dimensions."""
    shape, rows, outputs = (TRIAL_PARTICLES, hidden.width), len(loss), hidden.outputs
    draws = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    draws, predictions = draws.to(hidden.inputs), best_constant(loss, outputs).expand(rows, -1)
    factor = 1.0 if loss.factors is None else float(loss.factors.mean())
    unit = float(loss.curvature(predictions).mean()) or factor
    ridge, amplitude, weights = unit / 10, 1.0, loss.targets.new_ones(outputs)
    offset, change, speed = float(predictions.abs().max()), 0.0, 1
    for _ in range(ROUNDS):
        weighted = loss.times(weights) if (weights != 1).any() else loss
        system = Ridge(problem(hidden, weighted, ridge, amplitude), draws)
        z, predictions, duals, _ = system.solve(FIRST_ITERATIONS, predictions)
        curvature = weighted.curvature(predictions)
        gram, totals = system.gram(curvature.mean(1)), curvature.sum(0)
        centred = gram[:-1, :-1] - gram[-1, :-1].outer(gram[-1, :-1]) / (gram[-1, -1] + 1e-300)
        values = torch.linalg.eigvalsh(centred).clamp(min=0)[:, None] / TRIAL_PARTICLES
        values = values * (totals / totals.mean()).nan_to_num(1)
        used = (values / (values + ridge)).sum(0) * (1 - loss.base.coupled / outputs)
        sums = torch.stack(
            [used, TRIAL_PARTICLES * z[:-1].square().sum(0), duals.square().sum(0), totals]
        )
        # Only outputs with real targets can be weighed apart.
        used, squares, slopes, totals = (
            sums if loss.base.on_residuals else sums.mean(1, keepdim=True)
        )
        # Labels have no noise but their own. For other losses this is the sandwich estimate.
        noise = slopes / totals * rows / (rows - used - 1).clamp(min=1)
        noise = torch.full_like(noise, factor) if loss.base.on_labels else noise
        ridges = (noise * used / squares / weights[: len(used)]).nan_to_num(math.inf)
        ridges = ridges.clamp(
            LEAST_RIDGE * rows * min(unit, float(curvature.mean()) or unit), rows * unit
        )
        excess = float(used.mean()) * outputs / most_dimensions
        # The evidence is no finer than these steps, and outputs that weigh alike share a factor.
        weights = COOLING ** -((ridges / ridges.min()).log() / math.log(COOLING)).floor()
        wanted = max(float((ridges * weights).log().mean().exp()), ridge * excess**2)
        last, change, weights = change, math.log(wanted / ridge), weights.expand(outputs)
        amplitude = math.sqrt(float((squares / used).nan_to_num(0, 0).max())) or 1e-6
        if abs(change) < SETTLED:
            break
        # With little signal the update creeps upwards, so its steps double.
        speed = 2 * speed if 0 < last < 2 * change else 1
        ridge = min(ridge * math.exp(min(speed * change, 3)), rows * unit)
    largest, crowding = float(predictions.abs().max()), float(used.max()) / TRIAL_PARTICLES
    most_ridge = SHRINKAGE * rows * unit / offset if loss.base.on_labels and offset else math.inf
    return Fit(ridge, amplitude, weights.cpu(), largest, crowding, most_ridge)


class _Trial(NamedTuple):
    temperature: float
    easing: float
    state: State
    losses: Tensor


def cooled(hidden: Hidden, loss: RowLoss, held: Tensor, fit: Fit) -> tuple[float, float, float]:
    """The temperature and the factor on the ridge that the `held` rows favour, and the work.

    A small run cools level by level. For labels it then eases its ridge, which MacKay's update
    sets too high where the classes are nearly separable.
    """
    inputs, work = torch.cat(list(hidden.parts)), []
    training, scored = replace(hidden, parts=[inputs[~held]]), replace(hidden, parts=[inputs[held]])
    solver = build_solver(hidden.neuron, Ranks(TRIAL_PARTICLES), 0, Tuning(snapshots=1))

    def trial(state: State, temperature: float, easing: float = 1.0) -> _Trial:
        scale, seen = fit.amplitude * math.sqrt(temperature / easing), list[State]()
        advance = partial(
            solver.epoch, problem(training, loss[~held], fit.ridge * easing, scale), lr=1.0
        )
        last = run(advance, state, None, EPOCHS + (not state.epoch), seen.append)
        parts = [_predict(scored, s.own.particles) for s in (*seen, last)[-EPOCHS:]]
        work.append(last.work - state.work)
        return _Trial(temperature, easing, last, loss[held].value(torch.stack(parts).mean(0)))

    start = State.initial(loss.targets.new_zeros(len(held) - int(held.sum()), hidden.outputs))
    # A longer run overfits more than this one, and the log loss of labels suffers most from that.
    best = last = trial(start, TEMPERATURE * COOLING)
    for _ in range(1 + LEVELS):
        last = trial(last.state, last.temperature / COOLING)
        if _beats(best, last, 1):
            break
        best = last if _beats(last, best, loss.base.on_labels) else best
    for _ in range(LEVELS * loss.base.on_labels):
        last = trial(best.state, best.temperature, best.easing / COOLING)
        if not _beats(last, best, 1):
            break
        best = last
    return best.temperature, best.easing, TRIAL_PARTICLES * sum(work)


def _beats(first: _Trial, second: _Trial, errors: float) -> bool:
    """By so many standard errors."""
    gains = second.losses - first.losses
    return bool(gains.mean() > errors * gains.std() / math.sqrt(len(gains)))


def _predict(hidden: Hidden, particles: Particles) -> Tensor:
    z = particles.z
    return torch.cat(
        [block.features.T.double() @ z[:-1] + z[-1] for block in hidden.blocks(particles.positions)]
    )
