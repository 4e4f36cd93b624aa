"""Reads from a sampler's draws whether they can be believed."""

import math

import torch
from torch import Tensor

from torch_psdca.samplers.langevin import Langevin, Unadjusted
from torch_psdca.samplers.posterior import Posterior


def diagnose(
    sampler: Langevin, posterior: Posterior, draws: Tensor, exact: tuple[Tensor, ...]
) -> str | None:
    """What is wrong with `draws`, `[chain, draw, p]`. `exact` is the data before it was rounded."""
    name = type(sampler).__name__
    step = f"step_size={sampler.step_size:g}"
    tests = _Tests(sampler, posterior, draws)
    if tests.have_left_support():
        return (
            f"{name} has crossed the edge of the support, and some draws lie outside it. Use MALA, "
            "or sample an unbounded form of the parameter, such as its logarithm"
        )
    if draws.dtype != torch.float64 and tests.are_blurred(exact):
        return (
            f"{draws.dtype} is too coarse for this posterior, so {name}'s draws are wrong. Give "
            "initial in float64, or centre the data"
        )
    if draws.shape[1] < tests.fewest_draws:
        return None
    if tests.are_too_wide():
        return f"{name}'s draws are far wider than the posterior. Lower {step}"
    if tests.disagree() or tests.are_frozen():
        return (
            f"{name}'s chains have not mixed: they barely move, still drift, or disagree. Raise "
            f"{step} or the sampler's steps"
        )
    return None


class _Tests:
    """Each is true only of draws that are plainly wrong.

    Two use the virial, a parameter's mean of (θ − its mean)·∂f. Under exp(−f) that is 1, or less
    near an edge of the support.
    """

    most_tested = 64  # Draws on which all rows are evaluated. More see a rarer fault.
    fewest_draws = 8  # Fewer in a chain show nothing about its mixing.
    least_virial = 0.03
    most_virial = 4.0
    most_r_hat = 2.0  # Far above the usual 1.01, so that only chains that have not met are named.
    most_rounding = 0.3  # An error of f by so many nats starts to change a Metropolis test.
    resolution = 4.0  # A parameter's deviation must span so many steps of its dtype.

    def __init__(self, sampler: Langevin, posterior: Posterior, draws: Tensor) -> None:
        self._sampler = sampler
        self._posterior = posterior
        self._draws = draws
        self._flat = draws.flatten(0, 1)
        count = min(self.most_tested, len(self._flat))
        places = torch.linspace(0, len(self._flat) - 1, count, device=draws.device).long()
        self._tested = self._flat[places]
        self._energy, self._gradient = posterior.energy_and_gradient(self._tested)
        self._virial_terms = (self._tested - self._tested.mean(0)) * self._gradient

    def have_left_support(self) -> bool:
        log_priors = torch.vmap(self._posterior.log_prior)(self._flat)
        return bool(self._energy.isinf().any() or log_priors.isinf().any())

    def are_blurred(self, exact: tuple[Tensor, ...]) -> bool:
        """Whether rounding blurs the parameters, the data, or the differences that MALA tests."""
        if self._moves_are_rounded_away() or self._data_is_rounded_away(exact):
            return True
        return not isinstance(self._sampler, Unadjusted) and self._energy_is_noisy()

    def are_too_wide(self) -> bool:
        terms = self._virial_terms
        surely_exceeded = terms.mean(0) - 3 * terms.std(0) / math.sqrt(len(terms))
        is_biased = isinstance(self._sampler, Unadjusted)
        return is_biased and bool((surely_exceeded > self.most_virial).any())

    def disagree(self) -> bool:
        """By split R-hat. Chains that still walk freely have halves far apart, too."""
        even_length = self._draws[:, self._draws.shape[1] % 2 :]
        halves = torch.cat(even_length.chunk(2, dim=1))
        within = halves.var(1).mean(0)
        between = halves.mean(1).var(0)
        return bool(((between > (self.most_r_hat**2 - 1) * within) | (within == 0)).any())

    def are_frozen(self) -> bool:
        """Whether a parameter feels no force, and has walked only a few times its own spread."""
        feels_nothing = self._virial_terms.mean(0).abs() < self.least_virial
        square_walk = self._draws.diff(dim=1).square().mean((0, 1)) * self._draws.shape[1]
        return bool((feels_nothing & (square_walk < 8 * self._flat.var(0))).any())

    def _moves_are_rounded_away(self) -> bool:
        spacing = torch.finfo(self._tested.dtype).eps * self._tested.abs().amax(0)
        if math.sqrt(2 * self._sampler.step_size) >= float(spacing.max()):
            return False
        return bool((self._tested.std(0) < self.resolution * spacing).any())

    def _data_is_rounded_away(self, exact: tuple[Tensor, ...]) -> bool:
        for column, rounded in zip(exact, self._posterior.data, strict=True):
            if column.is_floating_point() and len(column) > 1:
                errors = (rounded.cpu().double() - column).abs().amax(0)
                spread = column.std(0)
                if ((errors > spread / self.resolution**2) & (spread > 0)).any():
                    return True
        return False

    def _energy_is_noisy(self) -> bool:
        """Across a move that is too short to bend f, all that its slope misses is rounding."""
        length = math.sqrt(self._sampler.step_size) / 100
        moved = self._tested + length * self._gradient.sign()
        energy, gradient = self._posterior.energy_and_gradient(moved)
        by_slopes = ((moved - self._tested) * (self._gradient + gradient)).sum(1) / 2
        missed = (energy - self._energy - by_slopes).nan_to_num(0, 0, 0).abs().mean()
        least_rounding = torch.finfo(energy.dtype).eps * self._energy.abs().mean() / 4
        return bool(missed.maximum(least_rounding) > self.most_rounding)
