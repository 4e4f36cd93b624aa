"""Where a run on many rows stops, what it says of that, and the way on to the optimum."""

import copy
import itertools
import math

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from tests.batches.runs import NEW_X, NEW_Y, NOISE, ROWS, X, Y, error, noisy, start, stopped, truth
from tests.support import (
    assert_same_bits,
    build,
    events,
    fit_briefly,
    gaussian,
    phase,
    rms,
    snapshot,
)
from torch_psdca import PSDCA, MeanFieldNet


@pytest.fixture(scope="module")
def _fitted():
    return stopped()


@pytest.fixture
def run(_fitted):
    return copy.deepcopy(_fitted)


@pytest.fixture
def clock(monkeypatch):
    """Each reading of it is a hundredth of a second later, however fast the machine is."""
    ticks = itertools.count()
    for module in ("core.deadline", "training.fit", "optimizer"):
        monkeypatch.setattr(f"torch_psdca.{module}.perf_counter", lambda: next(ticks) / 100)


def test_it_stops_near_the_truth_and_stays_there(run):
    model, optimizer = run
    assert error(model) < NOISE / 4
    assert optimizer.converged
    before = snapshot(*run)
    result = optimizer.fit(progress=False)
    assert (result.reason, result.converged, result.epochs) == ("held_out", True, 0)
    assert_same_bits(snapshot(*run), before)


def test_a_loop_that_asks_ends_where_fit_does(run):
    looped = _, optimizer = start()
    while not optimizer.converged:
        optimizer.step()
    assert_same_bits(snapshot(*looped), snapshot(*run))


def test_the_certificate_covers_the_way_to_the_optimum_which_is_no_worse(tmp_path):
    x, new_x = gaussian(2 * ROWS, 10).split(ROWS)
    y = truth(x) + gaussian(ROWS, 1, seed=1)[:, 0]
    model, optimizer = start((x, y), width=10)
    optimizer.fit(progress=False, checkpoint=tmp_path / "run.pt")
    certificate = optimizer.certify()
    lambdas = {name: optimizer.param_groups[0][name] for name in ("lambda1", "lambda2")}
    warm = copy.deepcopy(model)
    direct = PSDCA(warm, (x, y), loss="squared", seed=1, warm_start=True, **lambdas)
    assert direct.fit(progress=False).reason == "optimum"

    best, resumed = start((x, y), width=10)
    result = resumed.fit(until="optimum", progress=False, checkpoint=tmp_path / "run.pt")
    assert (result.history[0].phase, result.reason) == ("travel", "optimum")
    assert rms(warm(x) - best(x)) < 0.08
    distance = rms(model(x) - best(x)) / float(model.standardisation.output_spread)
    assert distance < certificate.prediction_error < 5 * distance
    at_stop, at_optimum = (rms(f(new_x)[:, 0] - truth(new_x)) for f in (model, best))
    assert math.hypot(at_optimum, 1) < 1.005 * math.hypot(at_stop, 1)


def test_the_band_keeps_its_coverage(run):
    mean, std = run[1].predictive()(NEW_X)
    covered = float(((NEW_Y[:, None] - mean).abs() < 1.645 * std).double().mean())
    held_out = 400
    assert covered == pytest.approx(0.9, abs=3 * math.sqrt(0.9 * 0.1 * (1 / held_out + 1 / ROWS)))


def test_the_bar_and_tensorboard_show_the_gap_and_the_held_out_loss(tmp_path, capsys):
    model, optimizer = start()
    with SummaryWriter(tmp_path) as writer:
        history = optimizer.fit(writer=writer).history
    shown = capsys.readouterr().err
    assert f"gap={history[-1].duality_gap:.1e}" in shown
    assert f"held-out loss={history[-1].validation_loss:.3g}" in shown
    assert [record.phase for record in history[-2:]] == ["batches", "solved"]
    for tag in ("duality_gap", "validation_loss"):
        logged = [event.value for event in events(tmp_path).Scalars(tag)]
        assert logged == pytest.approx([getattr(record, tag) for record in history], rel=1e-5)
    noise_loss = (NOISE / float(model.standardisation.output_spread)) ** 2 / 2
    assert history[-1].validation_loss == pytest.approx(noise_loss, rel=4 * math.sqrt(2 / 400))


def test_the_users_own_held_out_rows_decide_the_stop(run):
    model, optimizer = start()
    own = optimizer.fit(progress=False, validation=(NEW_X, NEW_Y))
    spread = float(model.standardisation.output_spread)
    loss = (rms(model(NEW_X)[:, 0] - NEW_Y) / spread) ** 2 / 2
    assert own.history[-1].validation_loss == pytest.approx(loss, rel=1e-3)
    assert error(model) < NOISE / 4
    # Rows that contradict the training rows gain nothing from the second epoch on.
    assert start()[1].fit(progress=False, validation=(NEW_X, -NEW_Y)).epochs == 3 < own.epochs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"max_seconds": bad}, "max_seconds") for bad in (0, -1, math.nan, "2", True)),
        ({"until": "best"}, "until"),
        ({"validation": (X[:0], Y[:0])}, "validation rows .* no rows"),
        ({"validation": (X[:, :2], Y)}, "validation rows .* in_features=3"),
    ],
)
def test_a_bad_argument_is_refused_before_any_work(options, message):
    _, optimizer = build()
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.fit(**options)
    assert optimizer.gradient_evaluations == 0


@pytest.mark.usefixtures("clock")
def test_a_spent_budget_leaves_a_finished_model_and_the_run_goes_on_unchanged(run):
    paused = model, optimizer = start()
    result = optimizer.fit(max_seconds=0.01, progress=False)
    assert (result.reason, result.converged, result.epochs) == ("max_seconds", False, 1)
    assert phase(optimizer) == "solved"
    assert not optimizer.converged
    assert error(model) < NOISE
    assert optimizer.fit(max_seconds=1000, progress=False).reason == "held_out"
    assert_same_bits(snapshot(*paused)[:3], snapshot(*run)[:3])


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("options", [{}, {"dual_update": "coordinate"}])
def test_bounded_neurons_keep_a_budget_too(options):
    epochs = []
    for budget in (0.1, 0.2):
        result = build(**options)[1].fit(max_seconds=budget, tol=0, progress=False)
        assert (result.reason, result.converged) == ("max_seconds", False)
        epochs.append(result.epochs)
    assert 0 < epochs[0] < epochs[1] < 20


def test_too_few_epochs_warn_and_still_end_in_the_solve():
    _, optimizer = start()
    with pytest.warns(UserWarning, match="max_epochs=2"):
        assert optimizer.fit(max_epochs=2, progress=False).reason == "max_epochs"
    assert phase(optimizer) == "solved"


def test_ctrl_c_within_an_epoch_keeps_the_best_model_and_the_run(run, monkeypatch):
    interrupted = model, optimizer = start()
    optimizer.step()
    before = snapshot(*interrupted)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("torch_psdca.solvers.solved.batches.chain.Chain.remember", interrupt)
        with pytest.raises(KeyboardInterrupt):
            optimizer.fit(progress=False)
    assert_same_bits(snapshot(*interrupted), before)
    assert error(model) < NOISE
    optimizer.fit(progress=False)
    assert_same_bits(snapshot(*interrupted), snapshot(*run))


@pytest.mark.parametrize("epochs", [0, 2])
def test_a_stored_run_goes_on_to_the_same_bits(run, epochs, tmp_path):
    first = model, optimizer = start()
    for _ in range(epochs):
        optimizer.step()
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "run.pt")
    second = start(seed=1)
    for part, stored in zip(second, torch.load(tmp_path / "run.pt"), strict=True):
        part.load_state_dict(stored)
    assert second[1].param_groups[0]["lambda1"] == first[1].param_groups[0]["lambda1"]
    second[1].fit(progress=False)
    assert_same_bits(snapshot(*second), snapshot(*run))


def test_a_checkpoint_resumes_to_the_same_bits(run, tmp_path):
    fit_briefly(start()[1], 3, checkpoint=tmp_path / "run.pt")
    resumed = start()
    assert resumed[1].fit(progress=False, checkpoint=tmp_path / "run.pt").history[0].epoch == 4
    assert_same_bits(snapshot(*resumed)[:3], snapshot(*run)[:3])


@pytest.mark.parametrize("given", ["lambda", "scale", "few rows", "a later lambda"])
def test_any_other_run_goes_to_the_optimum(given):
    scale = 5.0 if given == "scale" else "auto"
    model = MeanFieldNet(3, num_particles=64, neuron="relu", scale=scale)
    data = noisy(500) if given == "few rows" else (X, Y)
    _, optimizer = start(data, model=model, lambda2=1e-3 if given == "lambda" else None)
    if given == "a later lambda":
        optimizer.step()
        optimizer.param_groups[0]["lambda1"] = 1e-3
    assert optimizer.fit(progress=False).reason == "optimum"
    assert given != "a later lambda" or optimizer.param_groups[0]["lambda1"] == 1e-3
    assert rms(model(NEW_X)[:, 0] - truth(NEW_X)) < NOISE
