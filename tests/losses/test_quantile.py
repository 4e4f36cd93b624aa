"""Quantiles and counts, against closed forms."""

import pytest
import torch
from scipy import integrate, stats

from tests.support import assert_same_bits, automatic, gaussian, rms, seeded, snapshot, stepped
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.losses.quantile import Quantile
from torch_psdca.sklearn import MeanFieldRegressor

X, NEW = gaussian(300, 2), gaussian(300, 2, seed=1)
Y = 100 + 10 * X[:, 0] + gaussian(300, 1, seed=2)[:, 0]
LOSS = Quantile(levels=(0.2, 0.9), width=0.3)


def test_it_is_the_pinball_loss_under_logistic_noise():
    def pinball(noise, level):
        error = 0.4 + noise
        return max(level * error, (level - 1) * error) * stats.logistic.pdf(noise, scale=0.3)

    exact = sum(integrate.quad(pinball, -15, 15, (tau,), points=[-0.4])[0] for tau in LOSS.levels)
    assert LOSS.value(torch.zeros(1, 2), torch.full((1, 2), 0.4)).item() == pytest.approx(exact)


def test_its_derivatives_and_conjugate_agree_with_autograd():
    predictions, targets = X.double().requires_grad_(), NEW.double()
    values = LOSS.value(predictions, targets)
    (slopes,) = torch.autograd.grad(values.sum(), predictions, create_graph=True)
    (curvatures,) = torch.autograd.grad(slopes.sum(), predictions)
    torch.testing.assert_close(LOSS.derivative(predictions, targets), slopes)
    torch.testing.assert_close(LOSS.curvature(predictions, targets), curvatures)
    torch.testing.assert_close(LOSS.inverse_derivative(slopes, targets), predictions)
    torch.testing.assert_close(
        LOSS.conjugate(slopes, targets), (slopes * predictions).sum(1) - values
    )
    assert LOSS.project(torch.tensor([[-5.0, 5.0]]), targets)[0].tolist() == pytest.approx(
        [-0.2, 0.1]
    )


def test_the_tilts_undo_the_smoothing_of_skewed_residuals():
    residuals = gaussian(4000, 1).double().exp()
    loss = LOSS.for_residuals(residuals[:, 0], rows=100, least_noise=0)
    at_quantiles = residuals.quantile(torch.tensor(LOSS.levels).double()).expand(4000, -1)
    assert loss.derivative(at_quantiles, residuals).mean(0).abs().max() < 1e-6


@pytest.mark.parametrize("neuron", ["relu", "gated"])
def test_a_run_reaches_the_quantiles_in_their_order_and_is_certified(neuron):
    model, optimizer = automatic((X, Y), 2, 200, neuron, loss="quantile", quantile=[0.9, 0.1])
    assert optimizer.fit(progress=False).converged
    exact = 100 + 10 * X[:, :1] + torch.tensor([1.28, -1.28])
    assert rms(model(X) - exact) < 0.6  # The noise has a deviation of 1.
    assert 0 < optimizer.certify().prediction_error < 0.1  # In deviations of the target.
    far = MeanFieldNet.from_state_dict(model.state_dict())(1000 * NEW)
    assert (far[:, 0] >= far[:, 1]).all()
    with pytest.raises(ValueError, match="quantiles"):
        optimizer.predictive()


def test_a_resumed_run_keeps_its_smoothing():
    first, second = (automatic((X, Y), 1, 32, "relu", loss="quantile", lambda2=0.1) for _ in "ab")
    saved = first[1].state_dict()
    saved["psdca"]["smoothing"]["width"] *= 2  # As another release might have chosen.
    first[1].load_state_dict(saved)
    stepped(*first, 1)
    for part, source in zip(second, first, strict=True):
        part.load_state_dict(source.state_dict())
    assert second[1].state_dict()["psdca"]["smoothing"] == saved["psdca"]["smoothing"]
    assert_same_bits(snapshot(*second), snapshot(*first))
    assert_same_bits(stepped(*second, 1), stepped(*first, 1))
    with pytest.raises(ValueError, match="another problem"):
        automatic((X, Y), 1, 32, "relu", loss="quantile", quantile=0.6)[1].load_state_dict(saved)


def test_the_named_poisson_loss_is_pytorchs():
    counts = torch.poisson(X[:, 0].exp(), seeded())
    losses = "poisson", torch.nn.PoissonNLLLoss()
    runs = [automatic((X, counts), 1, 32, "relu", loss=loss) for loss in losses]
    torch.testing.assert_close(*(stepped(*run, 2) for run in runs))


@pytest.mark.parametrize(
    ("options", "y", "named"),
    [
        ({"loss": "poisson"}, -Y, "negative"),
        ({"loss": "quantile", "quantile": 1}, Y, "between 0 and 1"),
        ({"loss": "quantile", "quantile": [0.5, -0.1]}, Y, "between 0 and 1"),
        ({"loss": "quantile", "quantile": []}, Y, "between 0 and 1"),
        ({"loss": "quantile"}, X, "one target"),
        ({"loss": "squared", "quantile": 0.9}, Y, 'needs loss="quantile"'),
    ],
)
def test_what_cannot_be_fitted_is_named(options, y, named):
    with pytest.raises(ValueError, match=named):
        PSDCA(MeanFieldNet(2), (X, y), **options)
    if options["loss"] != "squared":  # A grid search may set a parameter that has no effect.
        with pytest.raises(ValueError, match=named):
            MeanFieldRegressor(**options).fit(X.numpy(), y.numpy())
