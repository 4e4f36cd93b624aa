"""What a release stored opens whole, predicts as it did, and trains on to the same optimum."""

import inspect
import pickle
import shutil

import pytest
import torch

from tests.fixtures.cases import RELEASES
from tests.support import ROOT, assert_same_bits, fit_briefly, phase, rms
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.solvers.bounded.family import BoundedFamily
from torch_psdca.solvers.solved.family import SolvedFamily
from torch_psdca.storage import schema

FOLDER = ROOT / "tests/fixtures"
EXPECTED = {release: torch.load(FOLDER / release / "expected.pt") for release in RELEASES}
OLDER, NEWER, _ = RELEASES
every_case = pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in (OLDER, NEWER) for name in RELEASES[release]],
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def unpickled(release, name):
    return pickle.loads((FOLDER / release / f"{name}.pickle").read_bytes())


def assert_within_noise(predictions, known, model):
    """Two fits of M particles, each with a standard error of at most R/√M, agree within two."""
    spread = 1 if model.standardisation is None else model.standardisation.output_spread
    assert rms((predictions - known["final"]) / spread) < 2 * model.scale / model.num_particles**0.5


@every_case
def test_a_checkpoint_opens_whole(release, name):
    case, known = RELEASES[release][name], EXPECTED[release][name]
    saved = torch.load(FOLDER / release / f"{name}.pt")
    model, optimizer = case.build(known["x"], known["y"])
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(case.predict(model, known["x"]), known["predictions"])
    assert torch.equal(optimizer.duals, known["duals"])
    assert optimizer.duality_gap() == known["gap"]
    assert optimizer.gradient_evaluations == known["work"]
    assert optimizer.state_dict()["param_groups"][0].items() >= (
        saved["optimizer"]["param_groups"][0].items()
    )
    before, after = saved["optimizer"]["psdca"]["state"], optimizer.state_dict()["psdca"]["state"]
    assert_same_bits(after["positions"], before["positions"])
    assert_same_bits(after["weights"]["log"], before["log_weights"])
    assert after["verdict"]["lost"] == before["lost"]
    if transport := before.get("transport"):
        assert phase(optimizer) == ("pool" if transport["drift"] else "travel")
        assert_same_bits(after["phase_state"]["motion"]["velocity"], transport["velocity"])
    elif descent := before.get("descent"):
        motion, decay = after["phase_state"]["motion"], 2 * before["lambdas"][0]
        torch.testing.assert_close(motion["velocity"] * decay**0.5, descent["velocity"])
        torch.testing.assert_close((motion["stiffness"] - 1) * decay, descent["stiffness"])
        assert (phase(optimizer), motion["energy"]) == ("travel", descent["energy"])
    else:
        assert (phase(optimizer), after["phase_state"]["step_size"]) == (
            "reweight",
            before["step_size"],
        )


@every_case
def test_fit_finishes_the_interrupted_call(release, name, tmp_path):
    case, known = RELEASES[release][name], EXPECTED[release][name]
    path = shutil.copy(FOLDER / release / f"{name}.pt", tmp_path)
    epoch = torch.load(path)["optimizer"]["psdca"]["state"]["epoch"]
    model, optimizer = case.build(known["x"], known["y"])
    result = fit_briefly(optimizer, **{"max_epochs": 1000} | case.fit, checkpoint=path)
    assert result.history[0].epoch == epoch + 1
    assert result.converged == known["converged"]
    assert_within_noise(case.predict(model, known["x"]), known, model)


@pytest.mark.parametrize("name", ["descent", "marks", "gated", "chunks"])
def test_a_stored_run_trains_on_to_the_optimum_of_other_lambdas(name):
    """These were stored so near their own optimum that reaching it shows little."""
    case, known, x = RELEASES[OLDER][name], EXPECTED[OLDER][name], EXPECTED[OLDER][name]["x"]
    model, optimizer = case.build(x, known["y"])
    optimizer.load_state_dict(torch.load(FOLDER / OLDER / f"{name}.pt")["optimizer"])
    optimizer.param_groups[0].update(lambdas := {"lambda1": 0.3, "lambda2": 0.3})
    fit_briefly(optimizer, 60)
    optimum = MeanFieldNet(x.shape[1], **case.model | {"num_particles": 4000})
    PSDCA(optimum, (x, known["y"]), loss="squared", **lambdas).fit(progress=False)
    tolerance = 2 * model.scale * rms(model.neuron(model.particles, x)) / model.num_particles**0.5
    assert rms(model(x) - optimum(x)) < tolerance < rms(known["predictions"] - optimum(x))


@pytest.mark.parametrize("name", ["automatic", "function", "counts", "backbone"])
def test_an_automatic_run_keeps_the_settings_that_it_was_stored_with(name, tmp_path):
    case, known = RELEASES[NEWER][name], EXPECTED[NEWER][name]
    path = shutil.copy(FOLDER / NEWER / f"{name}.pt", tmp_path)
    saved, (model, optimizer) = torch.load(path), case.build(known["x"], known["y"])
    optimizer.fit(checkpoint=path, progress=False)
    assert optimizer.param_groups[0]["lambda2"] == saved["optimizer"]["param_groups"][0]["lambda2"]
    assert model.scale == saved["model"]["scale"]
    torch.testing.assert_close(
        model.standardisation.input_factor, saved["model"]["standardisation.input_factor"]
    )
    before = rms(known["predictions"] - known["final"])
    assert rms(case.predict(model, known["x"]) - known["final"]) < before / 2


def test_option_b_goes_back_to_iterates_from_before_the_checkpoint(tmp_path):
    case, known = RELEASES[OLDER]["marks"], EXPECTED[OLDER]["marks"]
    path = shutil.copy(FOLDER / OLDER / "marks.pt", tmp_path)
    model, optimizer = case.build(known["x"], known["y"])
    saved = torch.load(path)
    # With no epoch left to run, only the marks can give another iterate than the last.
    assert not fit_briefly(optimizer, saved["fit"]["epochs"], **case.fit, checkpoint=path).epochs
    assert not torch.equal(optimizer.duals, known["duals"])
    assert (model(known["x"]) - known["predictions"]).abs().max() < 0.3


@pytest.mark.parametrize("name", ["chunks", "gated"])
def test_a_pickled_model_predicts_and_trains_again(name):
    model, known = unpickled(OLDER, f"{name}_model"), EXPECTED[OLDER][name]
    torch.testing.assert_close(model(known["x"]), known["final"])
    data = known["x"], known["y"]
    optimizer = PSDCA(model, data, loss="squared", lambda1=1e-2, lambda2=1e-2, seed=1)
    assert optimizer.fit(progress=False).converged
    assert_within_noise(model(known["x"]), known, model)


@pytest.mark.parametrize("name", ["automatic", "backbone"])
def test_a_pickled_automatic_model_and_its_error_bars_predict_as_they_did(name):
    case, known = RELEASES[NEWER][name], EXPECTED[NEWER][name]
    model, predictive = (unpickled(NEWER, f"{name}_{part}") for part in ("model", "predictive"))
    for copy in (model, MeanFieldNet.from_state_dict(model.state_dict()), model.to_sequential()):
        torch.testing.assert_close(case.predict(copy, known["x"]), known["final"])
    torch.testing.assert_close(predictive(known["x"]), (known["final"], known["std"]))


@pytest.mark.parametrize("release", [OLDER, NEWER])
@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_a_pickled_estimator_predicts_and_fits_again(release, name):
    estimator, known = unpickled(release, name), EXPECTED[release][name]
    x, y = known["x"].numpy(), known["y"].numpy()
    outputs = getattr(estimator, "predict_proba", estimator.predict)(x)
    torch.testing.assert_close(torch.tensor(outputs), known["predictions"])
    if "std" in known:
        torch.testing.assert_close(torch.tensor(estimator.predict(x, True)[1]), known["std"])
    assert not hasattr(estimator, "scaler_")
    if name == "regressor":
        assert (estimator.model_(known["x"])[:, 0].numpy() == outputs).all()
    score = estimator.score(x, y)
    assert estimator.fit(x, y).score(x, y) > score - 0.05


@pytest.mark.parametrize("family", [BoundedFamily, SolvedFamily])
def test_the_stored_names_are_the_documented_ones(family):
    """Renaming a field changes the format. It then needs a new version and a migration."""
    documented = (ROOT / "docs/reference/format.md").read_text()
    for name, kind in schema.record_types(family).items():
        fields = ", ".join(f"`{field}`" for field in inspect.signature(kind).parameters)
        assert f"| `{name}` | {fields or 'None'} |" in documented
