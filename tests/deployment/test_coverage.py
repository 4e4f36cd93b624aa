"""The 90% band where the rows are few, wide, weighted, or fitted very closely."""

import statistics

import pytest
import torch

from tests.support import gaussian, rms
from torch_psdca import PSDCA, MeanFieldNet


def band(x, y, model=None, **options):
    model = model or MeanFieldNet.for_data(x, num_particles=256)
    optimizer = PSDCA(model, (x, y), loss="squared", seed=0, **options)
    assert optimizer.fit(progress=False).converged
    return optimizer.predictive()


def coverage(predictive, x, y):
    mean, std = predictive(x)
    return float(((mean[:, 0] - y).abs() < 1.645 * std[:, 0]).float().mean())


def noise(rows, seed):
    return gaussian(rows, 1, 100 + seed)[:, 0]


def test_on_fifty_rows_of_a_smooth_function():
    shares = []
    for seed in range(6):
        x = gaussian(1050, 4, seed)
        y = x[:, 0].sin() + x[:, 1] * x[:, 2] / 2 + 0.3 * x[:, 3] + 0.3 * noise(1050, seed)
        shares.append(coverage(band(x[:50], y[:50]), x[50:], y[50:]))
    # One fit's share has a deviation of about 0.05, so the mean's standard error is 0.02.
    assert statistics.mean(shares) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("seed", range(2))
def test_on_more_columns_than_rows_of_which_two_matter(seed):
    x = gaussian(1100, 300, seed)
    y = x[:, 0] + x[:, 1] + 0.3 * noise(1100, seed)
    predictive = band(x[:100], y[:100])
    assert coverage(predictive, x[100:], y[100:]) > 0.8
    assert rms(predictive(x[100:])[0][:, 0] - y[100:]) < 0.4


def test_rows_of_negligible_weight_do_not_widen_it():
    x = gaussian(400, 3)
    is_light = torch.arange(400) >= 200
    y = x[:, 0].sin() + torch.where(is_light, 3, 0.3) * noise(400, 0)
    light, absent = (
        band(x, y, sample_weight=torch.where(is_light, weight, 1.0))(x) for weight in (1e-6, 0.0)
    )
    assert light[1].mean() / absent[1].mean() == pytest.approx(1, abs=0.1)
    assert rms(light[0] - absent[0]) < 0.05


def test_where_bounded_neurons_fit_the_rows_far_more_closely_than_new_ones():
    x = gaussian(1300, 6)
    y = x[:, 0].sin() * x[:, 1] + (x[:, 2] * x[:, 3]).tanh()
    model = MeanFieldNet(6, num_particles=256, scale=8.0)
    predictive = band(x[:300], y[:300], model, lambda1=2e-6, lambda2=4e-6)
    # The quantile of 300 residuals leaves a standard error of 0.02.
    assert coverage(predictive, x[300:], y[300:]) == pytest.approx(0.9, abs=0.05)
