"""What happens when nothing is set: to the scale, to a trained model, and to a frozen one."""

import copy
from unittest.mock import Mock

import pytest
import torch

from tests.support import (
    ROOT,
    assert_same_bits,
    automatic,
    both_neurons,
    build,
    gaussian,
    rms,
    sine,
    snapshot,
    stepped,
)
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.baselines import MFLD
from torch_psdca.evidence import settings

X, Y = sine()


def error(model, y=Y):
    return rms(model(X)[:, 0] - y)


@both_neurons
def test_with_no_scale_and_no_lambda_the_settings_are_automatic(neuron):
    model = MeanFieldNet(3, num_particles=100, neuron=neuron)
    run = model, PSDCA(model, (X, 300 * Y), loss="squared", seed=0)
    assert_same_bits(stepped(*run), stepped(*automatic((X, 300 * Y), 1, 100, neuron)))
    assert error(model, 300 * Y) < 60


@pytest.mark.parametrize("missing", ["lambda1", "lambda2"])
def test_with_either_lambda_the_scale_is_one(missing):
    models = [MeanFieldNet(3, num_particles=50, **scale) for scale in ({}, {"scale": 1.0})]
    assert_same_bits(*(stepped(*build(model=model, **{missing: None})) for model in models))
    assert models[0].state_dict().keys() == models[1].state_dict().keys()


@pytest.mark.parametrize("way", ["fit", "model first", "optimizer first"])
def test_a_run_that_was_stored_with_the_old_default_scale_goes_on_at_that(way, tmp_path):
    path = tmp_path / "run.pt"
    path.write_bytes((ROOT / "tests/fixtures/4a72039/default_scale.pt").read_bytes())
    saved = torch.load(path)
    known = torch.load(ROOT / "tests/fixtures/4a72039/default_scale_expected.pt")
    model = MeanFieldNet(3, num_particles=50)
    if way == "model first":
        model.load_state_dict(saved["model"])
    optimizer = PSDCA(model, (known["x"], known["y"]), loss="squared", seed=0)
    if way != "fit":
        optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.fit(progress=False, checkpoint=path if way == "fit" else None).converged
    assert (model.scale, model.standardisation) == (1, None)
    assert optimizer.param_groups[0]["lambda2"] == saved["optimizer"]["param_groups"][0]["lambda2"]
    assert rms(model(known["x"]) - known["final"]) < 1 / 50**0.5


@both_neurons
@pytest.mark.parametrize("loaded", ["before", "after"])
def test_a_new_optimizer_goes_on_from_a_loaded_model(neuron, loaded):
    x, y = sine(200, seed=1)
    rows = x, y * x[:, 2] + 0.1 * gaussian(200, 1)[:, 0]
    trained, first = automatic(rows, 1, 200, neuron)
    stepped(trained, first, 12)

    def moved_by_a_step(**options):
        model = MeanFieldNet(3, num_particles=200, neuron=neuron)
        if loaded == "before":
            model.load_state_dict(trained.state_dict())
        optimizer = PSDCA(model, rows, loss="squared", seed=1, **options)
        model.load_state_dict(trained.state_dict())
        optimizer.step()
        return rms(model(X) - trained(X))

    assert moved_by_a_step() < 0.6 * moved_by_a_step(warm_start=False)


def test_a_rival_goes_on_too():
    model, optimizer = build()
    stepped(model, optimizer, 10)
    before = model(X).detach()
    build(model=model, kind=MFLD, lr=0.01)[1].step()
    assert rms(model(X) - before) < 0.1 * rms(before)


@both_neurons
def test_particles_that_are_loaded_during_a_run_are_gone_on_from(neuron):
    def start():
        return build(model=MeanFieldNet(3, num_particles=50, neuron=neuron), lr=0)

    model, optimizer = start()
    unbroken = stepped(*start(), 2)
    optimizer.step()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert_same_bits(stepped(model, optimizer, 1), unbroken)
    with torch.no_grad():
        model.particles[:, 0] = 30
    assert not optimizer.converged
    optimizer.step()
    assert model.particles[:, 0].mean() > 3


@pytest.mark.parametrize("kind", [PSDCA, MFLD])
def test_a_frozen_model_stays_as_it_is_and_the_run_goes_on_once_it_is_thawed(kind):
    def start():
        return build(model=MeanFieldNet(3, num_particles=50), kind=kind, lr=0.5)

    (model, optimizer), (unbroken, other) = start(), start()
    optimizer.step()
    before = copy.deepcopy(model.state_dict())
    model.requires_grad_(False)
    assert optimizer.step(lambda: 7) == 7
    assert_same_bits(model.state_dict(), before)
    model.requires_grad_(True)
    for stepper in (optimizer, other, other):
        stepper.step()
    assert_same_bits(model.particles, unbroken.particles)


def test_a_fit_of_a_frozen_model_is_refused():
    model, optimizer = build()
    model.requires_grad_(False)
    with pytest.raises(ValueError, match="frozen"):
        optimizer.fit()


@pytest.mark.parametrize("way", ["fit", "load_state_dict"])
def test_a_run_that_resumes_takes_the_stored_settings_and_chooses_none(way, tmp_path, monkeypatch):
    first = automatic((X, Y), 1, 50, "relu")
    first[1].fit(progress=False, checkpoint=tmp_path / "run.pt")
    monkeypatch.setattr(settings.Selection, "_by_evidence", Mock(side_effect=AssertionError))
    model, optimizer = automatic((X, Y), 1, 50, "relu")
    if way == "fit":
        assert optimizer.fit(progress=False, checkpoint=tmp_path / "run.pt").epochs == 0
    else:
        optimizer.load_state_dict(first[1].state_dict())
        model.load_state_dict(first[0].state_dict())
    assert_same_bits(snapshot(model, optimizer), snapshot(*first))
    assert optimizer.param_groups[0]["lambda1"] == first[1].param_groups[0]["lambda1"]


def test_the_settings_are_chosen_whenever_they_are_first_read():
    (_, read), (_, stepping) = (automatic((X, Y), 1, 50, "relu") for _ in range(2))
    lambdas = [read.param_groups[0]["lambda1"], read.defaults["lambda2"]]
    stepping.step()
    assert lambdas == [stepping.param_groups[0][name] for name in ("lambda1", "lambda2")]
