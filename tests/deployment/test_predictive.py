import io
import pickle
import warnings

import pytest
import torch
from torch import nn

from tests.support import (
    assert_same_bits,
    automatic,
    both_neurons,
    fitted,
    gaussian,
    rms,
    seeded,
    sine,
)
from torch_psdca import PSDCA, MeanFieldNet

NOISE = 20.0


def noisy(rows, seed):
    x, y = sine(rows, seed)
    return 5 + x, 100 * y + NOISE * torch.randn(rows, generator=seeded(seed + 10))


@pytest.fixture(scope="module")
def run():
    return fitted(noisy(200, 0))


def test_intervals_cover_new_rows_and_widen_away_from_the_data(run):
    predictive, (x, y) = run[1].predictive(noisy(1000, 1)), noisy(4000, 2)
    mean, std = predictive(x)
    assert_same_bits(mean, run[0](x))
    covered = ((mean[:, 0] - y).abs() < 1.645 * std[:, 0]).double().mean()
    assert covered == pytest.approx(0.9, abs=3 * (0.09 / 1000 + 0.09 / 4000) ** 0.5)
    assert NOISE < std.mean() < 1.3 * NOISE
    assert predictive(x + 6)[1].mean() > 1.5 * std.mean()


def test_the_variance_is_the_laplace_formula_in_its_kernel_form():
    (x, y), (new, _) = sine(40), sine(30, seed=1)
    model = MeanFieldNet(3, num_particles=300, scale=4.0, dtype=torch.float64)
    optimizer = PSDCA(model, (x, y), loss="squared", lambda1=1e-2, lambda2=1e-2, seed=0)
    optimizer.step()
    predictive = optimizer.predictive((new, new[:, 0]))
    predictive.shape.limits.zero_()  # Even noise.
    rows = nn.functional.pad(torch.cat([x, new]).double(), (0, 1), value=1.0)
    c, ridge = (4 * (rows @ predictive.particles.T).tanh()).cov(correction=0), 40 * 1e-2
    explained = c[40:, :40] @ torch.linalg.solve(c[:40, :40] + ridge * torch.eye(40), c[:40, 40:])
    expected = predictive.noise * (1 + (c[40:, 40:] - explained).diag() / ridge).sqrt()
    torch.testing.assert_close(predictive(new)[1][:, 0], expected)


def test_it_saves_and_converts_like_any_module_and_does_not_grow_with_the_rows(run):
    x, _ = held_out = noisy(50, 1)
    predictive, file = run[1].predictive(held_out), io.BytesIO()
    torch.save(predictive.state_dict(), file)
    other = fitted(noisy(20, 3))[1].predictive(noisy(30, 4))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for copy in (other, pickle.loads(pickle.dumps(predictive))):
        assert_same_bits(copy(x), predictive(x))
    torch.testing.assert_close(other.double()(x)[1].float(), predictive(x)[1], rtol=1e-3, atol=0)
    assert_same_bits(predictive(x.numpy()), predictive(x))


def test_each_output_has_its_own_noise():
    def rows(count, seed):
        x, noise = sine(count, seed)[0], torch.randn(count, 2, generator=seeded(seed + 10))
        return x, x[:, :2] + noise * torch.tensor([0.1, 0.5])

    std = fitted(rows(200, 0), 2)[1].predictive(rows(500, 1))(rows(100, 2)[0])[1]
    torch.testing.assert_close(std.mean(0), torch.tensor([0.1, 0.5]), rtol=0.3, atol=0)


@both_neurons
def test_the_band_follows_the_noise_with_no_held_out_rows(neuron):
    x, group = gaussian(4600, 2), torch.arange(4600) % 3
    y = x[:, 0].sin() + torch.tensor([0.6, 0.2, 0.1])[group] * gaussian(4600, 1, seed=1)[:, 0]
    x = torch.cat([x, nn.functional.one_hot(group)], 1)
    mean, std = fitted((x[:600], y[:600]), neuron=neuron)[1].predictive()(x[600:])
    covered = ((mean[:, 0] - y[600:]).abs() < 1.645 * std[:, 0]).double()
    assert covered.mean() == pytest.approx(0.9, abs=3 * (0.09 / 600 + 0.09 / 4000) ** 0.5)
    assert all(0.83 < covered[group[600:] == k].mean() < 0.97 for k in range(3))


@pytest.mark.parametrize("rows", [20])
def test_few_held_out_rows_cover_nine_in_ten_on_average(run, rows):
    (x, y), shares = noisy(1000, 2), []
    for seed in range(3, 63):
        mean, std = run[1].predictive(noisy(rows, 20 * seed))(x)
        shares.append(((mean[:, 0] - y).abs() < 1.645 * std[:, 0]).double().mean())
    spread, centre = torch.std_mean(torch.stack(shares))
    assert centre == pytest.approx(0.9, abs=3 * float(spread) / 60**0.5)


@both_neurons
@pytest.mark.parametrize(("outputs", "loss"), [(1, "logistic"), (3, "cross_entropy")])
def test_more_rows_make_probabilities_surer(neuron, outputs, loss):
    x, new, stds = gaussian(600, 3), gaussian(200, 3, seed=1), []
    scores = 2 * x - torch.rand(600, 3, generator=seeded()).log().neg().log()
    classes = max(outputs, 2)
    y, truth = scores[:, :classes].argmax(1), (2 * new[:, :classes]).softmax(1)
    for rows in (75, 600):
        _, optimizer = fitted((x[:rows], y[:rows]), outputs, neuron=neuron, loss=loss)
        probabilities, std = optimizer.predictive()(new)
        assert probabilities.shape == std.shape == (200, classes)
        assert 0.4 < rms(probabilities - truth) / rms(std) < 2.5
        stds.append(std.mean())
    assert stds[1] < 0.85 * stds[0]


def test_a_backbone_under_weight_norm_and_the_array_that_trained_it():
    x, y = (values.double().numpy() for values in sine())
    with warnings.catch_warnings(action="ignore"):
        backbone = nn.utils.weight_norm(nn.Linear(3, 3))
    _, optimizer = fitted((x, y), backbone=backbone)
    backbone(torch.ones(1, 3))
    assert rms(optimizer.predictive()(x)[0][:, 0] - torch.tensor(y)) < 0.2


def test_what_it_cannot_serve_is_named(run):
    with pytest.raises(ValueError, match=r"at least 10 rows.*got 9"):
        run[1].predictive(noisy(9, 1))
    with pytest.raises(RuntimeError, match="Call fit first"):
        automatic(sine())[1].predictive(sine())
    x, y = sine()
    with pytest.raises(ValueError, match="For counts"):
        fitted((x, y.exp().round()), loss=nn.PoissonNLLLoss())[1].predictive()
