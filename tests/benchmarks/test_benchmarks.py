"""The benchmarks' own logic, on problems that are small enough to check."""

import json
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks import ablation, calibration, large_problems, race, references, speed, tabular
from benchmarks.exact_relu import EXACT
from benchmarks.langevin import curves, tasks
from benchmarks.large_problems import Large
from tests.support import WAVE, seeded
from torch_psdca.samplers import SAGALD, SGLD
from torch_psdca.solvers.bounded.tuning import BoundedTuning

TINY = Large(WAVE.x, WAVE.y, WAVE.x, 1e-2, 1e-2, 0.03, slow_step=1.0, slow_steps=1000)
OPTIMUM = references.Reference(WAVE.predictions, WAVE.predictions, 0.0)


def test_a_reference_is_the_optimum_and_is_cached(tmp_path, monkeypatch):
    first = references.reference(TINY, tmp_path)
    assert (first.train - WAVE.predictions).square().mean().sqrt() < 0.005
    monkeypatch.setattr(references, "_compute", None)
    assert torch.equal(references.reference(TINY, tmp_path).test, first.test)


def test_two_methods_that_disagree_make_no_reference(tmp_path):
    with pytest.raises(RuntimeError, match="differ by"):
        references.reference(replace(TINY, slow_step=1e-4), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def _ticks(monkeypatch):
    """A clock that advances a millisecond whenever it is read."""
    ticks = iter(range(10**9))
    monkeypatch.setattr(race, "clock", lambda device: next(ticks) / 1000)


@pytest.mark.usefixtures("_ticks")
def test_a_race_picks_the_fastest_setting_and_stops_a_hopeless_one():
    def entry(step):
        return race.Entry(step, 1000, lambda model, seed: TINY.mfld(model, step, seed))

    best, laps = race.best(TINY, OPTIMUM, [entry(1e-3), entry(0.5), entry(2.0)], 3, limit=0.3)
    assert (best.label, len(laps)) == (2.0, 3)
    for lap in laps:
        assert lap.curve[-1][1] < TINY.tolerance <= lap.curve[-2][1]
        assert lap.seconds == pytest.approx((1 + lap.work) / 1000)
    assert race.median(race.laps(TINY, OPTIMUM, entry(1e-3), 3, limit=0.05)) == math.inf


@pytest.mark.parametrize(
    ("needs", "finalists", "most_waited"),
    [
        ([math.inf] * 9 + [0.9, 0.1, 0.5, 0.3], {0.1, 0.3, 0.5}, 11),
        ([9, 0.1, 5, 3], {0.1, 3, 5}, 21),
    ],
)
def test_the_three_fastest_settings_reach_the_final(monkeypatch, needs, finalists, most_waited):
    waited, final = [], set()

    def lap(problem, optimum, entry, seed, limit):
        waited.append(min(entry.label, limit))
        return race.Lap(entry.label if entry.label < limit else math.inf, 0, [])

    def laps(problem, optimum, entry, seeds, limit):
        final.add(entry.label)
        return [race.Lap(entry.label, 0, [])]

    monkeypatch.setattr(race, "lap", lap)
    monkeypatch.setattr(race, "laps", laps)
    grid = [race.Entry(seconds, 1, None) for seconds in needs]
    assert race.best(None, None, grid, 5, limit=16)[0].label == 0.1
    assert final == finalists
    assert sum(waited) < most_waited


def test_a_stopped_rival_gives_a_lower_bound():
    def results(rival):
        seconds = {speed.OURS: 1.0, speed.MFLD: rival}
        return {k: speed.Result("", [race.Lap(s, s, [])], 100.0) for k, s in seconds.items()}

    assert speed.summary(speed.MFLD, [results(4.0), results(9.0)])[1:] == ["6", "4"]
    assert speed.summary(speed.MFLD, [results(4.0), results(math.inf)])[1:] == ["> 20", "4"]


@pytest.mark.usefixtures("_ticks")
def test_the_speed_command_writes_its_table_and_plot_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(large_problems, "standard", lambda folder: {"tiny": TINY})
    monkeypatch.setattr(large_problems, "extra", dict)
    monkeypatch.setattr(speed, "reference", lambda problem, cache: OPTIMUM)
    flags = ["--out", str(tmp_path), "--seeds", "1", "--limit", "0.012"]
    speed.main(flags)
    monkeypatch.setattr(speed, "contest", lambda *args: sys.exit("measured again"))
    speed.main([*flags, "--resume"])
    with pytest.raises(SystemExit, match="measured again"):
        speed.main(flags)
    assert (tmp_path / "speed.md").read_text().count("| tiny |") == 5
    assert json.loads((tmp_path / "speed.json").read_text())["stops"]["tiny"][0][2] < 1
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_the_ablation_switches_every_mechanism():
    switched = {name for changes in ablation.WITHOUT.values() for name in changes}
    assert switched == set(vars(BoundedTuning())) - {"second_run_epochs"}


def test_a_run_without_searches_does_none_of_their_work():
    whole, without = (ablation.outcome(TINY, OPTIMUM, {"searches": s}, 0) for s in (True, False))
    assert whole.to_epsilon == without.to_epsilon < without.work < whole.work


def test_a_missing_data_file_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"needs uci_yacht\.npz.*MNIST/raw"):
        tabular.main(["--data", str(tmp_path), "--only", "yacht", "--out", str(tmp_path)])


def test_the_calibration_covers_a_small_problem():
    case = next(calibration.cases(SimpleNamespace()))
    points = [p for p in calibration.measure(case, 0) if isinstance(p, calibration.Point)]
    assert {point.kind for point in points} == set(calibration.MARKERS)
    assert all(point.estimate >= point.truth for point in points)


@pytest.mark.parametrize(("kind", "first"), [(SGLD, 0.25), (SAGALD, 1.25)])
def test_a_langevin_curve_starts_when_its_passes_allow_and_finds_a_good_step(kind, first):
    x = torch.randn(40, 2, generator=seeded()) + 3
    task = tasks.Task(
        "mean",
        lambda theta, row: tasks.gaussian(theta - row),
        tasks.gaussian,
        lambda theta: (theta - x.sum(0) / 41).norm(dim=1),
        (x,),
        torch.zeros(2),
        batch_size=2,
        passes=5,
    )
    curve = curves.best_step(task, kind(1, 1, 2), chains=4)
    assert (curve.passes[0], curve.passes[-1]) == (first, 5)
    assert curve.losses[-1] < 0.2


def test_the_ica_likelihood_is_its_formula():
    w, x = torch.randn(4, 3, generator=seeded()).split(3)
    expected = -(4 * (w @ x[0] / 2).cosh() ** 2).log().sum()
    torch.testing.assert_close(tasks.ica_log_likelihood(w, x[0]), expected)


def test_a_tabular_score_is_from_rows_that_the_fit_never_saw():
    x = pd.DataFrame({"a": np.linspace(0, 1, 40)})
    y, (train, test) = x["a"].to_numpy(copy=True), tabular.split(40, 0)
    y[test] += 100
    assert tabular.score(tabular.OURS, x, y, (train, test), 0)[0] == pytest.approx(100, abs=0.1)


@pytest.mark.parametrize("name", EXACT)
def test_the_exact_relu_optimum_has_duals_that_match_its_predictions(name):
    problem, f = EXACT[name], EXACT[name].predictions
    slopes = f - problem.y if problem.loss == "squared" else -problem.y * (-problem.y * f).sigmoid()
    torch.testing.assert_close(problem.duals.float(), slopes, atol=1e-4, rtol=0)
