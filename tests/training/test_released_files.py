"""What a release stored opens whole, predicts as it did, and trains on to the same optimum."""

import pickle
import shutil

import pytest
import torch

from tests.fixtures.cases import FORMAT_2 as CASES
from tests.support import ROOT, fit_briefly
from torch_psdca import PSDCA
from torch_psdca.sklearn import estimators
from torch_psdca.training import schema

FOLDER = ROOT / "tests/fixtures/74fd774"
EXPECTED = torch.load(FOLDER / "expected.pt")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def assert_within_noise(model, known):
    """Two fits of M particles, each with a standard error of at most R/√M, agree within two."""
    apart = (model(known["x"]) - known["final"]).square().mean().sqrt()
    assert apart < 2 * model.scale / model.num_particles**0.5


def loaded(name):
    saved, known = torch.load(FOLDER / f"{name}.pt"), EXPECTED[name]
    model, optimizer = CASES[name].build(known["x"], known["y"])
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved, known, model, optimizer


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_opens_whole(name):
    saved, known, model, optimizer = loaded(name)
    torch.testing.assert_close(model(known["x"]), known["predictions"])
    assert torch.equal(optimizer.duals, known["duals"])
    assert (optimizer.duality_gap(), optimizer.gradient_evaluations) == (
        known["gap"],
        known["work"],
    )
    before, after = saved["optimizer"]["psdca"]["state"], optimizer.state_dict()["psdca"]["state"]
    descent, transport = before.pop("descent"), after["transport"]
    assert (descent is None) == (transport is None)
    if descent is not None:
        decay = 2 * before["lambdas"][0]
        torch.testing.assert_close(transport["velocity"] * decay**0.5, descent["velocity"])
        torch.testing.assert_close((transport["stiffness"] - 1) * decay, descent["stiffness"])
        assert transport["energy"] == descent["energy"]
    for key in before:
        if before[key] is None or key == "plateau":
            assert after[key] == before[key]
        else:
            torch.testing.assert_close(after[key], before[key], rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_fit_finishes_the_interrupted_call(name, tmp_path):
    case, known = CASES[name], EXPECTED[name]
    path = shutil.copy(FOLDER / f"{name}.pt", tmp_path)
    epoch = torch.load(path)["optimizer"]["psdca"]["state"]["epoch"]
    model, optimizer = case.build(known["x"], known["y"])
    result = fit_briefly(optimizer, **{"max_epochs": 1000} | case.fit, checkpoint=path)
    assert result.history[0].epoch == epoch + 1
    assert result.converged == known["converged"]
    assert_within_noise(model, known)


def test_option_b_goes_back_to_iterates_from_before_the_checkpoint(tmp_path):
    case, known = CASES["marks"], EXPECTED["marks"]
    path = shutil.copy(FOLDER / "marks.pt", tmp_path)
    model, optimizer = case.build(known["x"], known["y"])
    saved = torch.load(path)
    # With no epoch left to run, only the marks can give another iterate than the last.
    assert not fit_briefly(optimizer, saved["fit"]["epochs"], **case.fit, checkpoint=path).epochs
    assert not torch.equal(optimizer.duals, known["duals"])
    assert (model(known["x"]) - known["predictions"]).abs().max() < 0.3


@pytest.mark.parametrize("name", ["chunks", "gated"])
def test_a_pickled_model_predicts_and_trains_again(name):
    model, known = pickle.loads((FOLDER / f"{name}_model.pickle").read_bytes()), EXPECTED[name]
    torch.testing.assert_close(model(known["x"]), known["final"])
    data = known["x"], known["y"]
    optimizer = PSDCA(model, data, loss="squared", lambda1=1e-2, lambda2=1e-2, seed=1)
    with pytest.warns(UserWarning, match="starts afresh"):
        assert optimizer.fit(progress=False).converged
    assert_within_noise(model, known)


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_a_pickled_estimator_predicts_and_fits_again(name):
    estimator, known = pickle.loads((FOLDER / f"{name}.pickle").read_bytes()), EXPECTED[name]
    x, y = known["x"].numpy(), known["y"].numpy()
    outputs = getattr(estimator, "predict_proba", estimator.predict)(x)
    torch.testing.assert_close(torch.tensor(outputs), known["predictions"])
    score = estimator.score(x, y)
    assert estimator.fit(x, y).score(x, y) > score - 0.05


def test_a_pickled_estimator_does_not_depend_on_todays_constants(monkeypatch):
    monkeypatch.setattr(estimators, "REACH", 2.5)
    test_a_pickled_estimator_predicts_and_fits_again("regressor")


@pytest.mark.parametrize("name", ["marks", "gated"])
def test_renaming_the_classes_does_not_change_what_is_stored(name):
    names = {kind: kind.__name__ for kind in schema.NAMES}
    try:
        for kind in names:
            kind.__name__ = "Renamed"
        test_a_checkpoint_opens_whole(name)
    finally:
        for kind, original in names.items():
            kind.__name__ = original
