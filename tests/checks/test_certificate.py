import math
import statistics
from dataclasses import replace

import pytest
import torch

from benchmarks.small_problems import SMALL
from tests.support import (
    METHODS,
    SIDES,
    WAVE,
    Cosine,
    assert_same_bits,
    build,
    snapshot,
    stepped,
    tuned,
)
from torch_psdca import MeanFieldNet
from torch_psdca.samplers import MALA, ULA

PROBLEMS = SMALL | {"own neuron": replace(WAVE, neuron=Cosine())}


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("method", ["tuned", "mala"])
def test_it_covers_the_true_error_early_and_late(name, method):
    small = PROBLEMS[name]
    model = small.model(1000)
    # A fixed step must shrink with λ2, or the colder problems would not settle.
    sampler = MALA(2 * small.lambda2 / small.scale, 30) if method == "mala" else None
    optimizer = small.optimizer(model, sampler=sampler)
    errors = []
    for steps in (2, 60):
        stepped(model, optimizer, steps)
        errors.append(optimizer.certify().prediction_error)
        assert small.error(model) < errors[-1] < math.inf
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("small", [WAVE, SIDES], ids=["squared", "logistic"])
@pytest.mark.parametrize("steps", [0, 2])
def test_with_mixed_particles_the_gap_is_that_of_quadrature(small, steps):
    kind = tuned(transport=False, second_run_epochs=0)  # That leaves the gap's own bound.
    model = small.model(16384)
    optimizer = small.optimizer(model, kind=kind)
    duals = stepped(model, optimizer, steps)[2].double()[:, None]
    certificate = optimizer.certify()
    exact = small.quadrature.primal(duals) - small.quadrature.dual(duals)
    assert certificate.gap == pytest.approx(exact, abs=4 * certificate.gap_standard_error)
    assert 0 < certificate.gap_standard_error < 0.1 * exact
    # These particles stand for p[g], so all of the exact gap is the first term.
    assert certificate.loss_term == pytest.approx(exact, abs=4 * certificate.gap_standard_error)
    assert certificate.sampling_term < 4 * certificate.sampling_term_standard_error
    least = 1 if small is WAVE else math.e / (1 + math.e) ** 2
    gap = certificate.gap + 2 * certificate.gap_standard_error
    bound = math.sqrt(2 * gap / (least + small.lambda2))
    assert certificate.prediction_error == pytest.approx(bound)


def test_particles_that_do_not_stand_for_the_duals_show_in_the_sampling_term():
    """At g = 0, p[g] is the prior. Particles at 30 times its scale take long to come back."""
    model = WAVE.model(2000)
    optimizer = WAVE.optimizer(model, lr=0, particle_schedule=lambda _: 2000)
    optimizer.step()
    mixed, saved = optimizer.certify(), optimizer.state_dict()
    state = saved["psdca"]["state"]
    state["positions"] *= 30
    optimizer.load_state_dict(saved)
    wide = optimizer.certify()
    assert wide.sampling_term > 10 * WAVE.lambda2 > 50 * mixed.sampling_term
    assert wide.gap - wide.loss_term > 10 * WAVE.lambda2


def test_frozen_particles_are_found_out():
    model = WAVE.model(300)
    optimizer = WAVE.optimizer(model, sampler=ULA(1e-9, 1))
    stepped(model, optimizer, 60)
    assert optimizer.duality_gap() < 1e-6
    assert 0.005 < WAVE.error(model) < optimizer.certify().prediction_error < 5 * WAVE.error(model)


@pytest.mark.parametrize("method", METHODS)
def test_it_leaves_the_run_untouched_whatever_the_callers_mode(method):
    run, twin = build(**METHODS[method]), build(**METHODS[method])
    run[1].certify()
    before, generator = stepped(*run), torch.get_rng_state()
    first = run[1].certify()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert run[1].certify() == first
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same_bits(snapshot(*run), before)
    assert_same_bits(stepped(*run), stepped(*twin, 8))


@pytest.mark.parametrize(("particles", "outputs"), [(1, 1), (50, 3)])
def test_one_particle_and_several_outputs(particles, outputs):
    data = WAVE.x, WAVE.y[:, None].expand(-1, outputs)
    model, optimizer = build(data, model=MeanFieldNet(1, outputs, num_particles=particles))
    stepped(model, optimizer)
    assert all(0 <= value < math.inf for value in optimizer.certify())


def test_it_costs_at_most_one_fit_and_a_half():
    _, optimizer = build(particles=1000)
    optimizer.fit(progress=False)
    assert optimizer.certify().gradient_evaluations < 1.5 * optimizer.gradient_evaluations


def test_on_converged_runs_it_covers_the_truth_by_a_factor_of_about_five():
    ratios = []
    for seed, small in enumerate(2 * list(SMALL.values())):
        model = small.model(1000)
        optimizer = small.optimizer(model, seed=seed)
        optimizer.fit(progress=False)
        ratios.append(optimizer.certify().prediction_error / small.error(model))
    assert min(ratios) > 1
    # The median of ten runs has a standard error of 0.6. This allows three.
    assert statistics.median(ratios) < 5 + 3 * 0.6
