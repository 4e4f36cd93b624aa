"""A model's state says what the model is."""

import io

import pytest
import safetensors.torch
import torch
from torch import nn

from tests.support import Cosine, assert_same_bits, build, sine, stepped
from torch_psdca import PSDCA, MeanFieldNet

X, Y = sine()


def trained(outputs=1, **options):
    model = MeanFieldNet(3, outputs, num_particles=50, **options)
    stepped(*build((10 + X, Y[:, None].expand(-1, outputs)), model=model))
    return model


def stored(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 3.1},
        {"scale": "auto"},
        {"scale": "auto", "outputs": 2, "dtype": torch.float64},
        {"scale": 2.0, "neuron": "gated"},
    ],
    ids=str,
)
def test_a_state_dict_alone_rebuilds_the_model(options):
    model = trained(**options)
    state, before = stored(model), torch.get_rng_state()
    assert all(map(torch.is_tensor, state.values()))
    assert_same_bits(MeanFieldNet.from_state_dict(state)(10 + X), model(10 + X))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("saved", [3.0, "auto"])
@pytest.mark.parametrize("built", [1.0, "auto"])
def test_loading_restores_the_scale_and_the_standardisation(saved, built):
    model = nn.Sequential(trained(scale=saved))
    other = nn.Sequential(MeanFieldNet(3, num_particles=50, scale=built))
    other.load_state_dict(stored(model))
    assert_same_bits(other(10 + X), model(10 + X))


def test_an_own_neuron_must_be_passed():
    model = trained(neuron=Cosine(), scale=3.0)
    with pytest.raises(ValueError, match="Pass it as neuron"):
        MeanFieldNet.from_state_dict(stored(model))
    assert_same_bits(MeanFieldNet.from_state_dict(stored(model), neuron=Cosine())(X), model(X))


def test_a_state_of_the_same_shape_and_another_meaning_is_refused():
    other = MeanFieldNet(2, num_particles=50, neuron="gated")
    with pytest.raises(RuntimeError, match="from_state_dict"):
        other.load_state_dict(stored(trained(scale=3.0)))
    assert other.scale == 1


def test_a_state_without_a_description_loads_strictly():
    model, other = trained(scale=3.0), MeanFieldNet(3, num_particles=50, scale=3.0)
    old = {key: stored(model)[key] for key in ("particles", "log_weights")}
    other.load_state_dict(old)
    assert_same_bits(other(X), model(X))
    with pytest.warns(UserWarning, match="scale=1"):
        torch.testing.assert_close(3 * MeanFieldNet.from_state_dict(old)(X), model(X))


def table_model(x=X, **options):
    model = MeanFieldNet.for_data(x, num_particles=20)
    return model, PSDCA(model, (x, Y), **{"loss": "squared", "seed": 0} | options)


def test_accelerate_saves_and_loads_a_run_on_a_table(tmp_path, caplog):
    from accelerate import Accelerator

    first, second = table_model(), table_model()
    stepped(*first, 2)
    for run, method in ((first, "save_state"), (second, "load_state")):
        accelerator = Accelerator()
        accelerator.prepare(*run)
        getattr(accelerator, method)(tmp_path)
    assert "Removed shared tensor" not in caplog.text
    assert_same_bits(stepped(*second, 1), stepped(*first, 1))


def test_a_state_that_lost_its_empty_tensors_or_still_has_them_loads():
    model, optimizer = table_model()
    optimizer.step()
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    of_format_4 = state | {"standardisation.encoding.period": torch.zeros(0, dtype=torch.int64)}
    for saved in (state, of_format_4):
        assert_same_bits(MeanFieldNet.from_state_dict(saved)(X), model(X))
