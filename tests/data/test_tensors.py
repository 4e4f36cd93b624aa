"""Inputs that are not plain tensors work, or get an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.utils.data import TensorDataset

from tests.support import assert_same_bits, build, sample, stepped
from torch_psdca import MeanFieldNet

X, Y = sample()
FRAME = pd.DataFrame(X.numpy(), columns=["age", "size", "price"])
MASKED = np.ma.masked_equal(X.index_fill(0, torch.tensor(7), -999).numpy(), -999)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((MASKED, Y), "x has a masked value in row 7"),
        ((list(MASKED), Y), "x has a masked value in row 7"),
        ((X, MASKED[:, 0]), "y has a masked value in row 7"),
        (FRAME, "which column is the target"),
        ((X, scipy.sparse.csr_matrix(Y[:, None])), "toarray"),
        ((FRAME.assign(size="big"), Y), "column 'size'"),
        ((FRAME.assign(size=pd.Timestamp("2020-01-01")), Y), "column 'size'"),
        ((X, Y, Y), "sample_weight"),
    ],
)
def test_what_is_not_a_table_of_numbers_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        build(data)


@pytest.mark.parametrize("shuffled", ["y", "sample_weight", "groups"])
def test_an_index_in_another_order_is_refused_with_both_ways_to_match_it(shuffled):
    given = {"y": pd.Series(Y.numpy()), "sample_weight": FRAME.age**2, "groups": FRAME.age > 0}
    given[shuffled] = given[shuffled][::-1]
    with pytest.raises(ValueError, match=rf"{shuffled}.loc\[x.index\].* {shuffled}.to_numpy"):
        build((FRAME, given.pop("y")), **given)


def test_a_dataset_with_columns_is_no_frame():
    rows = TensorDataset(X, Y)
    rows.columns = ["a", "b", "c"]
    assert_same_bits(stepped(*build(rows)), stepped(*build((X, Y))))


def test_the_model_takes_arrays_and_frames():
    model, optimizer = build((FRAME, Y))
    stepped(model, optimizer)
    for form in (X.numpy(), X.tolist(), FRAME, np.ma.array(X.numpy())):
        assert_same_bits(model(form), model(X))
    with pytest.raises(ValueError, match="masked"):
        model(MASKED)


def test_reordered_columns_are_named_wherever_rows_come_in():
    model, optimizer = build((FRAME, Y))
    optimizer.step()
    rows = FRAME[["price", "size", "age"]], Y
    for use in (
        lambda: optimizer.fit_path(rows),
        lambda: optimizer.fit(validation=rows),
        lambda: optimizer.predictive(rows),
        lambda: model(rows[0]),
    ):
        with pytest.raises(ValueError, match=r"columns \['price', 'size', 'age'\]"):
            use()


def test_a_width_that_no_machine_holds_is_refused():
    with pytest.raises(ValueError, match="num_particles"):
        MeanFieldNet(3, num_particles=10**20)


def test_probabilities_in_bfloat16_work():
    predictions = []
    for y in (X.softmax(1), X.softmax(1).bfloat16()):
        model, optimizer = build((X, y), model=MeanFieldNet(3, 3), loss="cross_entropy")
        stepped(model, optimizer, 1)
        predictions.append(optimizer.duals)
    torch.testing.assert_close(*predictions, atol=0.01, rtol=0)
