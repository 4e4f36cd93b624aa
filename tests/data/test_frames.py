"""`MeanFieldNet.for_data`: tables as users hold them."""

import io

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from tests.support import assert_same_bits, fitted, gaussian, rms, sine
from torch_psdca import PSDCA, MeanFieldNet

EFFECTS = {"Oslo": 2.0, "Lima": -1.0, "=1+1": 0.5, "": -2.0}


def table(rows, seed):
    random = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "size": random.normal(size=rows),
            "city": random.choice(list(EFFECTS), rows),
            "member": random.random(rows) < 0.5,
            "day": pd.Timestamp("2020") + pd.to_timedelta(random.integers(1400, size=rows), "D"),
            "income": random.lognormal(10, 1, rows),
            "id": [f"{seed}-{row}" for row in range(rows)],
        }
    )
    x.loc[random.random(rows) < 0.2, "income"] = np.nan
    y = 2 * (x["size"] > 0.3) + x["city"].map(EFFECTS) + x["member"] + 1.5 * x["income"].isna()
    return x, y + 2 * (x["day"].dt.day_of_week >= 5) + 0.1 * random.normal(size=rows)


def trained(x, y):
    model = MeanFieldNet.for_data(x, num_particles=256)
    assert PSDCA(model, (x, y), loss="squared", seed=0).fit(progress=False).converged
    return model.requires_grad_(False)


(X, Y), (NEW, TRUTH) = table(500, 0), table(300, 1)


@pytest.fixture(scope="module")
def model():
    return trained(X, Y)


def test_every_kind_of_column_is_learnt_and_has_its_share(model):
    assert rms(model(NEW)[:, 0] - torch.tensor(TRUTH)) < 0.2 * TRUTH.std()
    shares = dict(zip(X, model.relevance().tolist(), strict=True))
    assert sum(shares.values()) == pytest.approx(1)
    parts = {"size": 4 * 0.38 * 0.62, "city": 2.3, "member": 0.25, "day": 40 / 49, "income": 0.36}
    for name, variance in parts.items():
        assert shares[name] == pytest.approx(variance / sum(parts.values()), abs=0.06)
    assert shares["id"] < 1e-6


FORMS = {
    "nullable": lambda x: x.convert_dtypes(),
    "objects": lambda x: x.astype(object).where(x.notna(), None),
    "categories": lambda x: x.astype({"city": pd.CategoricalDtype(["?", *EFFECTS][::-1])}),
    "a zone": lambda x: x.assign(day=x["day"].dt.tz_localize("Etc/GMT-9")),
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "dicts": lambda x: x[list(x)[::-1]].to_dict("records"),
    "rows": lambda x: x.to_numpy().tolist(),
    "dates as text": lambda x: x.assign(day=x["day"].dt.strftime("%Y-%m-%d")),
    "an array": lambda x: x.to_numpy(),
    "another index": lambda x: x.set_axis(range(len(x), 0, -1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_another_form_of_the_same_cells_predicts_the_same(model, form):
    torch.testing.assert_close(model(FORMS[form](NEW)), model(NEW))


@pytest.mark.parametrize("form", ["nullable", "an array"])
def test_and_trains_the_same(model, form):
    torch.testing.assert_close(trained(FORMS[form](X), Y)(NEW), model(NEW))


@pytest.mark.parametrize(
    "cell", [{"city": "Rome"}, {"city": None}, {"size": pd.NA}, {"day": pd.NaT}]
)
def test_what_training_never_saw_gives_a_prediction_among_the_others(model, cell):
    (name,), outputs = cell, model(NEW[:20].assign(**cell))
    others = torch.stack([model(NEW[:20].assign(**{name: value})) for value in X[name][:40]])
    assert (others.amin(0) - 0.3 < outputs).all()
    assert (outputs < others.amax(0) + 0.3).all()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: x.drop(columns="city"), "lacks.*city"),
        (lambda x: x.rename(columns={"size": "Size"}), "lacks.*size"),
        (lambda x: x[list(x)[::-1]], "same order"),
        (lambda x: x.assign(income=np.inf), "infinity in column 'income'"),
        (lambda x: x.assign(city=[[1]] * len(x)), "'city' holds a list"),
        (lambda x: x.assign(size=[[1]] * len(x)), "'size' holds a list"),
        (lambda x: x.assign(size="large"), "'size'.*should hold numbers"),
    ],
)
def test_a_bad_column_is_named_before_and_after_saving(model, change, named):
    for own in (model, MeanFieldNet.from_state_dict(model.state_dict())):
        with pytest.raises(ValueError, match=named):
            own(change(NEW))
    with pytest.raises(ValueError, match=named):
        PSDCA(MeanFieldNet.for_data(X), (change(X), Y), loss="squared")


def test_the_encoding_is_in_the_state_dict(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    state, blank = (
        torch.load(io.BytesIO(file.getvalue())),
        MeanFieldNet.for_data(X, num_particles=256),
    )
    blank.load_state_dict(state)
    for copy in (blank, MeanFieldNet.from_state_dict(state)):
        assert_same_bits(copy(NEW), model(NEW))


def test_a_plain_model_keeps_its_column_names_too():
    x, y = sine()
    frame = pd.DataFrame(x, columns=list("abc"))
    loaded = MeanFieldNet.from_state_dict(fitted((frame, y))[0].state_dict())
    with pytest.raises(ValueError, match="same order"):
        loaded(frame[list("cba")])


def test_thousands_of_levels_and_wide_rows_stay_narrow():
    levels = pd.DataFrame({"a": (np.arange(6000) % 3000).astype(str), "b": np.arange(6000) % 2})
    for x, most in ((levels, 70), (gaussian(50, 64).view(-1, 8, 8), 66)):
        model = MeanFieldNet.for_data(x, num_particles=8)
        PSDCA(model, (x, gaussian(len(x), 1, seed=1)), loss="squared", lambda2=0.1)
        assert model.particles.shape[1] <= most


def test_a_model_on_numbers_exports_to_onnx_with_its_ramps(tmp_path):
    (x, y), new = sine(100), sine(20, seed=1)[0]
    x[::9, 1] = new[::5, 1] = torch.nan
    model, shapes = trained(x, y).eval(), [{0: torch.export.Dim("batch")}]
    assert model.particles.shape[1] > 20
    torch.onnx.export(model, (x,), tmp_path / "a.onnx", input_names=["x"], dynamic_shapes=shapes)
    (onnx,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": new.numpy()})
    for outputs in (torch.tensor(onnx), model.to_sequential()(new)):
        torch.testing.assert_close(outputs, model(new), atol=1e-4, rtol=0)
