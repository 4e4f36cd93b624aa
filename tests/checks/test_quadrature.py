"""Algorithm 1 and its quadrature, which the other tests take as the truth."""

import math
from dataclasses import replace
from itertools import islice

import pytest
import torch

from benchmarks.quadrature import Quadrature
from tests.support import SIDES, WAVE, make_problem, sample, seeded


@pytest.mark.parametrize("width", [1, 2])
def test_the_prior_has_its_closed_form(width):
    x, y = sample(6, width)
    problem = make_problem(x.double(), y, lambda1=0.3, lambda2=0.02)
    quadrature, zero = Quadrature(problem), torch.zeros_like(problem.loss.targets)
    dual = -0.02 * (width + 1) / 2 * math.log(2 * math.pi * 0.02 / 0.6)
    assert quadrature.dual(zero) == pytest.approx(dual, abs=1e-12)
    assert quadrature.primal(zero) == pytest.approx(
        dual + float(y.double().square().mean()) / 2, abs=1e-12
    )


def test_predictions_are_the_duals_gradient_and_do_not_depend_on_the_grid():
    duals = 0.7 * WAVE.duals
    step = 1e-5 * torch.randn(duals.shape, generator=seeded(), dtype=torch.float64)
    quadrature = WAVE.quadrature
    predictions = quadrature.predictions(duals)
    slope = (predictions - duals - WAVE.problem.loss.targets) / len(duals)
    change = (quadrature.dual(duals + step) - quadrature.dual(duals - step)) / 2
    assert change == pytest.approx(float((slope * step).sum()), rel=1e-6)
    other = Quadrature(WAVE.problem, nodes=301, radius=11).predictions(duals)
    torch.testing.assert_close(other, predictions, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("small", "smoothness"),
    [(WAVE, 1), (SIDES, 1 / 4), (replace(WAVE, neuron="gated", lambda1=0.1, lambda2=0.05), 1)],
    ids=["squared", "logistic", "three parameters"],
)
def test_the_gap_falls_linearly_at_least_at_the_papers_rate(small, smoothness):
    quadrature, rows = (
        Quadrature(small.problem, nodes=61 if small.neuron == "gated" else None),
        len(small.x),
    )
    start = torch.zeros_like(small.problem.loss.targets)
    first = quadrature.primal(start) - quadrature.dual(start)
    rate = rows / (2 * (rows + smoothness / small.lambda2))  # For a pass of n steps.
    allowed = math.ceil(math.log(first / 1e-10) / rate)
    for passes, (duals, gap) in enumerate(islice(quadrature.ascend(start, seeded()), allowed), 1):
        assert gap <= 2 * first * math.exp(-rate * passes)
        if gap < 1e-10:
            assert quadrature.primal(duals) - quadrature.dual(duals) == pytest.approx(
                gap, abs=1e-13
            )
            torch.testing.assert_close(duals, small.duals, rtol=0, atol=1e-4)
            return
    pytest.fail(f"the gap is {gap} after {allowed} passes")


def test_what_the_grid_cannot_do_is_refused():
    x, y = sample()
    with pytest.raises(ValueError, match="up to 3 parameters"):
        Quadrature(make_problem(x.double(), y))
    with pytest.raises(ValueError, match="too many"):
        Quadrature(WAVE.problem, nodes=100_000)
    with pytest.raises(ValueError, match="radius"):
        Quadrature(WAVE.problem, radius=3).predictions(WAVE.duals)
    with pytest.raises(ValueError, match="nodes"):
        Quadrature(WAVE.problem, nodes=21).predictions(WAVE.duals)
