"""Transport: it travels to the same optimum, and finishes the runs that are stiff."""

import io
import math
from dataclasses import replace

import pytest
import torch

from benchmarks import large_problems
from benchmarks.references import underdamped
from benchmarks.small_problems import SMALL
from tests.support import (
    Cosine,
    assert_same_bits,
    fit_briefly,
    phase,
    seeded,
    snapshot,
    stepped,
    tuned,
)
from torch_psdca import PSDCA, MeanFieldNet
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
    ("name", "neuron"), [("bowl", "tanh"), ("wide sides", "tanh"), ("wave", "gated")]
)
def test_left_to_finish_it_reaches_the_exact_optimum(name, neuron):
    small = replace(SMALL[name], neuron=neuron)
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
    (model, optimizer), (x, y) = fitted(), table()
    problem = replace(SIGN, x=x, y=y, lambda1=2e-4, lambda2=1e-3, scale=15.0)
    optimum = underdamped(problem, x, particles=512, step=0.004, steps=5000)
    error = float((model(x)[:, 0].detach() - optimum).square().mean().sqrt())
    assert error < NOISE
    assert error < optimizer.certify().prediction_error < 8 * error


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


def test_transport_takes_in_a_rescued_mode():
    """Six particles lose most modes. With no shift of masses, only a rescue brings one back."""
    problem = replace(large_problems.relu(), particles=300)
    energies = []
    for searches in (False, True):
        schedule = {"particle_schedule": lambda epoch: 6 if epoch < 30 else 300}
        _, optimizer = start(problem, kind=tuned(searches=searches, mass_shift=False), **schedule)
        fit_briefly(optimizer, 150)
        energies.append(optimizer._run.state.own.motion.energy)
    assert energies[1] < energies[0] - 5
