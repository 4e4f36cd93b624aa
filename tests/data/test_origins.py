"""Rows that are not independent: copies, draws, groups and later dates."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Dataset

from tests.batches.runs import start
from tests.support import assert_same_bits, gaussian, rms
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.evidence.groups import GroupNoise
from torch_psdca.sklearn import MeanFieldRegressor

X = gaussian(600, 3).double()
Y = X[:, 0].sin() + X[:, 1] + gaussian(600, 1, seed=1)[:, 0]


def fit(x, y, **options):
    return MeanFieldRegressor(num_particles=64, random_state=0).fit(x, y, **options)


def covered(model, x, y):
    mean, std = model.predict(x, return_std=True)
    return np.mean(abs(mean - y) < 1.645 * std)


def test_copies_with_an_identifier_give_nearly_the_model_and_band_of_the_originals():
    x, rows = pd.DataFrame(X.numpy(), columns=list("abc")), np.arange(100).repeat(4)
    mean, std = fit(x[:100], Y[:100].numpy()).predict(x[100:], return_std=True)
    for own, new in (([f"r{row}" for row in range(400)], "new"), (np.arange(400), 200)):
        model = fit(x.iloc[rows].assign(id=own), Y[rows].numpy())
        found_mean, found_std = model.predict(x[100:].assign(id=new), return_std=True)
        assert rms(Y[100:] - torch.tensor(found_mean)) < 1.07 * rms(Y[100:] - torch.tensor(mean))
        assert found_std.mean() == pytest.approx(std.mean(), rel=0.15)


@pytest.mark.parametrize("rows", [12, 40])
def test_copies_of_a_few_measured_rows_give_the_model_of_the_originals(rows):
    once, copied = (fit(X[:rows].repeat(k, 1).numpy(), Y[:rows].repeat(k).numpy()) for k in (1, 5))
    apart = once.predict(X.numpy()) - copied.predict(X.numpy())
    assert apart.std() < 0.15  # The noise is 1.


def test_more_copies_than_a_sample_holds_leave_the_band_as_it_is(monkeypatch):
    monkeypatch.setattr("torch_psdca.data.sample.most_rows", lambda budget: 500)
    once, copied = (fit(X[:20].repeat(k, 1).numpy(), Y[:20].repeat(k).numpy()) for k in (1, 200))
    _, expected = once.predict(X.numpy(), return_std=True)
    _, found = copied.predict(X.numpy(), return_std=True)
    assert found.mean() == pytest.approx(expected.mean(), rel=0.1)


def test_with_a_given_scale_a_sample_of_the_copies_gives_the_band_of_all(monkeypatch):
    model = MeanFieldNet(3, num_particles=64, neuron="relu", scale=3.0)
    data = X[:60].repeat(100, 1), Y[:60].repeat(100)
    optimizer = PSDCA(model, data, loss="squared", lambda1=1e-2, lambda2=1e-2, seed=0)
    optimizer.fit(progress=False)
    _, expected = optimizer.predictive()(X)
    monkeypatch.setattr("torch_psdca.data.sample.most_rows", lambda budget: 2000)
    _, found = optimizer.predictive()(X)
    assert found.mean().item() == pytest.approx(expected.mean().item(), rel=0.1)


def test_the_repeats_of_a_truth_table_are_real():
    bits = torch.cartesian_prod(*[torch.tensor([-0.5, 0.5])] * 4)
    y = (bits[:, 0] * bits[:, 1] * bits[:, 2]).sign()
    model = fit(bits.repeat(10, 1).numpy(), y.repeat(10).numpy())
    np.testing.assert_allclose(model.predict(bits.numpy()), y, atol=0.1)


class Jittered(Dataset):
    def __len__(self):
        return 150

    def __getitem__(self, row):
        return X[row] + 0.01 * torch.randn(3), Y[row]


def test_the_draws_of_a_row_count_as_one():
    bands = []
    for data, draws in ((Jittered(), 5), ((X[:150], Y[:150]), None)):
        model = MeanFieldNet(3, num_particles=64, neuron="relu", scale="auto")
        optimizer = PSDCA(model, data, loss="squared", seed=0, draws=draws)
        optimizer.fit(progress=False)
        bands.append(optimizer.predictive()(X[150:]))
    assert rms(bands[0][0] - bands[1][0]) < 0.25
    assert bands[0][1].mean().item() == pytest.approx(bands[1][1].mean().item(), rel=0.15)


def test_whitening_and_the_design_effect_follow_the_groups_covariance():
    groups, roots = torch.tensor([4, 1, 4, 4, 1, 7]), gaussian(6, 1).double().abs()
    noise = GroupNoise(groups, roots, ratio=3.0)
    covariance = (torch.eye(6) + 3 * (groups == groups[:, None]) * roots * roots.T) / 4
    whitened = noise.whitened(noise.whitened(covariance).T)
    torch.testing.assert_close(whitened, torch.eye(6).double())
    assert noise.log_volume == pytest.approx(covariance.logdet().item())
    assert noise.design_effect(roots) == pytest.approx(
        roots.T @ covariance @ roots / (roots.T @ roots)
    )


def test_a_group_is_held_out_whole_and_its_label_gets_no_input():
    groups = np.arange(5000) % 7
    x = pd.DataFrame({"site": pd.Categorical(groups), "z": gaussian(5000, 1)[:, 0]})
    model = MeanFieldNet.for_data(x, num_particles=16)
    _, optimizer = start((x, x["z"] + groups), model=model, groups=[f"site {g}" for g in groups])
    is_held_out = optimizer._problem().split.is_held_out.numpy()
    assert len(set(groups[is_held_out])) == 1
    assert not set(groups[is_held_out]) & set(groups[~is_held_out])
    assert not len(model.standardisation.encoding.level_code)


@pytest.mark.parametrize(
    ("groups", "named"),
    [
        (range(19), "19 labels, but the data has 20 rows"),
        (["one"] * 20, "a single group"),
        ([None, *range(19)], "no label in row 0"),
        (np.eye(20), "one label a row"),
        ("subject", "a label for each row"),
    ],
)
def test_bad_groups_are_named(groups, named):
    with pytest.raises(ValueError, match=named):
        fit(X[:20].numpy(), Y[:20].numpy(), groups=groups)
    with pytest.raises(ValueError, match=named):
        PSDCA(MeanFieldNet(3, scale=9.0), (X[:20], Y[:20]), loss="squared", groups=groups)


def days(rows):
    return pd.DataFrame({"day": pd.date_range("2020", periods=rows), "z": X[:rows, 0]})


def test_a_trend_goes_on_past_the_last_date():
    y = np.arange(500) / 50 + X[:500, 0].numpy() + 0.3 * X[:500, 1].numpy()
    model = fit(days(400), y[:400])
    assert np.std(model.predict(days(500)[400:]) - y[400:]) < 0.45  # Held, it would be 0.65.


def test_past_the_last_date_a_wandering_level_is_held_and_the_band_widens():
    y = np.sin(np.arange(600) / 40) + X[:, 0].numpy() + 0.1 * X[:, 1].numpy()
    model = pickle.loads(pickle.dumps(fit(days(400), y[:400])))
    assert covered(model, days(600)[400:], y[400:]) > 0.8
    dates = pd.Timestamp("2020") + pd.to_timedelta([399, 406, 406 + 7 * 50, 406 + 7 * 500], "D")
    mean, std = model.predict(pd.DataFrame({"day": dates, "z": 0.0}), return_std=True)
    assert (std[1:] > 1.5 * std[:-1]).all()
    assert np.ptp(mean[1:]) < 0.3


def test_a_date_that_says_nothing_leaves_the_band_as_it_is():
    model = fit(days(300), Y[:300].numpy())
    share = covered(model, days(600)[300:], Y[300:].numpy())
    assert share == pytest.approx(0.9, abs=3 * (2 * 0.09 / 300) ** 0.5)


def test_a_warm_start_on_many_later_rows_moves_the_last_date():
    model = fit(days(100), Y[:100].numpy()).set_params(warm_start=True)
    for rows, last in ((104, 100), (130, 130)):
        fitted = model.fit(days(rows), Y[:rows].numpy()).model_
        encoding = fitted.standardisation.encoding
        assert (encoding.numbers(fitted.to_tensor(days(200))) <= encoding.ceiling).all(
            1
        ).sum() == last


def test_validation_rows_calibrate_a_band_of_too_few_training_rows():
    model = MeanFieldNet.for_data(days(8), num_particles=16)
    optimizer = PSDCA(model, (days(8), Y[:8]), loss="squared", seed=0)
    optimizer.step()
    mean, std = optimizer.predictive((days(200), Y[:200]))(days(200))
    covered = ((mean[:, 0] - Y[:200]).abs() < 1.645 * std[:, 0]).double().mean().item()
    assert covered == pytest.approx(0.9, abs=0.04)


def test_a_band_with_dates_loads_from_its_state_dict():
    model = MeanFieldNet.for_data(days(100), num_particles=16)
    optimizer = PSDCA(model, (days(100), torch.arange(100.0).sqrt()), loss="squared", seed=0)
    optimizer.step()
    first = optimizer.predictive()
    optimizer.step()
    second = optimizer.predictive()
    second.load_state_dict(first.state_dict())
    assert_same_bits(second(days(200)), first(days(200)))
