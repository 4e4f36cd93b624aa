"""The estimators on many rows."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest

from tests.batches import runs
from tests.batches.runs import NOISE
from torch_psdca.optimizer import PSDCA
from torch_psdca.sklearn import MeanFieldClassifier, MeanFieldRegressor
from torch_psdca.solvers.solved.batches import epoch

X, NEW_X = (pd.DataFrame(x.numpy(), columns=list("abc")) for x in (runs.X, runs.NEW_X))
Y, NEW_Y = runs.Y.numpy(), runs.NEW_Y.numpy()
TRUTH = runs.truth(runs.NEW_X).numpy()


def regressor(**options):
    return MeanFieldRegressor(num_particles=64, random_state=0, **options)


def error(estimator):
    return np.sqrt(np.mean((estimator.predict(NEW_X) - TRUTH) ** 2))


@pytest.mark.parametrize("fraction", [None, 0.3])
def test_the_validation_fraction_is_the_share_that_is_held_out(fraction, monkeypatch, capsys):
    shares = []
    advance = epoch.advance

    def watched(this_epoch, *rest):
        shares.append(float(this_epoch.problem.split.is_held_out.double().mean()))
        return advance(this_epoch, *rest)

    monkeypatch.setattr(epoch, "advance", watched)
    estimator = regressor(validation_fraction=fraction, verbose=bool(fraction)).fit(X, Y)
    assert (estimator.reason_, estimator.converged_) == ("held_out", True)
    assert shares[0] == pytest.approx(fraction or 0.08, abs=4 * 0.5 / math.sqrt(len(Y)))
    assert ("held-out loss" in capsys.readouterr().err) == bool(fraction)
    assert error(estimator) < NOISE / 3


def test_a_tiny_share_or_a_few_validation_rows_still_give_a_model_and_a_band():
    tiny_share = regressor(validation_fraction=1e-6).fit(X, Y)
    few_rows = regressor().fit(X, Y, validation=(NEW_X[:2], NEW_Y[:2]))
    for estimator, tolerance in ((tiny_share, 0.5), (few_rows, 0.1)):
        assert error(estimator) < NOISE / 2
        _, std = estimator.predict(NEW_X, return_std=True)
        assert np.median(std) == pytest.approx(NOISE, rel=tolerance)


def test_with_none_held_out_it_goes_to_the_optimum():
    estimator = regressor(validation_fraction=0).fit(X, Y)
    assert estimator.reason_ == "optimum"
    assert error(estimator) < NOISE / 3


def test_validation_rows_set_the_band():
    noisier = TRUTH + 2 * (NEW_Y - TRUTH)
    estimator = regressor().fit(X, Y, validation=(NEW_X, noisier))
    _, std = pickle.loads(pickle.dumps(estimator)).predict(NEW_X, return_std=True)
    assert np.median(std) == pytest.approx(2 * NOISE, rel=0.1)


def test_a_classifier_takes_validation_rows_with_its_own_labels():
    labels, new_labels = (np.where(y > 0.8, "high", "low") for y in (Y, TRUTH))
    classifier = MeanFieldClassifier(num_particles=64, random_state=0)
    assert classifier.fit(X, labels, validation=(NEW_X, new_labels)).score(NEW_X, new_labels) > 0.95
    with pytest.raises(ValueError, match="classes that no training row has"):
        classifier.fit(X, labels, validation=(NEW_X[:1], ["other"]))


@pytest.mark.parametrize(
    ("options", "validation", "message"),
    [
        ({"max_seconds": 0}, None, "max_seconds"),
        ({"validation_fraction": 1}, None, "validation_fraction"),
        ({"validation_fraction": -0.1}, None, "validation_fraction"),
        ({}, (NEW_X[:0], NEW_Y[:0]), "validation rows cannot be used.*0 sample"),
        ({}, (NEW_X.rename(columns={"a": "d"}), NEW_Y), "validation rows cannot be used"),
        ({}, (NEW_X.assign(a="text"), NEW_Y), "validation X"),
        ({}, NEW_X, "a pair"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, validation, message, monkeypatch):
    monkeypatch.setattr(PSDCA, "__init__", lambda *_, **__: pytest.fail("the work has begun"))
    with pytest.raises(ValueError, match=message):
        regressor(**options).fit(X, Y, validation=validation)


def test_a_budget_that_is_spent_at_once_still_leaves_a_good_model_and_band():
    estimator = regressor(max_seconds=1e-6).fit(X, Y)
    assert (estimator.reason_, estimator.converged_, estimator.n_iter_) == ("max_seconds", False, 1)
    assert error(estimator) < NOISE
    assert np.median(estimator.predict(NEW_X, return_std=True)[1]) == pytest.approx(NOISE, rel=0.3)


def test_ctrl_c_leaves_the_best_model(monkeypatch):
    advance = epoch.advance

    def interrupted(this_epoch, state, last):
        if last.epochs == 2:
            raise KeyboardInterrupt
        return advance(this_epoch, state, last)

    monkeypatch.setattr(epoch, "advance", interrupted)
    estimator = regressor()
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, Y)
    assert (estimator.reason_, estimator.n_iter_) == ("interrupted", 2)
    assert error(estimator) < NOISE / 2
