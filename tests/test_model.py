import copy
import pickle

import pytest
import torch

from tests.support import Cosine, build, sample, stepped
from torch_psdca import MeanFieldNet


def weighted(**options):
    model = MeanFieldNet(3, num_particles=5, scale=2.5, **options)
    model.log_weights.normal_()
    return model, model.particles.detach(), model.log_weights.softmax(0)


def test_tanh_is_the_weighted_mean_of_its_neurons():
    (model, rows, weights), (x, _) = weighted(), sample()
    expected = sum(r * torch.tanh(x @ p[:3] + p[3]) for p, r in zip(rows, weights, strict=True))
    torch.testing.assert_close(model(x), 2.5 * expected[:, None])


@pytest.mark.parametrize("outputs", [1, 3])
def test_gated_has_a_gate_for_each_output(outputs):
    (model, rows, weights), (x, _) = weighted(out_features=outputs, neuron="gated"), sample()
    neurons = torch.stack([torch.tanh(x @ p[:3] + p[3]).outer(p[4:].tanh()) for p in rows])
    torch.testing.assert_close(model(x), 2.5 * (weights[:, None, None] * neurons).sum(0))
    torch.testing.assert_close(model.neuron(rows, x), neurons.squeeze(2))


def test_own_neuron():
    (model, rows, weights), (x, _) = weighted(neuron=Cosine()), sample()
    torch.testing.assert_close(model(x)[:, 0], 2.5 * weights @ Cosine()(rows, x))


def test_state_and_defaults():
    model = MeanFieldNet(3, 2, scale=1.0, dtype=torch.float64)
    assert {name: (tuple(t.shape), t.dtype) for name, t in model.state_dict().items()} == {
        "particles": ((1000, 6), torch.float64),
        "log_weights": ((1000,), torch.float64),
        "scale": ((), torch.float64),
        "layout": ((3,), torch.int64),
    }
    assert model(torch.zeros(0, 3)).shape == (0, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_features": 0}, "in_features"),
        ({"num_particles": 2.5}, "num_particles"),
        ({"scale": -1}, "scale"),
        ({"neuron": "gelu"}, "tanh.*gated.*relu"),
        ({"neuron": "tanh", "out_features": 2}, "gated"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        MeanFieldNet(**{"in_features": 3} | options)


def test_bad_neurons_and_inputs():
    with pytest.raises(TypeError, match="num_parameters"):
        MeanFieldNet(3, neuron=torch.tanh)
    with pytest.raises(ValueError, match="neuron returned shape"):
        MeanFieldNet(3, 2, neuron=Cosine())(torch.zeros(4, 3))
    with pytest.raises(ValueError, match=r"\[batch, 3\], got \[4, 5\]"):
        MeanFieldNet(3)(torch.zeros(4, 5))


def exported(model):
    batch = {0: torch.export.Dim("batch")}
    return torch.export.export(model, (torch.zeros(5, 3),), dynamic_shapes=(batch,)).module()


@pytest.mark.parametrize(
    "convert",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        exported,
    ],
    ids=["deepcopy", "pickle", "compile", "export"],
)
@pytest.mark.parametrize("neuron", ["tanh", "gated"])
def test_a_trained_model_converts(convert, neuron):
    model, optimizer = build(model=MeanFieldNet(3, num_particles=200, neuron=neuron))
    stepped(model, optimizer)
    x, _ = sample()
    torch.testing.assert_close(convert(model)(x), model(x))
