from itertools import islice

import pytest
import torch

from tests.support import make_problem, sample, seeded
from torch_psdca.core.conjugate_gradients import conjugate_gradients
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.duals import Newton
from torch_psdca.solvers.bounded.duals.calibration import calibrated


def setting(rows, loss="squared", **options):
    x, y = sample(rows)
    problem = make_problem(x.double(), y.sign() if loss == "logistic" else y, loss, **options)
    features = problem.feature_map.features(torch.randn(400, 4, generator=seeded(1)).double())
    return problem, features, Weights.equal(400, x.device), torch.zeros_like(problem.loss.targets)


def test_conjugate_gradients_solve_the_system_and_survive_a_zero_residual():
    root = torch.randn(6, 6, generator=seeded()).double()
    matrix, b = torch.eye(6) + root @ root.T, torch.arange(6.0).double()
    for right_side in (b, 0 * b):
        *_, (solution, _) = islice(conjugate_gradients(matrix.mv, right_side), 40)
        torch.testing.assert_close(solution, torch.linalg.solve(matrix, right_side))


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_a_short_step_is_the_damped_newton_step(loss):
    problem, features, weights, duals = setting(4, loss, lambda2=0.5)
    h = features.activations[:, :, 0]
    f = h.mean(0)[:, None]
    matrix = torch.eye(4) + 2 * problem.loss.curvature(f) * h.T.cov(correction=0) / (4 * 0.5)
    result = Newton().reweight(problem, features, weights, duals, None, 0.5)
    expected = 0.5 * torch.linalg.solve(matrix, problem.loss.derivative(f))
    torch.testing.assert_close(result.duals, expected)
    torch.testing.assert_close(result.weights.values, (-h @ expected / 2).softmax(0)[:, 0])


def test_a_long_step_keeps_half_of_the_sample():
    result = Newton().reweight(*setting(30, lambda2=1e-5), None, 1.0)
    assert 200 <= result.weights.effective_size < 300


def test_calibration_gives_the_weights_of_linear_response():
    problem, features, weights, duals = setting(30, lambda2=3)
    new, duals = calibrated(problem, features, weights, duals)
    h = features.activations[:, :, 0]
    torch.testing.assert_close(duals, problem.loss.derivative(features.combine(new.values)))
    energy = h @ duals[:, 0] / (30 * 3)
    torch.testing.assert_close(400 * new.values, 1 + energy.mean() - energy)


@pytest.mark.parametrize("lambda2", [1e-2, 1e-8])
def test_calibration_never_adds_to_the_mismatch_where_the_weights_cannot_follow(lambda2):
    problem, features, *start = setting(30, lambda2=lambda2)
    before, after = (
        problem.loss.derivative(features.combine(weights.values)) - duals
        for weights, duals in (start, calibrated(problem, features, *start))
    )
    assert after.norm() < 0.8 * before.norm()
