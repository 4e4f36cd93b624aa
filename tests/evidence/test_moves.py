"""Whether a warm start keeps the model's standardisation, or starts afresh."""

import copy
from functools import cache

import pytest
import torch

from tests.support import assert_same_bits, automatic, gaussian, stepped
from torch_psdca import PSDCA

ROWS = 440
FIRST = slice(400)
CHANGES = {
    "larger units": lambda x: 50 * x + 7,
    "smaller units": lambda x: x / 50,
    "one column's unit": lambda x: x * torch.tensor([30.0, 1, 1, 1]),
    "an offset": lambda x: x + 5,
    "the columns' order": lambda x: x.flip(1),
}


def rows(loss, noise=0.3, seed=0):
    """The last column is a flag that is set only after the first rows."""
    x = gaussian(ROWS, 4, seed=seed)
    x[:, 3] = torch.arange(ROWS) >= FIRST.stop
    y = x[:, 0].sin() + x[:, 1] / 2 + noise * gaussian(ROWS, 1, seed=seed + 10)[:, 0]
    return x, (y.sign() if loss == "logistic" else y)


def after_a_step(data, loss, neuron):
    model, optimizer = automatic(data, neuron=neuron, loss=loss)
    optimizer.step()
    return model


@cache
def trained(loss, neuron):
    x, y = rows(loss)
    return after_a_step((x[FIRST], y[FIRST]), loss, neuron)


def assert_starts_as_cold(data, loss, neuron):
    warm = copy.deepcopy(trained(loss, neuron))
    PSDCA(warm, data, loss=loss, seed=0).step()
    assert_same_bits(warm(data[0]), after_a_step(data, loss, neuron)(data[0]))


@pytest.mark.parametrize(
    ("change", "loss", "neuron"),
    [
        *((change, "logistic", "relu") for change in CHANGES),
        ("larger units", "logistic", "tanh"),
        ("smaller units", "squared", "relu"),
    ],
)
def test_changed_columns_start_afresh(change, loss, neuron):
    x, y = rows(loss)
    assert_starts_as_cold((CHANGES[change](x), y), loss, neuron)


def test_a_new_flag_that_decides_the_label_starts_afresh():
    x, y = rows("logistic")
    assert_starts_as_cold((x, y.maximum(2 * x[:, 3] - 1)), "logistic", "relu")


@pytest.mark.parametrize(
    ("loss", "noise", "seed"),
    [("squared", 0.02, 2), ("squared", 0.02, 4), ("logistic", 0.3, 0), ("quantile", 0.3, 0)],
)
def test_more_rows_of_the_same_kind_keep_it(loss, noise, seed):
    x, y = rows(loss, noise, seed)
    model, optimizer = automatic((x[FIRST, :3], y[FIRST]), neuron="relu", loss=loss)
    stepped(model, optimizer)
    factors = model.standardisation.input_factor.clone()
    PSDCA(model, (x[:, :3], y), loss=loss, seed=1).step()
    assert_same_bits(model.standardisation.input_factor, factors)
