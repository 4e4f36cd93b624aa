"""Transport: it travels to the same optimum, and finishes the runs that are stiff."""

import io
import math
from dataclasses import replace
from itertools import groupby

import pytest
import torch

from benchmarks import large_problems
from benchmarks.references import underdamped
from benchmarks.small_problems import SMALL
from tests.support import (
    GATED_WAVE,
    Cosine,
    assert_same_bits,
    fit_briefly,
    gaussian,
    phase,
    rms,
    seeded,
    snapshot,
    stepped,
    tuned,
)
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.solvers.bounded.modes import watch
from torch_psdca.training import endings

SIGN = large_problems.sign(7)


def start(problem=SIGN, **options):
    model = problem.model()
    return model, problem.optimizer(model, **options)


def moving(optimizer):
    return phase(optimizer) != "reweight"


def apart(first, second, x):
    return float((first(x) - second(x)).detach().square().mean().sqrt())


def fitted_without_it(problem):
    model, optimizer = start(problem, seed=1, kind=tuned(transport=False))
    assert optimizer.fit(progress=False).converged
    return model


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_it_is_near_after_five_epochs_and_ends_on_the_same_optimum(loss):
    problem = replace(SIGN, y=SIGN.y.sign(), loss=loss)
    optimum, (model, optimizer) = fitted_without_it(problem), start(problem)
    stepped(model, optimizer, 5)
    assert moving(optimizer)
    assert optimizer.gradient_evaluations < 5
    assert apart(model, optimum, SIGN.x) < 0.02
    assert optimizer.fit(progress=False).converged
    assert not moving(optimizer)
    assert apart(model, optimum, SIGN.x) < 0.005


def test_it_hands_over_the_right_masses_of_three_modes():
    generator = seeded(5)
    x = torch.randn(600, 40, generator=generator)
    teachers = torch.randn(40, 3, generator=generator) / 10**0.5
    problem = replace(SIGN, x=x, y=(x @ teachers).tanh().mean(1))
    optimum, (model, optimizer) = fitted_without_it(problem), start(problem)
    stepped(model, optimizer)
    assert moving(optimizer)
    assert optimizer.fit(max_epochs=100, progress=False).converged
    assert apart(model, optimum, x) < 0.015


def test_a_run_saved_on_the_way_goes_on_with_the_same_bits():
    run, resumed, file = start(), start(), io.BytesIO()
    stepped(*run)
    assert moving(run[1])
    torch.save(run[1].state_dict(), file)
    file.seek(0)
    resumed[1].load_state_dict(torch.load(file))
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        stepped(*resumed, 30)
    assert not moving(resumed[1])
    assert_same_bits(snapshot(*resumed), stepped(*run, 30))


def test_it_follows_the_model_to_another_dtype():
    (model, optimizer), twin = start(), start()
    stepped(model, optimizer, 2)
    stepped(model.double(), optimizer, 3)
    stepped(*twin, 5)
    assert moving(optimizer)
    assert apart(model, twin[0], SIGN.x) < 0.03


def test_it_keeps_the_duals_at_a_zero_lr_and_gives_way_to_named_rows():
    for lr, indices, changed in ((0, None, []), (1, [3, 8], [3, 8])):
        model, optimizer = start()
        duals = stepped(model, optimizer)[2]
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step(indices=indices)
        assert (optimizer.duals != duals).nonzero().flatten().tolist() == changed
        assert moving(optimizer) == (indices is None)


def test_a_stiff_run_that_was_held_travels_once_it_may():
    model, optimizer = stiff(lr=0)
    stepped(model, optimizer, 2)
    assert not moving(optimizer)
    optimizer.param_groups[0]["lr"] = 1
    stepped(model, optimizer, 1)
    assert moving(optimizer)


def test_option_b_replays_it(monkeypatch):
    """Option B is made to go back one epoch, and must give a run that stopped there."""
    shorter, random = start(), start()
    fit_briefly(shorter[1], 4)
    monkeypatch.setattr(endings, "_steps_back", lambda *_: len(SIGN.x))
    fit_briefly(random[1], 5, iterate="random")
    assert moving(random[1])
    assert_same_bits(snapshot(*random)[1:3], snapshot(*shorter)[1:3])


@pytest.mark.parametrize(
    "small", [SMALL["bowl"], SMALL["wide sides"], GATED_WAVE], ids=["bowl", "wide sides", "gated"]
)
def test_left_to_finish_it_reaches_the_exact_optimum(small):
    model = small.model()
    optimizer = small.optimizer(model, kind=tuned(plenty=math.inf))
    assert optimizer.fit(progress=False).converged
    assert moving(optimizer)
    assert small.error(model) < 0.01 * small.scale


def table(rows=400):
    x = torch.randn(rows, 4, generator=seeded())
    return x, torch.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2].tanh()


def stiff(seed=0, particles=512, loss="squared", outputs=1, data=None, **options):
    x, y = data or table()
    if loss in ("logistic", "smoothed_hinge"):
        y = y > 0
    elif loss == "cross_entropy":
        y = torch.bucketize(y, torch.tensor([-0.4, 0.4]))
    model = MeanFieldNet(4, outputs, num_particles=particles, scale=15)
    settings = {"lambda1": 2e-4, "lambda2": 1e-3} | options
    return model, PSDCA(model, (x, y), loss=loss, seed=seed, **settings)


def fitted(*arguments, **options):
    model, optimizer = stiff(*arguments, **options)
    assert optimizer.fit(progress=False).converged
    assert moving(optimizer)
    return model, optimizer


NOISE = (400 * 1e-3 / 512) ** 0.5  # √(nλ2/M), that of interacting particles in a stiff direction.


def test_a_stiff_fit_agrees_with_explicit_dynamics_at_a_small_step():
    (x, y), ratios = table(), []
    problem = replace(SIGN, x=x, y=y, lambda1=2e-4, lambda2=1e-3, scale=15.0)
    optimum = underdamped(problem, x, particles=512, step=0.004, steps=5000)
    for model, optimizer in map(fitted, range(3)):
        error = float((model(x)[:, 0].detach() - optimum).square().mean().sqrt())
        assert error < NOISE
        ratios.append(optimizer.certify().prediction_error / error)
    assert 1 < min(ratios) <= sorted(ratios)[1] < 8


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [("huber", 1), ("logistic", 1), ("smoothed_hinge", 1), ("cross_entropy", 3)],
)
def test_seeds_agree_to_within_their_noise_under_every_loss(loss, outputs):
    (first, optimizer), (second, _) = (fitted(s, 256, loss, outputs, lambda2=4e-4) for s in (0, 1))
    distance, independent = apart(first, second, table()[0]) * outputs**0.5, 15 / 256**0.5
    # Interacting particles cancel noise only where the loss is curved. So real targets keep
    # little of it, and confident labels keep their share.
    share = 0.1 if loss == "huber" else 0.7
    assert distance / outputs**0.5 < share * independent
    assert distance / 2 < optimizer.certify().prediction_error < 5 * distance


def test_weights_equal_repeated_rows_and_chunks_change_nothing():
    (x, y), weights = table(), 1 + torch.arange(400) % 2
    weighted, _ = fitted(sample_weight=weights, memory_limit=3e6)
    repeated, _ = fitted(data=(x.repeat_interleave(weights, 0), y.repeat_interleave(weights)))
    assert apart(weighted, repeated, x) < 2 * NOISE


def test_a_stiff_run_resumes_with_the_same_bits(tmp_path):
    (model, optimizer), resumed = stiff(), stiff()
    while phase(optimizer) != "pool":
        optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "run.pt")
    resumed[1].load_state_dict(torch.load(tmp_path / "run.pt"))
    assert resumed[1].fit(progress=False) == optimizer.fit(progress=False)
    assert_same_bits(snapshot(*resumed), snapshot(model, optimizer))


def test_a_tolerance_does_not_stop_a_run_that_still_drifts():
    _, optimizer = stiff()
    with pytest.warns(UserWarning, match="still on their way"):
        result = optimizer.fit(max_epochs=15, tol=1.0, progress=False)
    assert result.gap < 1
    assert not result.converged


def test_an_own_neuron_with_too_few_particles_is_not_called_converged():
    model = MeanFieldNet(4, num_particles=100, neuron=Cosine(), scale=15)
    optimizer = PSDCA(model, table(), loss="squared", lambda1=2e-3, lambda2=1e-2, seed=0)
    with pytest.warns(UserWarning, match="too many effective dimensions for 100 particles"):
        assert not optimizer.fit(max_epochs=60, progress=False).converged


def report_one_lost_mode(monkeypatch):
    """In the next search."""
    search = watch.search
    excesses = [1e4]

    def found(*arguments):
        finding = search(*arguments)
        return finding._replace(excess=excesses.pop()) if excesses else finding

    monkeypatch.setattr(watch, "search", found)


def test_a_rescue_leaves_a_very_stiff_model_far_better_than_a_constant(monkeypatch):
    x = gaussian(1000, 6)
    y = x.sum(1, keepdim=True) / 2 + gaussian(1000, 1, seed=1) / 2
    model = MeanFieldNet(6)
    optimizer = PSDCA(model, (x, y), loss="squared", seed=0)
    report_one_lost_mode(monkeypatch)
    phases = []
    errors = []
    for _ in range(45):
        optimizer.step()
        phases.append(phase(optimizer))
        errors.append(rms(model(x) - y))
    rescue = phases.index("travel", phases.index("pool"))
    assert max(errors[rescue:]) < 0.75 * y.std()  # The noise is 0.38 of that.


def test_transport_takes_in_a_rescued_mode(monkeypatch):
    """The births must not move the optimum."""
    optimum, _ = fitted()
    model, optimizer = stiff(1)
    report_one_lost_mode(monkeypatch)
    result = optimizer.fit(progress=False)
    phases = [name for name, _ in groupby(record.phase for record in result.history)]
    assert phases[:4] == ["travel", "pool", "travel", "pool"]
    assert result.converged
    assert apart(model, optimum, table()[0]) < 2 * NOISE


def test_a_run_that_stops_at_a_biased_point_is_not_called_converged():
    """sin 7x needs weights of 12 prior deviations, in modes that the particles hardly cross."""
    x = torch.linspace(-2, 2, 50)[:, None]
    y, grid = (
        (7 * x[:, 0]).sin(),
        torch.cartesian_prod(*2 * [torch.linspace(-22, 22, 150)]).double(),
    )
    h, prior = 6 * (grid[:, :1] * x.T + grid[:, 1:]).tanh(), -grid.square().sum(1) / 2

    def dual(g, heat):
        return (g * g / 2 + g * y).sum() + heat * (prior - h @ g / heat).logsumexp(0)

    g = torch.zeros(50).double()
    for heat in 50 * 7.2e-5 * torch.logspace(10, 0, 11, 2):  # Newton's method, cooled in stages.
        g = g / 2
        for _ in range(100):
            masses = (prior - h @ g / heat).softmax(0)
            optimum = masses @ h
            covariance = (h.T * masses) @ h - optimum.outer(optimum)
            step = torch.linalg.solve(torch.eye(50) + covariance / heat, g + y - optimum)
            if step.norm() < 1e-7:
                break
            while dual(g - step, heat) > dual(g, heat):
                step = step / 2
            g = g - step
    assert (g + y - optimum).norm() < 1e-3
    model = MeanFieldNet(1, num_particles=300, scale=6.0)
    optimizer = PSDCA(model, (x, y), loss="squared", lambda1=3.6e-5, lambda2=7.2e-5, seed=0)
    converged = fit_briefly(optimizer, 150).converged
    error = float((model(x)[:, 0].detach() - optimum).square().mean().sqrt())
    assert error < 0.05 or not converged
    error_of_zero = rms(optimum)  # A bound above this would say nothing.
    assert error < optimizer.certify().prediction_error < error_of_zero


def test_more_particles_have_to_show_anew_that_they_are_level():
    count = [128]
    _, optimizer = stiff(particle_schedule=lambda _: count[0])
    while not optimizer._run.state.info.has_plateaued:
        optimizer.step()
    count[0] = 512
    assert not fit_briefly(optimizer, 1).converged
