"""Lost modes: the certificate sees them, `fit` is not fooled, and the default path recovers."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from benchmarks import large_problems
from benchmarks.small_problems import Small
from tests.fixtures.cases import Wells
from tests.support import WAVE, fit_briefly, seeded
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.samplers import MALA

# The other parameters follow the prior, so the optimum is that of the one-parameter problem.
EXACT = Small(torch.tensor([[-1.5], [1.5]]), torch.tensor([0.9, 0.8]), "squared", 1e-3, 2e-3)
EXACT = replace(EXACT, neuron=Wells(1))
WIDE = replace(EXACT, neuron=Wells(9))


def stuck(**options):
    """A run with all its particles in one well, and duals that are fitted to them."""
    model = WIDE.model(1000)
    optimizer = WIDE.optimizer(model, particle_schedule=lambda _: 1000, **options)
    optimizer.step()
    saved = optimizer.state_dict()
    state = saved["psdca"]["state"]
    state["positions"][:, 0] = -1.5 + 0.05 * torch.randn(1000, generator=seeded())
    state["duals"] = torch.tensor([[-0.02], [-0.8]], dtype=torch.float64)
    optimizer.load_state_dict(saved)
    return model, optimizer


def test_a_plain_loop_is_rescued():
    model, optimizer = stuck()
    errors = []
    for _ in range(300):
        optimizer.step()
        errors.append(EXACT.error(model))
    assert errors[3] > 0.3
    assert errors[-1] < 0.02


def test_fit_is_rescued_before_it_reports_convergence():
    model, optimizer = stuck()
    assert optimizer.fit(progress=False).converged
    assert EXACT.error(model) < 0.02


@pytest.mark.parametrize("tol", [None, 1e-2])
def test_a_sampler_that_cannot_cross_is_not_passed_as_converged(tol):
    model, optimizer = stuck(sampler=MALA(0.01, 10))
    with pytest.warns(UserWarning, match="lost or starved a mode"):
        result = optimizer.fit(max_epochs=120, tol=tol, progress=False)
    assert not result.converged
    assert result.gap < 1e-3
    certificate = optimizer.certify()
    assert 0.3 < EXACT.error(model) < certificate.prediction_error < 5 * EXACT.error(model)


def test_a_narrow_mode_with_its_right_mass_is_left_alone():
    class Needle(Wells):
        def __call__(self, particles, inputs):
            return torch.exp(-particles.square().sum(1, keepdim=True)).expand(-1, len(inputs))

    # In 12 dimensions the well around the origin is deep and holds little volume, so it shares the
    # mass with the prior. The optimum follows from the radial integral.
    radii = torch.linspace(1e-3, 12, 20_000, dtype=torch.float64)
    h, dual = torch.exp(-(radii**2)), torch.tensor(0.0, dtype=torch.float64)
    for _ in range(3000):
        mass = (11 * radii.log() - radii**2 / 2 - dual * h / 1e-3).softmax(0)
        dual += 1e-3 * (mass @ h - 0.3 - dual)
    assert 0.2 < mass[radii < 1].sum() < 0.8

    model = MeanFieldNet(1, neuron=Needle(12))
    data = torch.zeros(1, 1), torch.tensor([0.3])
    optimizer = PSDCA(model, data, loss="squared", lambda1=5e-4, lambda2=1e-3, seed=0)
    assert optimizer.fit(progress=False).converged
    assert float(optimizer.duals) == pytest.approx(float(dual), abs=5e-3)


def test_a_run_that_went_astray_with_few_particles_starts_over():
    small = replace(WAVE, lambda1=1e-3, lambda2=1e-3, scale=3.0)
    model = small.model()
    optimizer = small.optimizer(model, particle_schedule=lambda epoch: 3 if epoch < 90 else 4096)
    fit_briefly(optimizer, 90)
    assert small.error(model) > 0.1
    assert optimizer.fit(max_epochs=150, progress=False).converged
    assert small.error(model) < 0.01


@pytest.mark.filterwarnings("ignore:targets reach")
@pytest.mark.parametrize(("seed", "first"), [(0, 6), (6, 6), (3, 1000)])
def test_a_run_shaped_by_six_particles_ends_where_a_healthy_one_does(seed, first):
    def predictions(schedule):
        model = problem.model()
        assert (
            problem.optimizer(model, seed, particle_schedule=schedule).fit(progress=False).converged
        )
        return model(problem.x_test).detach()

    # Its modes are so alike that a look cannot see an error in their masses.
    problem = large_problems.sign()
    starved = predictions(lambda epoch: first if epoch == 0 else 6 if epoch < 60 else 1000)
    assert (starved - predictions(None)).square().mean().sqrt() < problem.tolerance


@cache
def relu_teacher():
    generator = seeded(3)
    teacher = torch.randn(30, generator=generator)
    x = torch.randn(300, 30, generator=generator)
    return x, (x @ teacher / teacher.norm()).relu() + 0.1 * torch.randn(300, generator=generator)


@pytest.mark.filterwarnings("ignore:targets reach")
def test_searches_add_under_half_to_an_easy_fit():
    for data, lambda2 in (((WAVE.x, WAVE.y), 1e-2), (relu_teacher(), 1e-3)):
        model = MeanFieldNet(data[0].shape[1])
        optimizer = PSDCA(model, data, loss="squared", lambda1=1e-2, lambda2=lambda2, seed=0)
        history = optimizer.fit(progress=False).history
        moves = history[-2].gradient_evaluations + 3.5  # The search follows the last epoch.
        assert 1.05 * moves < optimizer.gradient_evaluations < 1.5 * moves
