"""scale="auto" on raw data."""

import copy
import io
import pickle
from functools import cache

import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine, make_circles, make_moons
from sklearn.linear_model import LinearRegression

from tests.support import assert_same_bits, automatic, fitted, rms, seeded, sine, snapshot, stepped
from torch_psdca import PSDCA, MeanFieldNet

(X, Y), (X_TEST, Y_TEST) = sine(120), sine(300, seed=1)


def halves(load):
    x, y = (torch.as_tensor(values) for values in load(return_X_y=True))
    return (x[::2], y[::2]), (x[1::2], y[1::2])


def test_raw_targets_in_a_plain_loop_are_level_with_least_squares():
    train, (x, y) = halves(load_diabetes)
    model, optimizer = automatic(train, particles=1000, loss=torch.nn.MSELoss())
    stepped(model, optimizer, 30)
    linear = torch.as_tensor(LinearRegression().fit(*train).predict(x))
    assert rms(model(x)[:, 0] - y) < 1.05 * rms(linear - y)


@pytest.mark.parametrize(
    ("load", "outputs", "loss"),
    [(load_breast_cancer, 1, "logistic"), (load_wine, 3, "cross_entropy")],
)
def test_raw_columns_classify(load, outputs, loss):
    train, (x, y) = halves(load)
    logits = fitted(train, outputs, loss=loss)[0](x)
    assert ((logits.argmax(1) if outputs > 1 else logits[:, 0] > 0) == y).double().mean() > 0.94


def test_outputs_in_different_units_are_each_fitted():
    def targets(x):
        return torch.stack([1e4 + 500 * x[:, 0].tanh(), 1e-3 * x[:, 1], 7 + 0 * x[:, 2]], 1)

    model, optimizer = automatic((X, targets(X)), 3)
    stepped(model, optimizer, 30)
    errors = model(X_TEST) - targets(X_TEST)
    assert (errors.square().mean(0).sqrt() <= 0.15 * targets(X_TEST).std(0)).all()


@cache
def clean_predictions():
    return fitted((X, Y))[0](X_TEST)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.double() * torch.tensor([1e-6, 1, 1e5]) + torch.tensor([0, 1.7e9, -3e5]),
        lambda x: (1000 * x).long() + 1_700_000_000_000,
        lambda x: ((100 * x).long() + 1_700_000_000).to(torch.uint32),
        lambda x: torch.cat([x, torch.full_like(x, 0.1 if x is X else 8)], 1),
    ],
    ids=["offsets and units", "timestamps", "unsigned", "constant in training"],
)
def test_columns_in_any_units_give_the_clean_fit(form):
    clean, raw = clean_predictions(), fitted((form(X), Y))[0](form(X_TEST))
    assert rms(raw - clean) < 0.05
    assert rms(raw[:, 0] - Y_TEST) < 0.12


def test_a_column_that_never_varied_has_no_effect():
    model, _ = fitted((torch.nn.functional.pad(X, (0, 1), value=3), Y))
    assert_same_bits(*(model(torch.nn.functional.pad(X, (0, 1), value=v)) for v in (3, 8e6)))


def test_an_outlier_among_the_inputs_does_no_harm():
    model, _ = fitted((X.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(1e6)), Y))
    assert rms(model(X_TEST)[:, 0] - Y_TEST) < 0.15


def test_an_outlier_among_the_targets_counts_as_the_loss_says():
    spiked = Y.index_fill(0, torch.tensor(5), 1e4)
    assert rms(fitted((X, spiked), loss="huber")[0](X_TEST)[:, 0] - Y_TEST) < 0.3
    model, _ = fitted((X, spiked), 1, 100, "relu")
    assert model(X).mean().item() == pytest.approx(spiked.mean().item(), rel=0.02)


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_a_common_target_far_from_the_others_is_reached(loss):
    y = (1 + 0.05 * Y).masked_fill(X[:, 0] > 0.4, 60)
    model, _ = fitted((X, y), 1, 100, "relu", loss=loss)
    assert model(X_TEST)[X_TEST[:, 0] > 0.8].mean().item() == pytest.approx(60, rel=0.1)


def test_counts_far_from_one_are_fitted_by_their_log_rate():
    rates = (7 + X[:, :1].tanh()).exp()
    model, _ = fitted((X, torch.poisson(rates, seeded())), loss=torch.nn.PoissonNLLLoss())
    assert rms(model(X) - rates.log()) < 0.04


def test_the_gap_refers_to_the_standardised_problem():
    settings = {"loss": "squared", "lambda1": 1e-2, "lambda2": 1e-2, "seed": 0}
    model, optimizer = fitted((5 + 10 * X, 3 * Y - 20), **settings)
    x, y = ((v - v.mean(0)) / v.std(0, correction=0) for v in (X, Y))
    by_hand = MeanFieldNet(3, num_particles=400, scale=model.scale)
    PSDCA(by_hand, (2 / 3**0.5 * x, y), **settings).fit(progress=False)
    standard = (model(5 + 10 * X) + 20 - 3 * Y.mean()) / (3 * Y.std(correction=0))
    error = rms(standard - by_hand(2 / 3**0.5 * x))
    assert error < min(0.05, 2 * optimizer.certify().prediction_error)


@pytest.mark.parametrize("way", ["state_dict", "pickle", "deepcopy"])
def test_a_run_goes_on_with_the_same_bits(way):
    first = automatic((100 * X, 50 + Y), particles=100)
    stepped(*first)
    if way == "state_dict":
        second, file = automatic((100 * X, 50 + Y), particles=100), io.BytesIO()
        torch.save([part.state_dict() for part in first], file)
        for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
            part.load_state_dict(state)
    else:
        second = pickle.loads(pickle.dumps(first)) if way == "pickle" else copy.deepcopy(first)
    assert_same_bits(snapshot(*second), snapshot(*first))
    assert_same_bits(stepped(*second), stepped(*first))
    assert_same_bits(second[0](100 * X), first[0](100 * X))


@pytest.mark.parametrize(("make", "seed"), [(make_moons, 0), (make_circles, 3), (make_circles, 6)])
def test_separable_classes_converge_soon_and_confidently(make, seed):
    x, y = map(torch.as_tensor, make(600, noise=0.04, random_state=0))
    model, optimizer = automatic((x[:400], y[:400]), particles=1000, loss="logistic", seed=seed)
    assert optimizer.fit(max_epochs=100, progress=False).converged
    assert (model(x[400:])[:, 0] * (2 * y[400:] - 1) > 0).double().mean() > 0.96
