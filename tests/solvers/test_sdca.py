"""Whole runs, against optima from quadrature."""

from dataclasses import replace

import pytest
import torch

from benchmarks.small_problems import SMALL
from tests.support import METHODS, SIDES, WAVE, Cosine, build, sample, seeded, stepped, tuned
from torch_psdca import MeanFieldNet
from torch_psdca.samplers import MALA, ULA

PROBLEMS = SMALL | {
    "gated": replace(WAVE, neuron="gated", lambda1=4e-3, lambda2=4e-3),
    "own neuron": replace(WAVE, neuron=Cosine()),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_tuned_path_reaches_the_optimum(name):
    small = PROBLEMS[name]
    model = small.model()
    assert small.optimizer(model).fit(progress=False).converged
    assert small.error(model) < 0.01 * small.scale


@pytest.mark.parametrize("method", list(METHODS)[1:])
@pytest.mark.parametrize("small", [WAVE, SIDES], ids=["squared", "logistic"])
def test_algorithm_2_and_the_mixed_methods_reach_it(small, method):
    model = small.model()
    assert small.optimizer(model, **METHODS[method]).fit(progress=False).converged
    assert small.error(model) < 0.01


def test_every_row_twice_gives_the_same_optimum():
    model = WAVE.model()
    WAVE.optimizer(model, (WAVE.x.repeat(2, 1), WAVE.y.repeat(2))).fit(progress=False)
    assert WAVE.error(model) < 0.01


def test_a_stiff_problem_is_fitted_far_below_the_particles_noise():
    x = torch.randn(300, 4, generator=seeded())
    y = torch.sin(x[:, 0]) + 0.5 * x[:, 1] * x[:, 2].tanh()
    model, optimizer = build((x, y), model=MeanFieldNet(4, scale=10), lambda1=2e-4, lambda2=4e-4)
    result = optimizer.fit(progress=False)
    noise = 10 * (model.neuron(model.particles, x).var(0).mean() / 1000).sqrt()
    assert result.converged
    assert (model(x)[:, 0] - y).square().mean().sqrt() < noise / 3
    assert (model(x)[:, 0] - y - optimizer.duals).square().mean().sqrt() < noise / 5


def test_algorithm_2_starts_each_epoch_from_the_same_particles_with_equal_weights():
    x, _ = sample()
    model, optimizer = build(sampler=ULA(1e-14, 1), dual_update="coordinate", resample_every=9)
    particles, _, duals, _ = stepped(model, optimizer, 3)
    buffer = model.log_weights
    optimizer.step()
    delta = optimizer.duals - duals
    assert 1 < delta.count_nonzero() <= 9
    assert model.log_weights is buffer
    torch.testing.assert_close(model.particles, particles)
    expected = (-model.neuron(particles, x) @ delta / (24 * 1e-2)).softmax(0)
    torch.testing.assert_close(buffer.softmax(0), expected)


@pytest.mark.parametrize("method", ["tuned", "ula"])
def test_the_particle_count_follows_a_schedule(method):
    model, optimizer = build(particle_schedule=lambda epoch: 30 * 1.5**epoch, **METHODS[method])
    for active in (30, 45, 67, 101, 151, 200, 200):
        optimizer.step()
        assert model.particles.shape == (200, 4)
        assert 0.7 * active < len(model.particles.unique(dim=0)) <= active


@pytest.mark.parametrize(
    ("options", "work"),
    [
        ({}, 3.5),
        (
            {"lambda2": 1e-5, "kind": tuned(free_features=0)},
            4.5 + 2 * 0.32,
        ),  # Transport, and two gradients of 32 particles.
        ({"particle_schedule": lambda _: 25}, 3.5 / 4),
        ({"sampler": ULA(0.01, 7)}, 7.5),
        ({"sampler": MALA(0.01, 7)}, 8.5),
    ],
)
def test_work_is_counted_in_gradient_evaluations(options, work):
    model, optimizer = build(width=8, particles=100, **options)
    assert optimizer.gradient_evaluations == 0
    first = stepped(model, optimizer, 1)[-1]
    assert stepped(model, optimizer, 1)[-1] - first == pytest.approx(work)


def test_the_gap_starts_at_the_prior_and_levels_off_at_its_floor():
    model = WAVE.model()
    optimizer = WAVE.optimizer(model)
    # The prior predicts 0. Noise e in that moves the gap by mean(y·e), and Var e is under 1/M.
    standard_error = float(WAVE.y.square().mean().sqrt()) / 4096**0.5
    prior_gap = float(WAVE.y.square().mean() / 2)
    assert optimizer.duality_gap() == pytest.approx(prior_gap, abs=4 * standard_error)
    optimizer.fit(progress=False)
    records = [optimizer.fit(progress=False).history[-1] for _ in range(20)]
    ratio = sum(r.duality_gap for r in records) / sum(r.gap_floor for r in records)
    assert 0.05 < ratio < 1  # A gap measured after the fit to the particles would be near 0.

    weights, h = WAVE.quadrature.weights(WAVE.duals).values, WAVE.quadrature.cloud.features
    variance = float((weights @ h.activations[:, :, 0] ** 2 - WAVE.predictions**2).mean())
    last = records[-1]
    assert last.gap_floor == pytest.approx(variance / last.effective_sample_size, rel=0.2)
