import numpy as np
import pandas
import pytest
import torch

from tests.support import assert_same_bits, build, sample, snapshot, stepped
from torch_psdca import MeanFieldNet

X = (3 * sample(width=4)[0]).round()
Y = sample(width=4)[1]


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "numpy": (X.numpy(), Y.numpy()),
    "float64": (X.double(), Y.double().numpy()),
    "integers": (X.long(), Y),
    "column": (X, Y[:, None]),
    "images": (X.reshape(-1, 1, 2, 2), Y),
    "non-contiguous": (X.T.contiguous().T, Y.repeat_interleave(2)[::2]),
    "reversed view": (X.flip(0).numpy()[::-1], read_only(Y.numpy().copy())),
    "big-endian": (X.numpy().astype(">f4"), Y),
    "lists": [X.tolist(), Y.tolist()],
    "data frame": (pandas.DataFrame(X.numpy()).astype({0: "Int64"}), pandas.Series(Y.numpy())),
    "requires grad": (X.clone().requires_grad_(), Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_as_users_hold_it_gives_the_clean_result(form):
    assert_same_bits(stepped(*build(FORMS[form], width=4)), stepped(*build((X, Y), width=4)))


@pytest.mark.parametrize("labels", [Y > 0, (Y > 0).long(), (Y > 0).numpy().astype(np.uint8)])
def test_labels_in_any_binary_form(labels):
    runs = [stepped(*build((X, y), width=4, loss="logistic")) for y in (labels, Y.sign())]
    assert_same_bits(*runs)


def test_the_model_takes_the_forms_that_the_optimizer_takes():
    model = MeanFieldNet(4)
    assert torch.equal(model(X.long().reshape(-1, 1, 2, 2)), model(X))


def test_the_optimizer_keeps_its_own_copy():
    x, y = X.clone(), Y.double()
    run = build((x, y), width=4)
    x.zero_(), y.zero_()
    assert_same_bits(stepped(*run), stepped(*build((X, Y), width=4)))


def spoiled(values, row, value):
    values = values.double()
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((spoiled(X, 7, torch.nan), Y), {}, "x has NaN.* row 7"),
        ((spoiled(X, 2, 1e300), Y), {}, "x has NaN or infinity, as torch.float32, in row 2"),
        ((X, spoiled(Y, 0, torch.inf)), {}, "y has NaN.* row 0"),
        ((X[:0], Y[:0]), {}, "no rows"),
        ((X, Y[:-1]), {}, "24 rows.* 23"),
        ((X[:, :3], Y), {}, "3 features.*in_features=4"),
        ((X, X), {}, "4 values.*out_features=1"),
        ((X, ["a"] * 24), {}, "y must be .* numbers"),
        (([[1.0], [1.0, 2.0]], [0, 0]), {}, "x must be a rectangular"),
        ((X, 1.0), {}, "single number"),
        ((X, Y.to_sparse()), {}, "dense"),
        (X, {}, r"pair \(x, y\)"),
        ((X, torch.arange(24) % 3 - 1), {"loss": "logistic"}, "y has -1, 0, 1"),
        ((X, torch.arange(24) % 2 * 2 + 2), {"loss": "logistic"}, "y has 2, 4"),
        ((X, Y), {"loss": "hinge"}, "squared.*logistic"),
        ((X, Y), {"lambda1": 0}, "lambda1"),
        ((X, Y), {"lambda2": -1e-3}, "lambda2"),
        ((X, Y), {"lambda2": float("nan")}, "lambda2"),
        ((X, Y), {"lr": -1}, "lr"),
        ((X, Y), {"seed": 0.5}, "seed"),
        ((X, Y), {"dual_update": "sgd"}, "newton.*coordinate"),
        ((X, Y), {"resample_every": 5}, "coordinate"),
        ((X, Y), {"resample_every": 0, "dual_update": "coordinate"}, "resample_every"),
    ],
)
def test_bad_input_is_refused_at_once(data, options, message):
    with pytest.raises(ValueError, match=message):
        build(data, width=4, **options)


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([3, 24], "24 is out of range"),
        ([-1], "-1 is out"),
        ([0.5], "integers"),
        ([True], "integers"),
    ],
)
def test_bad_indices_change_nothing(indices, message):
    run = build()
    before = stepped(*run)
    with pytest.raises(ValueError, match=message):
        run[1].step(indices=indices)
    assert_same_bits(snapshot(*run), before)


def test_targets_past_the_scale_get_a_warning():
    with pytest.warns(UserWarning, match='scale="auto", or a larger one'):
        build((X, 3 * Y), width=4)
