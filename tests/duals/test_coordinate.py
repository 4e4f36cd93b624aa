import pytest
import torch

from tests.support import make_problem, seeded
from torch_psdca.core.weights import Weights
from torch_psdca.losses import RowLoss, resolve_loss
from torch_psdca.network.features import Features
from torch_psdca.solvers.bounded.duals.coordinate import Coordinate, maximise, maximise_coupled


def test_a_dual_raised_by_n_lambda2_tilts_the_weights_by_the_features():
    h = torch.tensor([-1, 0.2, 0.9], dtype=torch.float64)
    # δ = (f − y)/(1 + 1/(nλ2)), so this target makes δ = nλ2 = 0.01.
    problem = make_problem(torch.zeros(1, 1), (h.mean() - 1.01)[None])
    features = Features(h[:, None, None], torch.ones(3, 1, dtype=torch.float64))
    duals, weights, *_ = Coordinate().reweight(
        problem, features, Weights.equal(3, h.device), torch.zeros(1, 1).double(), None, 1.0
    )
    assert float(duals) == pytest.approx(0.01)
    torch.testing.assert_close(weights.values, torch.tensor([1, -0.2, -0.9]).double().softmax(0))


def test_the_step_shrinks_with_the_scale_and_the_outputs():
    problem = make_problem(torch.zeros(4, 1), torch.ones(4, 2), scale=3.0)
    features = Features(torch.zeros(5, 4, 1), torch.ones(5, 2))
    weights, duals = Weights.equal(5, torch.device("cpu")), torch.zeros(4, 2).double()
    result = Coordinate().reweight(problem, features, weights, duals, torch.tensor([1]), 1.0)
    duals[1] = -1 / (1 + 2 * 9 / (4 * 1e-2))
    torch.testing.assert_close(result.duals, duals)


@pytest.mark.parametrize("stiffness", [1e-3, 1.0, 1e3, 1e9])
def test_the_logistic_solve_matches_bisection(stiffness):
    generator = seeded()
    f = torch.cat([torch.tensor([100.0, -100, 0, 0]), 5 * torch.randn(60, generator=generator)])
    start = torch.cat([torch.tensor([1.0, 0, 0, 1]), torch.rand(60, generator=generator)])
    f, start = f.double()[:, None], start.double()[:, None]
    low, high = torch.zeros_like(f), torch.ones_like(f)
    for _ in range(60):
        s = (low + high) / 2
        rising = -s.logit() - f - stiffness * (s - start) > 0
        low, high = torch.where(rising, s, low), torch.where(rising, high, s)
    best, _ = maximise(RowLoss(resolve_loss("logistic"), torch.ones_like(f)), f, -start, stiffness)
    torch.testing.assert_close(best, -s, atol=1e-10, rtol=0)


@pytest.mark.parametrize("stiffness", [1e-3, 1.0, 1e3, 1e6])
def test_the_softmax_solve_on_two_classes_is_the_logistic_one(stiffness):
    f = torch.cat([torch.tensor([40.0, -40, 0]), 5 * torch.randn(60, generator=seeded())])
    start = torch.cat([torch.tensor([1.0, 0, 0]), torch.rand(60, generator=seeded(1))])
    f, start, signs = f.double()[:, None], start.double()[:, None], torch.tensor([1.0, -1])
    expected, _ = maximise(
        RowLoss(resolve_loss("logistic"), torch.ones_like(f)), f, -start, 2 * stiffness
    )
    first = (signs > 0).double().expand(len(f), 2)
    loss = RowLoss(resolve_loss("cross_entropy"), first)
    best, _ = maximise_coupled(loss, f * signs / 2, -start * signs, stiffness)
    torch.testing.assert_close(best, expected * signs, atol=1e-9, rtol=0)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_the_effort_changes_no_result(loss):
    x = torch.randn(20, 2, generator=seeded()).double()
    problem = make_problem(x, x[:, 0].sign(), loss, lambda2=1e-3)
    features = problem.feature_map.features(torch.randn(50, 3, generator=seeded()).double())
    arguments = problem, features, Weights.equal(50, x.device), 0 * problem.loss.targets, None, 1.0
    least, most = (Coordinate().reweight(*arguments, effort) for effort in (1, 100))
    torch.testing.assert_close(least.duals, most.duals, rtol=0, atol=0)
    assert (least.effort == 1) == (loss == "squared")
