"""Sparse rows stay sparse, and give what their dense form gives."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss

from benchmarks.large import text
from tests.batches.runs import start
from tests.support import assert_same_bits, automatic, gaussian, rms
from torch_psdca.core.sparse import SparseRows
from torch_psdca.sklearn import MeanFieldClassifier, MeanFieldRegressor
from torch_psdca.tables.tensors import as_sparse_rows

ROWS = 2500
TRAINED = slice(2000)
NEW = slice(2000, None)
X = sparse.random_array((ROWS, 1000), density=0.01, format="csr", dtype=np.float32, rng=0)
SIGNAL = X @ gaussian(1000, 1)[:, 0].numpy()
Y = SIGNAL + 0.3 * gaussian(ROWS, 1, seed=1)[:, 0].numpy()

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta")


def as_torch(x):
    return torch.from_numpy(x.toarray()).to_sparse()


def in_halves(x):
    """Every entry is stored twice, as COO allows."""
    x = x.tocoo()
    return sparse.coo_array((np.tile(x.data / 2, 2), np.tile(x.coords, 2)), x.shape)


FORMS = {
    "csc": sparse.csc_matrix,
    "repeated entries": in_halves,
    "torch coo": as_torch,
    "torch csr": lambda x: as_torch(x).to_sparse_csr(),
}


@pytest.fixture
def _never_dense(monkeypatch):
    to_dense = SparseRows.to_dense

    def only_a_few_columns(rows):
        assert rows.width < 10, "the rows were made dense"
        return to_dense(rows)

    monkeypatch.setattr(SparseRows, "to_dense", only_a_few_columns)


def test_products_and_row_selections_are_those_of_the_dense_rows():
    rows = as_sparse_rows(X, "x")
    full = torch.from_numpy(X.toarray())
    right, left = gaussian(1000, 4), gaussian(ROWS, 4)
    torch.testing.assert_close(rows @ right, full @ right)
    torch.testing.assert_close(rows.T @ left, full.T @ left)
    for chosen in (slice(5, 50, 3), torch.tensor([7, 2, 7]), full[:, 0] > 0, slice(0)):
        assert_same_bits(rows[chosen].to_dense(), full[chosen])


@pytest.fixture(scope="module")
def after_an_epoch():
    model, optimizer = start((X[TRAINED], Y[TRAINED]), width=1000)
    optimizer.step()
    return model(X[NEW])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("_never_dense")
def test_every_form_gives_the_same_model(form, after_an_epoch):
    model, optimizer = start((FORMS[form](X[TRAINED]), Y[TRAINED]), width=1000)
    optimizer.step()
    assert_same_bits(model(FORMS[form](X[NEW])), after_an_epoch)
    torch.testing.assert_close(model(torch.from_numpy(X[NEW].toarray())), after_an_epoch)


@pytest.mark.usefixtures("_never_dense")
def test_a_line_beside_a_column_of_another_scale_is_near_ridge_regression():
    effect = gaussian(ROWS, 1, seed=2).numpy()
    x = sparse.hstack([X, 50_000 + 10_000 * effect], "csr")
    y = Y + effect[:, 0]
    estimator = MeanFieldRegressor(random_state=0).fit(x[TRAINED], y[TRAINED])
    mean, std = estimator.predict(x[NEW], return_std=True)
    not_held_out = slice(1600)  # The hidden weights learn from no more.
    best = Ridge(0.3**2).fit(X[not_held_out], Y[not_held_out]).predict(X[NEW]) + effect[NEW, 0]
    assert np.std(mean - y[NEW]) < 1.25 * np.std(best - y[NEW])
    assert 0.8 < np.mean(abs(mean - y[NEW]) < 1.645 * std) < 0.97


@pytest.mark.usefixtures("_never_dense")
def test_a_classifier_takes_torch_rows():
    classifier = MeanFieldClassifier(random_state=0).fit(as_torch(X[TRAINED]), Y[TRAINED] > 0)
    assert classifier.score(as_torch(X[NEW]), Y[NEW] > 0) > 0.72


def test_many_classes_are_learnt_though_the_first_decay_wipes_out_the_weights(monkeypatch):
    """A constant has a log loss of 2.3, and logistic regression one of about 1.5."""
    monkeypatch.setattr(text, "TEXTS", 2000)
    monkeypatch.setattr(text, "TESTED", 1000)
    task = text.topics(classes=10)
    classifier = MeanFieldClassifier(num_particles=16, random_state=0).fit(task.x, task.y)
    assert log_loss(task.y_test, classifier.predict_proba(task.x_test)) < 1.7


@pytest.mark.parametrize("neuron", ["relu", "tanh"])
def test_narrow_sparse_rows_train_as_their_dense_form(neuron):
    x = X[:100, :20]
    predictions = []
    for rows in (x, x.toarray()):
        model, optimizer = automatic((rows, Y[:100]), particles=50, neuron=neuron, lambda2=0.01)
        optimizer.step()
        predictions.append(model(rows))
    assert rms(predictions[0] - predictions[1]) < 1e-4


def test_a_nan_is_named_by_its_row():
    x = X.copy()
    x.data[x.indptr[7]] = np.nan
    with pytest.raises(ValueError, match=r"NaN .* row 7"):
        start((x, Y), width=1000)
