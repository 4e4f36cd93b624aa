import copy
import pickle

import onnxruntime
import pytest
import torch
from torch import nn

from tests.support import Cosine, assert_same_bits, build, fitted, rms, sine, snapshot, stepped
from torch_psdca import PSDCA, MeanFieldNet

(X, Y), (X_TEST, Y_TEST) = sine(150), sine(200, seed=1)


def trained(x, outputs=1, scale="auto", **options):
    model = MeanFieldNet(x.shape[1], outputs, num_particles=60, scale=scale, **options)
    y = Y[: len(x), None].expand(-1, outputs)
    _, optimizer = build((x, 40 * y + 7 if scale == "auto" else y), model=model)
    stepped(model, optimizer)
    return model, optimizer


@pytest.mark.parametrize(
    ("offset", "outputs", "scale"), [(0, 1, 3.0), (0, 2, 3.0), (4, 1, "auto"), (1e5, 2, "auto")]
)
def test_stock_layers_give_the_same_outputs(offset, outputs, scale):
    model, _ = trained(X + offset, outputs, scale)
    before, layers = torch.get_rng_state(), model.to_sequential()
    assert torch.equal(torch.get_rng_state(), before)
    assert all(type(layer).__module__.startswith("torch.nn") for layer in layers.modules())
    x = (X_TEST + offset)[:, None]
    torch.testing.assert_close(layers(x), model(x), atol=1e-5 * rms(model(x)), rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_layers_take_timestamps_as_the_model_does_and_need_only_pytorch(dtype):
    x = (20 * X.double() + torch.tensor([0, 1.7e9, 0])).to(dtype)
    model, _ = trained(x)
    stored = pickle.dumps(model.to_sequential())
    assert b"torch_psdca" not in stored
    layers = pickle.loads(stored)
    for form in (layers, torch.jit.script(layers), torch.export.export(layers, (x,)).module()):
        torch.testing.assert_close(form(x), model(x), atol=1e-3, rtol=0)
    torch.testing.assert_close(layers.double()(x).float(), model(x), atol=1e-3, rtol=0)


def test_the_layers_of_a_table_take_whole_timestamps():
    x = (20 * X.double() + 1.7e9).long()
    model = MeanFieldNet.for_data(x, num_particles=20)
    stepped(*build((x, Y), model=model), 1)
    torch.testing.assert_close(model.to_sequential()(x), model(x), atol=1e-4, rtol=0)


def test_targets_that_float32_would_merge_are_predicted_in_float64():
    y = 1.7e9 + Y.double()
    model, optimizer = fitted((X, y), 1, 100, "relu")
    loaded = MeanFieldNet.from_state_dict(model.state_dict())
    for outputs in (model(X), loaded(X), model.to_sequential()(X), optimizer.predictive()(X)[0]):
        assert rms(outputs[:, 0] - y) < 0.05


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_table", [False, True])
def test_half_precision_spares_the_standardisation_and_refuses_rounded_inputs(dtype, is_table):
    x = X * torch.tensor([3e4, 2, 1]) + torch.tensor([9e4, 2020, 0])
    y = 1e5 + 3e4 * Y
    model = MeanFieldNet(3, num_particles=100, neuron="relu", scale="auto")
    model = MeanFieldNet.for_data(x, num_particles=100) if is_table else model
    optimizer = PSDCA(model, (x, y), loss="squared", seed=0)
    stepped(model, optimizer, 2)
    expected, band = model(x), optimizer.predictive()
    assert_same_bits(copy.deepcopy(band).to(dtype)(x), band(x))
    model.to(dtype)
    for outputs in (model(x), model.to_sequential()(x)):
        assert rms(outputs - expected) < 0.03 * y.std()
    assert model.relevance().argmax() == 0
    with pytest.raises(ValueError, match="cannot hold the values of column"):
        model(x.to(dtype))


def test_many_offset_columns_give_layers_of_the_models_size():
    model, _ = trained(100 + X[:30].repeat(1, 400)[:, :1000])
    assert (
        sum(p.numel() for p in model.to_sequential().parameters()) < 1.2 * model.particles.numel()
    )


@pytest.mark.parametrize("narrow", [False, True], ids=["whole", "compressed"])
def test_they_pass_script_export_and_onnx(narrow, tmp_path):
    model, optimizer = trained(X + 4, 2)
    layers, x = (optimizer.compress(8) if narrow else model.to_sequential()).eval(), X_TEST + 4
    shapes = [{0: torch.export.Dim("batch")}]
    torch.onnx.export(layers, (X,), tmp_path / "a.onnx", input_names=["x"], dynamic_shapes=shapes)
    (onnx,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": x.numpy()})
    exported = torch.export.export(layers, (X,), dynamic_shapes=shapes).module()
    for outputs in (torch.jit.script(layers)(x), exported(x), torch.tensor(onnx)):
        torch.testing.assert_close(outputs, layers(x), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("loss", "y", "outputs"),
    [
        ("squared", 100 * Y, 1),
        ("logistic", Y > 0, 1),
        ("cross_entropy", X.argmax(1), 3),
        (nn.PoissonNLLLoss(), (2 + Y).exp().round(), 1),
    ],
    ids=["squared", "logistic", "cross-entropy", "poisson"],
)
def test_a_twentieth_of_the_width_gives_nearly_the_same_outputs(loss, y, outputs):
    model, optimizer = fitted((10 * X, y), outputs, loss=loss)
    before, narrow = snapshot(model, optimizer), optimizer.compress(20)
    assert narrow[-1].in_features == 20
    wanted = model(10 * X)
    assert rms(narrow(10 * X) - wanted) < 0.05 * wanted.std()
    # Off the training rows the model has Monte Carlo wiggles, which so few units cannot copy.
    features = model.neuron(model.particles, model.standardisation.inputs(10 * X_TEST))
    noise = model.scale * rms(features) / 20 * model.standardisation.output_spread.mean()
    assert rms(narrow(10 * X_TEST) - model(10 * X_TEST)) < noise
    torch.testing.assert_close(snapshot(model, optimizer), before)


def test_what_cannot_be_shipped_is_named():
    with pytest.raises(ValueError, match="more than the model's 60"):
        trained(X)[1].compress(61)
    model, optimizer = trained(X, neuron=Cosine())
    for ship in (model.to_sequential, lambda: optimizer.compress(5)):
        with pytest.raises(TypeError, match="built-in neuron"):
            ship()
