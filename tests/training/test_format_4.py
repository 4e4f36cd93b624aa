"""What release 4a72039 stored opens whole, predicts as it did, and trains on as it would have."""

import shutil

import pytest
import torch
from torch import distributed as dist

from tests.fixtures.cases import FORMAT_4, TWO_RANKS, frame, table_of_format_4
from tests.support import assert_same_bits, fit_briefly, on_two_ranks, rms
from tests.training.test_released_files import EXPECTED, FOLDER, assert_within_noise, unpickled
from torch_psdca import PSDCA, MeanFieldNet

RELEASE = "4a72039"
KNOWN = EXPECTED[RELEASE]
BOUNDED = ("travel", "pool", "reweight", "marks")
ESTIMATORS = [name for name in KNOWN if name.endswith(("regressor", "classifier"))]

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def loaded(case, name):
    saved = torch.load(FOLDER / RELEASE / f"{name}.pt")
    model, optimizer = case.build(KNOWN[name]["x"], KNOWN[name]["y"])
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer, saved["optimizer"]


def tensors(stored):
    """All that a stored run holds, however its records name and nest them."""
    if isinstance(stored, dict):
        return [tensor for part in stored.values() for tensor in tensors(part)]
    return [stored] if isinstance(stored, torch.Tensor) else []


def assert_same_step(actual, expected):
    """Another processor rounds otherwise, but an epoch with other draws would be 1% or more off."""
    assert rms(actual - expected) < 2e-3 * expected.std()


@pytest.mark.parametrize("name", FORMAT_4)
def test_a_checkpoint_opens_whole(name):
    case, known = FORMAT_4[name], KNOWN[name]
    model, optimizer, saved = loaded(case, name)
    torch.testing.assert_close(case.predict(model, known["x"]), known["predictions"])
    assert torch.equal(optimizer.duals, known["duals"])
    assert optimizer.duality_gap() == known["gap"]
    assert optimizer.gradient_evaluations == known["work"]
    again = optimizer.state_dict()
    assert again["param_groups"] == saved["param_groups"]
    assert_same_bits(again["psdca"]["basis"], saved["psdca"]["basis"])
    before = tensors(saved["psdca"]["state"])
    for tensor in tensors(again["psdca"]["state"]):
        assert any(torch.equal(tensor, old) for old in before)


@pytest.mark.parametrize("name", [name for name in FORMAT_4 if name not in BOUNDED])
def test_solved_output_weights_take_the_step_that_the_release_took(name, monkeypatch):
    """The files are from a processor with bfloat16 instructions, which any other can emulate."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    model, optimizer, _ = loaded(FORMAT_4[name], name)
    optimizer.step()
    assert_same_step(FORMAT_4[name].predict(model, KNOWN[name]["x"]), KNOWN[name]["next"])


def test_a_run_from_before_its_first_step_keeps_its_settings():
    case, known = FORMAT_4["relu_pool"], KNOWN["unstarted"]
    model, optimizer, saved = loaded(case, "unstarted")
    optimizer.step()
    assert model.scale == saved["psdca"]["standardisation"]["scale"]
    assert_same_step(case.predict(model, known["x"]), known["next"])


@pytest.mark.parametrize("name", FORMAT_4)
def test_fit_finishes_the_interrupted_call(name, tmp_path):
    case, known = FORMAT_4[name], KNOWN[name]
    path = shutil.copy(FOLDER / RELEASE / f"{name}.pt", tmp_path)
    saved = torch.load(path)
    model, optimizer = case.build(known["x"], known["y"])
    result = fit_briefly(optimizer, **{"max_epochs": 1000} | case.fit, checkpoint=path)
    assert result.history[0].epoch == saved["optimizer"]["psdca"]["state"]["epoch"] + 1
    assert result.converged
    assert optimizer.param_groups[0]["lambda2"] == saved["optimizer"]["param_groups"][0]["lambda2"]
    assert model.scale == saved["model"]["scale"]
    assert_within_noise(case.predict(model, known["x"]), known, model)


def resume_on_two_ranks(rank, meeting):
    saved = torch.load(FOLDER / RELEASE / "two_ranks.pt")
    x, y = saved["x"], saved["y"]
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=2)
    model, optimizer = TWO_RANKS.build(x[rank::2], y[rank::2], process_group=dist.group.WORLD)
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(model(x), saved["predictions"])
    optimizer.step()
    assert_same_step(model(x), saved["next"])
    dist.destroy_process_group()


def test_rows_that_two_ranks_shared_resume_on_two_and_on_one(tmp_path):
    on_two_ranks(resume_on_two_ranks, tmp_path)
    saved = torch.load(FOLDER / RELEASE / "two_ranks.pt")
    model, optimizer = TWO_RANKS.build(saved["x"], saved["y"])
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.fit(progress=False).converged
    assert rms(model(saved["x"]) - saved["final"]) < 0.05 * saved["y"].std()


@pytest.mark.parametrize("name", ["table", "classes", "readout", "backbone"])
def test_a_pickled_model_and_its_error_bars_predict_as_they_did(name):
    case, known = FORMAT_4[name], KNOWN[name]
    model = unpickled(RELEASE, f"{name}_model")
    rebuilt = MeanFieldNet.from_state_dict(model.state_dict(), neuron=model.neuron)
    for copy in (model, rebuilt):
        torch.testing.assert_close(case.predict(copy, known["x"]), known["final"])
    band = unpickled(RELEASE, f"{name}_predictive")(case.inputs(known["x"]))
    torch.testing.assert_close(band, (known["mean"], known["std"]))


@pytest.mark.parametrize("name", ["layers", "compressed"])
def test_pickled_stock_layers_predict_as_they_did(name):
    known = KNOWN["layers"]
    torch.testing.assert_close(unpickled(RELEASE, name)(known["x"]), known[name])


# The files are kept small, and 64 bounded neurons are too few to converge.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_pickled_estimator_predicts_as_it_did_and_goes_on_warm(name):
    estimator, known = unpickled(RELEASE, name), KNOWN[name]
    x = frame(known["x"] - 5) if name.startswith("table") else known["x"].numpy()
    outputs = getattr(estimator, "predict_proba", estimator.predict)(x)
    torch.testing.assert_close(torch.tensor(outputs), known["predictions"])
    torch.testing.assert_close(torch.tensor(estimator.feature_importances_), known["importances"])
    if "std" in known:
        torch.testing.assert_close(torch.tensor(estimator.predict(x, True)[1]), known["std"])
    neuron = repr(estimator.model_.neuron)
    score = estimator.score(x, known["y"].numpy())
    estimator.set_params(warm_start=True).fit(x, known["y"].numpy())
    assert estimator.score(x, known["y"].numpy()) > score - 0.05
    assert repr(estimator.model_.neuron) == neuron


def test_a_checkpoint_resumes_on_a_table_that_is_now_read_otherwise():
    """The release took times to UTC, and any text with a word or a date in it for levels."""
    x, y = table_of_format_4()
    saved = known = torch.load(FOLDER / RELEASE / "reread.pt")
    for _ in range(2):  # The second time from what today's release stores of that run.
        model = MeanFieldNet.for_data(x, num_particles=16)
        optimizer = PSDCA(model, (x, y), loss="squared", seed=0)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.testing.assert_close(model(x), known["predictions"])
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    optimizer.step()
    assert rms(model(x) - known["predictions"]) < 0.3 * y.std()
