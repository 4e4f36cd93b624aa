"""The automatic settings on dull and awkward data, for both kinds of neuron."""

import pytest
import torch
from sklearn.linear_model import LinearRegression, RidgeCV

from tests.support import both_neurons, fitted, gaussian, rms, seeded, sine
from torch_psdca import PSDCA
from torch_psdca.evidence import relevance


@both_neurons
def test_pure_noise_is_fitted_no_worse_than_by_a_constant(neuron):
    x, y = gaussian(1500, 5), gaussian(1500, 1, seed=1)
    model, _ = fitted((x, y), neuron=neuron)
    assert rms(model(x) - y) < 1.002 * y.std()
    assert rms(model(gaussian(1000, 5, seed=2))) < 0.1


@both_neurons
def test_labels_of_pure_noise_get_their_base_rate(neuron):
    x, y = gaussian(1000, 5), torch.rand(1000, generator=seeded(1)) < 0.05
    chances = fitted((x, y), neuron=neuron, loss="logistic")[0](gaussian(500, 5, seed=2)).sigmoid()
    assert rms(chances - y.float().mean()) < 1.5 * (0.05 * 0.95 * 5 / 1000) ** 0.5  # A line has 1.


@both_neurons
def test_a_line_is_fitted_nearly_as_by_least_squares_and_more_rows_help(neuron):
    x, new, errors = gaussian(1500, 5), gaussian(1000, 5, seed=2), []
    y = x.sum(1) / 2 + gaussian(1500, 1, seed=1)[:, 0]
    for rows in (375, 1500):
        errors.append(
            rms(fitted((x[:rows], y[:rows]), neuron=neuron)[0](new)[:, 0] - new.sum(1) / 2)
        )
        linear = torch.as_tensor(LinearRegression().fit(x[:rows], y[:rows]).predict(new))
        assert 1 + errors[-1] ** 2 < 1.04 * (1 + rms(linear - new.sum(1) / 2) ** 2)
    assert errors[1] < errors[0]


@both_neurons
@pytest.mark.parametrize("copies", [10])
def test_copies_of_the_rows_give_the_same_model_and_band(neuron, copies):
    (x, y), (new, truth) = sine(150), sine(500, seed=1)
    y = y + 0.3 * gaussian(150, 1, seed=2)[:, 0]
    once, again = (fitted((x.repeat(k, 1), y.repeat(k)), neuron=neuron)[1] for k in (1, copies))
    assert again.param_groups[0]["lambda2"] == pytest.approx(once.defaults["lambda2"], rel=0.1)
    (mean, std), (other, other_std) = (run.predictive()(new) for run in (once, again))
    assert rms(mean - other) < 0.6 * rms(mean[:, 0] - truth)
    assert float(other_std.mean()) == pytest.approx(float(std.mean()), rel=0.1)


@both_neurons
def test_noisy_outputs_do_not_spoil_a_clean_one(neuron):
    x, new = gaussian(400, 3), gaussian(500, 3, seed=1)
    y = (x[:, :1] + x[:, 1:2]).sin() + torch.logspace(-2, 1, 6) * gaussian(400, 6, seed=2)
    models = [fitted((x, y[:, :k]), k, neuron=neuron)[0] for k in (1, 6)]
    alone, together = (rms(m(new)[:, 0] - (new[:, 0] + new[:, 1]).sin()) for m in models)
    assert together < 2 * alone


@both_neurons
def test_few_rows_of_many_columns_are_fitted_nearly_as_by_ridge_regression(neuron):
    factors = gaussian(350, 3)
    x, y = factors @ gaussian(3, 2000, seed=1) + gaussian(350, 2000, seed=2), factors.sum(1)
    y = y + 0.1 * gaussian(350, 1, seed=3)[:, 0]
    ridge = torch.as_tensor(RidgeCV().fit(x[:50], y[:50]).predict(x[50:]))
    model, _ = fitted((x[:50], y[:50]), neuron=neuron)
    assert rms(model(x[50:])[:, 0] - y[50:]) < 1.5 * rms(ridge - y[50:])


@both_neurons
def test_a_loss_that_is_flat_at_its_target_converges(neuron):
    (x, y), (new, truth) = sine(150), sine(300, seed=1)
    y = y + 0.2 * gaussian(150, 1, seed=2)[:, 0]
    model, _ = fitted((x, y), neuron=neuron, loss=lambda f, y: (f - y) ** 4)
    assert rms(model(new)[:, 0] - truth) < 0.2


@both_neurons
def test_useless_columns_cost_little_and_have_little_relevance(neuron):
    x, noise = gaussian(900, 23), 0.2 * gaussian(900, 1, seed=1)[:, 0]
    y = (2 * x[:, 0]).sin() + x[:, 1] * x[:, 2].tanh() + noise
    clean, padded = (fitted((x[:400, :k], y[:400]), neuron=neuron)[0] for k in (3, 23))
    errors = [rms(m(x[400:, : m.in_features])[:, 0] - y[400:]) for m in (clean, padded)]
    assert errors[1] < 1.25 * errors[0]
    assert padded.relevance()[:3].sum() > 0.95


@both_neurons
def test_a_loss_that_depends_on_the_targets_size_is_minimised_as_written(neuron):
    x = gaussian(600, 1)
    y = 100 + 10 * gaussian(600, 1, seed=1)
    weights = torch.where(y > 110, 10.0, 1.0)
    model, _ = fitted((x, y), neuron=neuron, loss=lambda f, y: (1 + 9 * (y > 110)) * (f - y) ** 2)
    assert model(x).mean().item() == pytest.approx(float(weights.T @ y / weights.sum()), abs=1)


@both_neurons
@pytest.mark.parametrize(
    ("loss", "link", "size"),
    [
        (lambda f, y: ((f - y) / y) ** 2, lambda f: f, 90),
        (lambda f, y: y * (-f).exp() + f, torch.exp, 9000),
    ],
    ids=["relative", "gamma"],
)
def test_the_size_of_the_targets_does_not_matter(neuron, loss, link, size):
    x = gaussian(200, 2)
    mean = (0.3 * x[:, :1].tanh()).exp()
    y = size * mean * (1 + 0.05 * gaussian(200, 1, seed=1))
    assert rms(link(fitted((x, y), neuron=neuron, loss=loss)[0](x)) / size - mean) < 0.03


@both_neurons
@pytest.mark.parametrize(("code", "share"), [(-9999, 0.05), (1e30, 0.2)])
def test_a_code_for_a_missing_value_costs_only_its_rows(neuron, code, share):
    (x, y), (new, truth) = sine(300), sine(300, seed=1)
    x[: int(300 * share), 0] = code
    assert rms(fitted((x, y), neuron=neuron)[0](new)[:, 0] - truth) < 0.25 * truth.std()


@both_neurons
def test_rare_large_targets_keep_their_mean(neuron):
    x, chances = gaussian(2000, 3), torch.rand(2000, 1, generator=seeded(1))
    y = (chances < 0.025) * 1000 * gaussian(2000, 1, seed=2).exp()
    assert (fitted((x, y), neuron=neuron)[0](x).mean() / y.mean()).item() == pytest.approx(
        1, abs=0.15
    )


@both_neurons
@pytest.mark.parametrize("change", ["a flag starts to vary", "units", "labels"])
def test_a_warm_start_on_changed_data_is_as_good_as_a_cold_one(neuron, change):
    x, y = sine(400)
    x[:, 2] = (x[:, 2] > 0) * (torch.arange(400) >= 100)
    y, loss, first = y + 2 * x[:, 2], "squared", slice(100 if "flag" in change else None)
    model, _ = fitted((x[first], y[first]), neuron=neuron)
    if change == "units":
        x, y = 50 * x + 7, 1000 * y
    if change == "labels":
        y, loss = (y + 0.5 * gaussian(400, 1, seed=1)[:, 0]).sign(), "logistic"
    last = PSDCA(model, (x, y), loss=loss, seed=1, warm_start=True).fit(progress=False).history[-1]
    cold = fitted((x, y), neuron=neuron, loss=loss)[0]
    if change == "labels":
        warm, cold = (torch.nn.functional.softplus(-y * m(x)[:, 0]).mean() for m in (model, cold))
        assert last.loss == pytest.approx(warm.item(), rel=1e-3)
        assert warm < 1.1 * cold
    else:
        assert rms(model(x)[:, 0] - y) < rms(cold(x)[:, 0] - y) + 0.02 * y.std()


def test_rows_without_noise_take_the_ridge_under_the_rounding_of_float32():
    x = gaussian(2800, 20).sign()
    y = x[:, :3].prod(1)
    model, _ = fitted((x[:800], y[:800]), loss="logistic")
    assert (model(x[800:])[:, 0].sign() == y[800:]).all()


@pytest.mark.parametrize("rows", [6, 40])
def test_the_slopes_of_the_evidence_are_autograds(rows):
    features, responses = gaussian(rows, 15).double(), gaussian(rows, 2, seed=1).double()
    ridge = torch.tensor(0.7, dtype=torch.float64)

    def surprise(features, ridge):
        kernel = features @ features.T + ridge * torch.eye(rows)
        fits = (responses * torch.linalg.solve(kernel, responses)).sum(0)
        return rows / 1.25 * (fits * ridge).log().sum() + 2 * (kernel / ridge).logdet()

    expected = torch.func.grad(surprise, (0, 1))(features, ridge)
    found = relevance.surprise_slopes(features, responses, ridge, rows_a_row=1.25)
    torch.testing.assert_close(found, expected)
