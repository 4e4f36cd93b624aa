"""Optima with several modes, whose masses must be right before a fit says that it converged."""

import math
from itertools import islice

import pytest
import torch

from benchmarks.small_problems import Small
from tests.support import tuned
from torch_psdca.solvers.bounded.duals import Newton

TOLERANCE = 0.02


def problem(rows, target, loss="logistic", lambda2=6e-3, scale=3.0):
    x = torch.linspace(-2, 2, rows)[:, None]
    return Small(x, target(x[:, 0]), loss, lambda2 / 2, lambda2, scale)


def band(half_width, centre=0.0):
    return lambda x: torch.where((x - centre).abs() < half_width, 1.0, -1.0)


BUMP = problem(21, band(0.7))
OTHERS = {
    "off centre": problem(25, band(0.6, centre=0.5)),
    "wide": problem(31, band(1.1), scale=4.0),
    "warm": problem(21, band(0.7), lambda2=2e-2),
    "cold": problem(21, band(0.7), lambda2=6e-4),
    "squared": problem(21, band(0.7), "squared", scale=2.0),
    "hinge": problem(21, band(0.7), "smoothed_hinge"),
    "stripes": problem(33, lambda x: (3 * x).cos().sign(), lambda2=4e-3),
    "bell": problem(40, lambda x: 2 * (-2 * x**2).exp() - 1, "squared", lambda2=4e-3),
    "sine": problem(30, lambda x: (3 * x).sin(), "huber", lambda2=4e-3),
}


def converged_error(small, seed, **options):
    model = small.model(4096)
    assert small.optimizer(model, seed=seed, **options).fit(progress=False).converged
    return small.error(model)


@pytest.mark.parametrize("seed", range(6))
def test_a_bump_converges_to_the_optimum_on_every_seed(seed):
    assert converged_error(BUMP, seed) < TOLERANCE


@pytest.mark.parametrize("name", OTHERS)
def test_so_do_other_problems_with_several_modes(name):
    assert max(converged_error(OTHERS[name], seed) for seed in range(2)) < TOLERANCE


def test_travel_would_have_left_the_masses_wrong():
    careless = tuned(unseen_share=math.inf)
    assert any(converged_error(OTHERS["warm"], seed, kind=careless) > TOLERANCE for seed in (0, 1))


@pytest.mark.parametrize("lambda2", [1e-3, 4e-4])
def test_newton_steps_do_not_stall_on_a_cold_problem(lambda2):
    small = problem(25, band(0.6, centre=0.5), lambda2=lambda2)
    start = torch.zeros_like(small.problem.loss.targets)
    passes = small.quadrature.ascend(start, torch.Generator(), Newton())
    assert any(gap < 1e-12 for _, gap in islice(passes, 50))
