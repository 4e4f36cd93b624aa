"""Reads from a sampler's draws whether they can be believed."""

import math

import torch
from torch import Tensor

from torch_psdca.samplers.langevin import Langevin, Unadjusted
from torch_psdca.samplers.posterior import Posterior

TESTED = 64  # Draws on which all rows are evaluated. More see a rarer fault, at a step's cost each.
FEWEST_DRAWS = 8  # Of a chain. Fewer show nothing about its mixing.
LEAST_VIRIAL, MOST_VIRIAL = 0.03, 4.0  # It is 1 for right draws.
MOST_R_HAT = 2.0  # Far above the usual 1.01, so that only chains that have plainly not met warn.
ROUNDING_NATS = 0.3  # The error of f that starts to change a Metropolis test.
RESOLUTION = 4.0  # Steps of the dtype that a parameter's deviation must span.


def diagnose(
    sampler: Langevin, posterior: Posterior, draws: Tensor, exact: tuple[Tensor, ...]
) -> list[str]:
    """What is wrong with `draws`, `[chain, draw, p]`. `exact` is the data before it was rounded."""
    name, flat = type(sampler).__name__, draws.flatten(0, 1)
    tested = flat[
        torch.linspace(0, len(flat) - 1, min(TESTED, len(flat)), device=flat.device).long()
    ]
    energy, gradient = posterior.energy_and_gradient(tested)
    if energy.isinf().any() or torch.vmap(posterior.log_prior)(flat).isinf().any():
        return [
            f"{name} has crossed the edge of the support, and some draws lie outside it. Use MALA, "
            "or sample an unbounded form of the parameter, such as its logarithm"
        ]
    if draws.dtype != torch.float64 and _imprecise(
        sampler, posterior, tested, energy, gradient, exact
    ):
        return [
            f"{draws.dtype} is too coarse for this posterior, so {name}'s draws are wrong. Give "
            "initial in float64, or centre the data"
        ]
    if draws.shape[1] < FEWEST_DRAWS:
        return []
    step = f"step_size={sampler.step_size:g}"
    # Under exp(−f), each parameter's mean of (θ − its mean)·∂f is 1. An edge can only lower that.
    terms = (tested - tested.mean(0)) * gradient
    virial, error = terms.mean(0), terms.std(0) / math.sqrt(len(terms))
    if isinstance(sampler, Unadjusted) and (virial - 3 * error > MOST_VIRIAL).any():
        return [f"{name}'s draws are far wider than the posterior. Lower {step}"]
    halves = torch.cat(draws[:, draws.shape[1] % 2 :].chunk(2, dim=1))
    within = halves.var(1).mean(0)
    # Chains that still walk freely have halves about twice their own variance apart, or more.
    apart = halves.mean(1).var(0) > (MOST_R_HAT**2 - 1) * within
    lengths = draws.diff(dim=1).square().mean((0, 1)) * draws.shape[1]
    frozen = (virial.abs() < LEAST_VIRIAL) & (lengths < 8 * flat.var(0))
    if (apart | frozen | (within == 0)).any():
        return [
            f"{name}'s chains have not mixed: they barely move, still drift, or disagree. Raise "
            f"{step} or the sampler's steps"
        ]
    return []


def _imprecise(
    sampler: Langevin,
    posterior: Posterior,
    tested: Tensor,
    energy: Tensor,
    gradient: Tensor,
    exact: tuple[Tensor, ...],
) -> bool:
    """Whether rounding blurs the parameters, the data, or the differences of f that MALA tests."""
    eps = torch.finfo(tested.dtype).eps
    # A move must be several times the spacing of the numbers, or it is rounded away.
    if (
        math.sqrt(2 * sampler.step_size) < eps * float(tested.abs().max())
        and (tested.std(0) < RESOLUTION * eps * tested.abs().amax(0)).any()
    ):
        return True
    for column, rounded in zip(exact, posterior.data, strict=True):
        if column.is_floating_point() and len(column) > 1:
            errors = (rounded.cpu().double() - column).abs().amax(0)
            if ((errors > column.std(0) / RESOLUTION**2) & (column.std(0) > 0)).any():
                return True
    if isinstance(sampler, Unadjusted):
        return False
    # Across a move that is too short to bend f, all that its slope misses is rounding.
    moved = tested + 0.01 * math.sqrt(sampler.step_size) * gradient.sign()
    further, slope = posterior.energy_and_gradient(moved)
    missed = further - energy - ((moved - tested) * (gradient + slope)).sum(1) / 2
    noise = missed.nan_to_num(0, 0, 0).abs().mean().maximum(eps * energy.abs().mean() / 4)
    return bool(noise > ROUNDING_NATS)
