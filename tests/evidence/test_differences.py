"""Targets that depend on a small difference between large columns."""

import pandas as pd
import pytest
import torch

from tests.support import gaussian, rms, stepped
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.evidence.differences import differences

Z = gaussian(600, 5).double()
BID = 100 + 10 * Z[:, 0]
SIGNAL = Z[:, 1]
Y = SIGNAL + 0.1 * Z[:, 4]


def found(*columns, y=Y):
    cells = torch.stack(columns, 1)
    return differences(cells, list(range(len(columns))), torch.ones_like(cells[:, :1]), y[:, None])


@pytest.mark.parametrize("y", [Y, Y.abs()], ids=["linear", "its size"])
def test_a_rest_that_matters_is_found_among_gaps_and_outliers(y):
    ask = (BID + 1e-3 * SIGNAL).index_fill(0, torch.tensor([3]), -9999)
    gappy = Z[:, 3].masked_fill(Z[:, 2] > -2.5, torch.nan)
    (difference,) = found(BID.index_fill(0, torch.tensor([5]), torch.nan), gappy, Z[:, 2], ask, y=y)
    assert (difference.column, difference.partners) == (3, [0])
    assert difference.weights == pytest.approx([1], abs=1e-4)


def test_the_rest_of_a_sum_has_all_its_parts():
    (difference,) = found(BID, 5 * Z[:, 2], BID - 10 * Z[:, 2] + 0.01 * SIGNAL)
    assert difference.partners == [0, 1]
    assert difference.weights == pytest.approx([1, -2], abs=1e-3)


def test_none_is_found_in_copies_in_noise_or_between_unlike_columns():
    assert not found(BID, 2 * BID, (3 * BID).float().double(), BID + 1e-3 * Z[:, 2], SIGNAL)


@pytest.mark.parametrize("kind", ["numbers", "table", "dates"])
def test_it_is_fitted_as_least_squares_fits_it_and_is_stored_and_shipped(kind):
    x = torch.stack([BID, BID + 1e-4 * SIGNAL, Z[:, 2]], 1)
    if kind == "dates":
        seconds = {"start": 1.6e9 + 1e7 * Z[:, 0], "end": 1.6e9 + 1e7 * Z[:, 0] + 600 * SIGNAL}
        x = pd.DataFrame(
            {name: pd.to_datetime(seconds[name].numpy(), unit="s") for name in seconds}
        )
    model = MeanFieldNet(3, num_particles=64, neuron="relu")
    model = model if kind == "numbers" else MeanFieldNet.for_data(x, num_particles=64)
    stepped(model, PSDCA(model, (x[:300], Y[:300]), loss="squared", seed=0), 2)
    outputs = model(x)
    assert rms(outputs[300:, 0] - Y[300:]) < 0.13
    cells = x if kind == "numbers" else model.to_tensor(x)
    for form in (MeanFieldNet.from_state_dict(model.state_dict()), model.to_sequential()):
        with torch.no_grad():
            torch.testing.assert_close(form(cells), outputs, atol=1e-3, rtol=0)
