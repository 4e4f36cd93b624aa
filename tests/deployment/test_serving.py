"""A model of a table with text, on its way to production, and its explanations."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from tests.support import Cosine, assert_same_bits, automatic, gaussian, sine, stepped
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.sklearn import MeanFieldRegressor


def table(rows, first_day):
    random = np.random.default_rng(first_day)
    shops = random.integers(80, size=rows)
    x = pd.DataFrame(
        {
            "shop": [f"shop {number}" for number in shops],
            "size": pd.Categorical(random.integers(3, size=rows)),
            "day": pd.Timestamp("2020") + pd.to_timedelta(first_day + np.arange(rows), "D"),
            "price": np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows)),
        }
    )
    y = np.sin(shops) + x["size"].astype(int) + x["price"].fillna(1) + (x["day"].dt.day_of_week > 4)
    return x, y + 0.3 * random.normal(size=rows)


X, Y = table(400, first_day=0)
NEW = table(600, first_day=100)[0]  # Half of them lie past the last date.
NEW.loc[:9, "shop"] = ["new", None] * 5


@pytest.fixture(scope="module")
def model():
    model = MeanFieldNet.for_data(X, 3, num_particles=40)
    stepped(model, PSDCA(model, (X, Y), loss="quantile", quantile=[0.55, 0.45, 0.5], seed=0), 2)
    return model.eval()


def test_text_goes_through_script_export_and_onnx(model, tmp_path):
    layers, cells = model.to_sequential().eval(), model.to_tensor(NEW)
    example = (model.to_tensor(X[:5]),)
    exported = torch.export.export(layers, example, dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.onnx.export(exported, f=tmp_path / "a.onnx", input_names=["x"])
    (onnx,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": cells.numpy()})
    forms = model, layers, exported.module(), torch.jit.script(layers)
    for outputs in (torch.tensor(onnx), *(form(cells) for form in forms)):
        torch.testing.assert_close(outputs, model(NEW), atol=1e-4, rtol=0)
    for form in (model, layers):
        with pytest.raises(ValueError, match="float64"):
            form(cells.float())


def test_a_category_of_integers_may_come_as_a_tensor(model):
    cells = model.to_tensor(NEW)
    cells[:, 1] = torch.tensor(NEW["size"].to_numpy(float))
    assert_same_bits(model(cells), model(NEW))


def test_a_batch_without_gradients_is_folded_to_the_same_outputs(model):
    with torch.no_grad():
        folded = model(NEW)
    torch.testing.assert_close(folded, model(NEW), atol=1e-4, rtol=0)


def test_an_estimator_predicts_a_row_as_in_any_batch_and_follows_its_model():
    estimator = MeanFieldRegressor(num_particles=300, random_state=0).fit(X, Y)
    batch = estimator.predict(NEW)
    for row in (0, 1, 20, 599):
        assert estimator.predict(NEW[row : row + 1]) == pytest.approx(batch[row], abs=1e-12)
    model = estimator.model_
    for _ in range(2):
        unfolded = model.to_sequential()(model.to_tensor(NEW))[:, 0].detach()
        np.testing.assert_allclose(estimator.predict(NEW), unfolded, atol=1e-5)
        model.particles.mul_(0.5)


def test_contributions_sum_to_the_outputs_less_one_baseline(model):
    contributions = model.contributions(NEW)
    assert contributions.shape == (600, 4, 3)
    baselines = model(NEW) - contributions.sum(1)
    torch.testing.assert_close(baselines, baselines[:1].expand(600, -1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("neuron", ["relu", "gated"])
def test_contributions_are_the_integrated_gradients(neuron):
    x, y = sine()
    model, optimizer = automatic((5 + x, torch.stack([y, 9 * x[:, 2]], 1)), 2, 30, neuron)
    stepped(model, optimizer, 2)
    centre = model.standardisation.input_centre.sum(0)
    row = 5 + gaussian(1, 3, seed=1)
    path = centre.lerp(row, (torch.arange(4000)[:, None] + 0.5) / 4000).requires_grad_()
    slopes = [torch.autograd.grad(model(path)[:, k].mean(), path)[0].sum(0) for k in range(2)]
    by_quadrature = (row - centre).T * torch.stack(slopes, 1)
    torch.testing.assert_close(model.contributions(row)[0], by_quadrature, atol=5e-3, rtol=0)
    with pytest.raises(TypeError, match="contributions needs a built-in neuron"):
        MeanFieldNet(3, neuron=Cosine()).contributions(row)


@pytest.mark.parametrize("is_table", [True, False])
def test_relevance_is_near_shuffling_for_coded_skewed_and_correlated_columns(is_table):
    z = gaussian(600, 6).double()
    is_coded = z[:, 4] > 0.5
    x = torch.stack([z[:, 0].masked_fill(is_coded, -9999), z[:, 1].exp(), *z.T[2:4]], 1)
    x[:, 3] = 0.95 * x[:, 2] + 0.3 * x[:, 3]
    y = 3 * is_coded + z[:, 1] + x[:, 2] * x[:, 3] + 0.1 * z[:, 5]
    model = MeanFieldNet(4, num_particles=100, neuron="relu", scale="auto")
    model = MeanFieldNet.for_data(x, num_particles=100) if is_table else model
    stepped(model, PSDCA(model, (x, y), loss="squared", seed=0))
    shuffled = [x.where(torch.arange(4) != column, x.roll(1, 0)) for column in range(4)]
    changes = torch.stack([(model(rows) - model(x)).square().mean() for rows in shuffled])
    torch.testing.assert_close(model.relevance(), changes / changes.sum(), atol=0.06, rtol=0)
    held = model.standardisation.typical.view(torch.float64)
    assert not (held[:, None] == x).all(2).any()
