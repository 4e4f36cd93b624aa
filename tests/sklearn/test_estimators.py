import pickle
import threading
import warnings
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.datasets import load_wine, make_friedman1
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from benchmarks.small_problems import Small
from tests.data.test_frames import table
from tests.support import WAVE, gaussian, rms, seeded, sine
from torch_psdca import PSDCA
from torch_psdca.sklearn import MeanFieldClassifier, MeanFieldRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

QUICK = {"neuron": None, "num_particles": 100, "lambda2": 0.1, "max_epochs": 2}
EXPECTED_FAILURES = dict.fromkeys(
    (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")),
    "A weighted fit and one on repeated rows agree to Monte Carlo error, not to 1e-7.",
)


@parametrize_with_checks(
    [
        kind(**settings)
        for kind in (MeanFieldRegressor, MeanFieldClassifier)
        for settings in (QUICK, {"num_particles": 32, "max_epochs": 1})
    ],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_raw_columns_in_a_frame_give_a_good_model_that_pickles():
    x, y = make_friedman1(900, 5, noise=0.5, random_state=0)
    frame = pd.DataFrame(x * [1e4, 1, 1e-3, 1, 1] + 500, columns=list("abcde")).assign(f=7)
    y, before = 1e3 * y - 2e6, torch.get_rng_state()
    model = MeanFieldRegressor(num_particles=300, random_state=0).fit(frame[:200], y[:200])
    assert torch.equal(torch.get_rng_state(), before)
    linear = LinearRegression().fit(x[:200], y[:200]).score(x[200:], y[200:])
    assert 1 - model.score(frame[200:], y[200:]) < (1 - linear) / 4
    assert (pickle.loads(pickle.dumps(model)).predict(frame) == model.predict(frame)).all()
    assert model.feature_importances_.argmax() == 3
    assert model.feature_importances_[5] < 1e-6
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[list("fedcba")])


def test_noise_is_not_fitted():
    x, y = np.split(np.random.default_rng(0).normal(size=(400, 4)), [3], axis=1)
    model = MeanFieldRegressor(num_particles=200, random_state=0).fit(x[:200], y[:200, 0])
    assert model.score(x[200:], y[200:]) > -0.15


def test_named_classes_in_a_pipeline_and_a_grid_search():
    x, y = load_wine(return_X_y=True)
    x[::9, 2], y = np.nan, np.array(["Barolo", "Grignolino", "Barbera"])[y]
    x, x_test, y, y_test = train_test_split(x, y, random_state=0)
    pipeline = make_pipeline(
        SimpleImputer(), MeanFieldClassifier(num_particles=200, random_state=0)
    )
    search = GridSearchCV(pipeline, {"meanfieldclassifier__lambda2": [0.05, 1e3]}, cv=2).fit(x, y)
    assert search.best_index_ == 0
    assert search.score(x_test, y_test) > 0.9


def test_running_out_of_epochs_gives_scikit_learns_warning():
    with pytest.warns(ConvergenceWarning, match="max_epochs=2"):
        MeanFieldRegressor(**QUICK).fit(np.eye(3), [1, 2, 3])


def test_error_bars_cover_new_rows_and_pickle():
    x, y = make_friedman1(3600, 5, noise=1.0, random_state=0)
    model = MeanFieldRegressor(num_particles=300, random_state=0).fit(x[:600], y[:600])
    mean, std = pickle.loads(pickle.dumps(model)).predict(x[600:], return_std=True)
    assert (mean == model.predict(x[600:])).all()
    covered = np.mean(abs(mean - y[600:]) < 1.645 * std)
    assert covered == pytest.approx(0.9, abs=3 * (0.09 / 120 + 0.09 / 3000) ** 0.5)
    with pytest.raises(ValueError, match="at least 10 rows"):
        model.fit(x[:9], y[:9]).predict(x, return_std=True)


def test_an_outlier_does_not_set_the_scale_of_the_huber_loss():
    x, y = (values.numpy() for values in sine())
    y[0] = 100
    assert MeanFieldRegressor(loss="huber", random_state=0).fit(x, y).score(x[1:], y[1:]) > 0.8


def test_a_column_or_target_that_never_varied_stays_out_of_it():
    x, y = (values.numpy() for values in sine())
    model = MeanFieldRegressor(random_state=0).fit(np.c_[x, 0 * y + 3], np.c_[y, 0 * y + 5])
    predictions = model.predict(np.c_[x, 0 * y + 8])
    assert (predictions == model.predict(np.c_[x, 0 * y + 3])).all()
    assert (predictions[:, 1] == 5).all()


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_class_without_weight_stays_with_probability_zero(dropped):
    x, y = load_wine(return_X_y=True)
    model = MeanFieldClassifier(num_particles=200, random_state=0)
    vote = VotingClassifier([("ours", model)], voting="soft").fit(x, y, sample_weight=y != dropped)
    assert vote.estimators_[0].classes_.tolist() == [0, 1, 2]
    assert not vote.predict_proba(x)[:, dropped].any()
    assert vote.score(x[y != dropped], y[y != dropped]) > 0.95


@pytest.mark.parametrize("class_weight", ["balanced", {"rare": 9}])
def test_class_weights_are_sample_weights(class_weight):
    x = np.random.default_rng(0).normal(size=(100, 2))
    y = np.where(np.arange(100) < 10, "rare", "common")
    settings = {"num_particles": 200, "random_state": 0}
    by_class = MeanFieldClassifier(**settings, class_weight=class_weight).fit(x, y)
    by_row = MeanFieldClassifier(**settings).fit(x, y, np.where(y == "rare", 9, 1))
    np.testing.assert_allclose(by_class.predict_proba(x), by_row.predict_proba(x), atol=0.02)
    plain = MeanFieldClassifier(**settings).fit(x, y)
    assert plain.predict_proba(x)[:, 1].mean() < 0.25 < by_class.predict_proba(x)[:, 1].mean()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_mode_changes_nothing(mode):
    x, y = (values.numpy() for values in sine(120))
    model = MeanFieldRegressor(**QUICK, random_state=0)
    expected = model.fit(x, y).predict(x, return_std=True)
    with mode():
        np.testing.assert_array_equal(model.fit(x, y).predict(x, return_std=True), expected)


def test_masked_values_are_missing_or_for_the_bounded_model_named():
    x, y = np.ma.masked_equal(np.arange(12.0).reshape(6, 2), 7), np.arange(6)
    masked, missing = (MeanFieldRegressor(random_state=0).fit(v, y) for v in (x, x.filled(np.nan)))
    assert (masked.predict(x) == missing.predict(x)).all()
    with pytest.raises(ValueError, match="masked value in row 3"):
        MeanFieldRegressor(**QUICK).fit(x, y)


def test_the_settings_of_a_bounded_fit_give_it_again():
    x, y = (values.numpy() for values in sine())
    first = MeanFieldRegressor(neuron="tanh", num_particles=200, scale=5.0, random_state=0)
    first.fit(x, y)
    again = clone(first).set_params(lambda1=first.lambda1_, lambda2=first.lambda2_).fit(x, y)
    assert repr(first.model_.neuron) == "'tanh'"
    assert (again.predict(x) == first.predict(x)).all()


def test_text_dates_and_missing_values_need_no_pipeline():
    (x, y), (new, truth) = table(400, 0), table(300, 1)
    model = MeanFieldClassifier(num_particles=256, random_state=0).fit(x, y > 2.5)
    assert model.score(new, truth > 2.5) > 0.85


def test_any_library_and_lists_of_dicts_give_the_same_fit():
    x, y = table(60, 0)
    model = MeanFieldRegressor(num_particles=16, random_state=0)
    expected = model.fit(x, y).predict(x)
    for form in (pl.from_pandas(x), pa.Table.from_pandas(x), x.to_dict("records")):
        np.testing.assert_allclose(model.fit(form, y).predict(x), expected)
        np.testing.assert_allclose(model.predict(form), expected)


def test_labels_may_be_sparse_and_must_be_yes_or_no():
    x = sine()[0].numpy()
    model = MeanFieldClassifier(num_particles=16, random_state=0)
    dense = model.fit(x, x > 0).predict_proba(x)
    np.testing.assert_allclose(model.fit(x, csr_array(x > 0)).predict_proba(x), dense)
    with pytest.raises(ValueError, match="must hold 0 and 1"):
        model.fit(x, x.argsort(1))


def test_sparse_rows_give_what_dense_ones_do():
    x, y = (values.numpy() for values in sine())
    x, model = x * (x > 0), MeanFieldRegressor(num_particles=100, random_state=0)
    dense = model.fit(x, y).predict(x)
    np.testing.assert_allclose(model.fit(csr_array(x), y).predict(csr_array(x)), dense)


@pytest.mark.parametrize(
    "settings", [{}, {"neuron": "tanh", "lambda2": 0.01}], ids=["relu", "bounded"]
)
def test_a_warm_start_is_near_after_one_epoch(settings):
    x, y = (values.numpy() for values in sine(220))
    model = MeanFieldRegressor(num_particles=300, random_state=0, warm_start=True, **settings)
    before = model.fit(x[:200], y[:200]).model_.particles[:, :-2].square().mean()
    assert model.set_params(max_epochs=1).fit(x, y).score(x, y) > 0.98
    assert model.model_.particles[:, :-2].square().mean() == pytest.approx(float(before), rel=0.3)
    with pytest.raises(ValueError, match="warm_start needs"):
        model.set_params(neuron="gated").fit(x, y)
    with pytest.raises(ValueError, match="warm_start needs"):
        model.set_params(neuron=settings.get("neuron", "relu"), num_particles=200).fit(x, y)


def test_a_warm_start_needs_the_same_outputs():
    x, y = (values.numpy() for values in sine())
    model = MeanFieldRegressor(**QUICK, warm_start=True).fit(x, np.c_[y, y, y])
    with pytest.raises(ValueError, match="warm_start needs"):
        model.fit(x, np.c_[y, y])


@pytest.mark.parametrize("neuron", ["relu", "tanh", "gated"])
@pytest.mark.parametrize("given", [{"scale": 4.0}, {"lambda1": 0.02}, {"lambda2": 0.03}], ids=str)
def test_a_given_setting_is_kept_and_the_model_stays_the_neurons_on_raw_rows(neuron, given):
    x, y = (50 + 10 * values.double().numpy() for values in sine())
    model = MeanFieldRegressor(neuron=neuron, num_particles=64, max_epochs=2, **given).fit(x, y)
    assert model.model_.neuron.name == neuron
    assert {name: getattr(model, f"{name}_") for name in given} == given
    assert (model.model_(x)[:, 0].numpy() == model.predict(x)).all()


def test_a_bounded_model_reaches_the_optimum_of_its_standardised_rows():
    x, y = WAVE.x.double(), WAVE.y.double()
    standard_x, standard_y = ((v - v.mean()) / v.std(correction=0) for v in (x, y))
    exact = Small(2 * standard_x, standard_y, "squared", 0.01, 0.02, scale=3.0)
    settings = {"scale": 3.0, "lambda1": 0.01, "lambda2": 0.02}
    model = MeanFieldRegressor(neuron="tanh", num_particles=2000, random_state=0, **settings)
    predictions = torch.tensor(model.fit(100 * x + 7, 5 * y).predict(100 * x + 7)) / 5
    assert rms((predictions - y.mean()) / y.std(correction=0) - exact.predictions) < 0.02


def test_a_pickle_from_before_neuron_keeps_the_model_that_its_settings_chose():
    for settings, neuron in (({}, "relu"), ({"lambda2": 0.1}, None)):
        old = MeanFieldRegressor(**settings)
        del old.neuron
        assert (
            pickle.loads(pickle.dumps(old)).get_params()
            == old.__class__(neuron=neuron, **settings).get_params()
        )


@pytest.mark.parametrize("shuffled", ["y", "sample_weight"])
def test_an_index_in_another_order_is_refused(shuffled):
    x, y = (values.numpy() for values in sine())
    rows = {"y": pd.Series(y), "sample_weight": pd.Series(1 + y**2)}
    with pytest.raises(ValueError, match=f"X and {shuffled} have the same index"):
        MeanFieldRegressor(**QUICK).fit(pd.DataFrame(x), **rows | {shuffled: rows[shuffled][::-1]})


def test_balanced_weights_on_a_rare_class_keep_the_order_of_the_rows():
    x = gaussian(6000, 8, seed=1)
    y = torch.rand(6000, generator=seeded(1)) < torch.sigmoid(1.3 * x[:, 0] + 0.8 * x[:, 1] - 4.5)
    areas = []
    for class_weight in (None, "balanced"):
        classifier = MeanFieldClassifier(
            num_particles=64, class_weight=class_weight, random_state=0
        )
        classifier.fit(x[:1000].numpy(), y[:1000].numpy())
        areas.append(roc_auc_score(y[1000:], classifier.decision_function(x[1000:].numpy())))
    assert areas[1] > areas[0] - 0.03


@pytest.mark.parametrize("place", ["step", "predictive"])
def test_ctrl_c_in_a_fit_on_fewer_targets_leaves_the_old_fit_whole(place, monkeypatch):
    x = gaussian(40, 3).numpy()
    regressor = MeanFieldRegressor(**QUICK).fit(x, x[:, :2])
    before = regressor.predict(x, return_std=True)
    monkeypatch.setattr(PSDCA, place, Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        regressor.fit(x[:, :2], x[:, 0])
    np.testing.assert_array_equal(regressor.predict(x, return_std=True), before)


def test_a_fit_leaves_the_warnings_of_other_threads_and_their_filters_alone(monkeypatch):
    filters_seen = []
    step = PSDCA.step

    def step_beside_another_thread(optimizer):
        filters_seen.append(list(warnings.filters))
        other = threading.Thread(target=warnings.warn, args=("the user's own", RuntimeWarning))
        other.start()
        other.join()
        step(optimizer)

    monkeypatch.setattr(PSDCA, "step", step_beside_another_thread)
    x = gaussian(40, 3).numpy()
    with warnings.catch_warnings(record=True, action="default") as caught:
        filters = list(warnings.filters)
        MeanFieldRegressor(**QUICK | {"max_epochs": 1}).fit(x, x[:, 0])
    assert filters_seen == [filters]
    assert [warning.category for warning in caught] == [RuntimeWarning, ConvergenceWarning]
