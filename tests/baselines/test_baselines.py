import io
from dataclasses import replace

import pytest
import torch

from tests.losses import test_optima
from tests.support import SIDES, WAVE, Cosine, assert_same_bits, rms, sample, seeded
from torch_psdca import MeanFieldNet
from torch_psdca.baselines import MFLD, PDA, SGD

OBJECTIVE = {"loss": "squared", "lambda1": 0.02, "lambda2": 0.02, "seed": 0}


@pytest.mark.parametrize(
    "small", [WAVE, SIDES, replace(WAVE, neuron=Cosine())], ids=["squared", "logistic", "cosine"]
)
@pytest.mark.parametrize(
    ("kind", "settings", "steps", "work"),
    [
        (MFLD, {"lr": 0.5}, 1000, 1000),
        (PDA, {"lr": 0.01, "steps": 4, "batch_size": 512}, 500, 2000),
    ],
    ids=["mfld", "pda"],
)
def test_a_noisy_baseline_reaches_the_optimum(small, kind, settings, steps, work):
    model = small.model()
    objective = {"loss": small.loss, "lambda1": small.lambda1, "lambda2": small.lambda2}
    rival = kind(model, (small.x, small.y), **objective, **settings, seed=0)
    predictions = []
    for _ in range(steps):
        rival.step()
        predictions.append(model(small.x).detach()[:, 0])
    # One step's particles have a noise of up to 0.7/√4096, which is over the tolerance.
    assert rms(torch.stack(predictions[steps // 2 :]).mean(0) - small.predictions) < 0.01
    assert rival.gradient_evaluations == work


def sgd(model, data, step_size, batch_size):
    return SGD(model, data, **OBJECTIVE, lr=step_size, batch_size=batch_size)


@pytest.mark.parametrize("scale", [1.0, 4.0], ids=["mean-field", "ntk"])
def test_sgd_starts_at_zero_and_follows_autograd(scale):
    x, y = sample(rows=1)
    model = MeanFieldNet(3, num_particles=16, scale=scale)
    rival = sgd(model, (x, y), 0, batch_size=3)
    rival.step()
    rival.param_groups[0]["lr"] = 0.1
    assert model(sample()[0]).abs().max() < 1e-6
    value = (model(x) - y).square().mean() / 2 + 0.02 * model.particles.square().sum(1).mean()
    expected = model.particles - 0.1 * 16 * torch.autograd.grad(value, model.particles)[0]
    rival.step()
    torch.testing.assert_close(model.particles, expected)
    assert rival.gradient_evaluations == 6


def test_sgd_on_small_targets_reaches_ridge_regression():
    # tanh is linear there, so all particles end at the ridge solution, with the bias penalised.
    x = torch.randn(50, 3, generator=seeded())
    y = 0.01 * (x @ torch.tensor([1.0, -2.0, 0.5]) + 1)
    model = MeanFieldNet(3, num_particles=16)
    rival = sgd(model, (x, y), 0.2, batch_size=500)
    for _ in range(2000):
        rival.step()
    design = torch.nn.functional.pad(x, (0, 1), value=1.0)
    ridge = torch.linalg.solve(design.T @ design / 50 + 0.04 * torch.eye(4), design.T @ y / 50)
    torch.testing.assert_close(model.particles, ridge.expand(16, -1), rtol=0, atol=1e-4)


def test_mfld_takes_several_outputs_and_a_function_as_its_loss():
    _, y, outputs, _ = test_optima.CASES["two outputs"]
    model, data = MeanFieldNet(1, outputs, num_particles=2000, scale=2.0), (test_optima.X, y)
    rival = MFLD(
        model, data, loss=lambda f, y: (f - y) ** 2 / 2, **test_optima.SETTINGS, lr=0.3, seed=0
    )
    for _ in range(800):
        rival.step()
    errors = model(data[0]) - test_optima.optimum("two outputs")
    assert errors.square().mean().sqrt() < 2 * 2.0 / 2000**0.5  # Two standard errors, at most.


@pytest.mark.parametrize("kind", [MFLD, PDA, SGD])
def test_a_saved_run_goes_on_with_the_same_bits(kind):
    def start():
        model = MeanFieldNet(3, num_particles=20, scale="auto")
        return model, kind(model, sample(), **OBJECTIVE, lr=0.01)

    first, second, file = start(), start(), io.BytesIO()
    first[1].step(), first[1].step()
    torch.save([part.state_dict() for part in first], file)
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert first[1].step(lambda: 7) == second[1].step(lambda: 7) == 7
    assert_same_bits(second[0](sample()[0]), first[0](sample()[0]))


def test_divergence_names_lr_and_keeps_the_model():
    model = MeanFieldNet(3, num_particles=20)
    rival = MFLD(model, sample(), **OBJECTIVE, lr=1e9)
    with pytest.raises(RuntimeError, match=r"lr=1e\+09"):
        [rival.step() for _ in range(20)]
    assert model.particles.isfinite().all()
