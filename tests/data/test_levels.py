"""Columns with many levels, and products with a table's inputs by lookups."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.nn import functional

from tests.batches.runs import start, stopped
from tests.support import assert_same_bits, gaussian, rms
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.sklearn import MeanFieldRegressor

LEVELS = 500


def table(rows, seed):
    """Each `shop` has an effect, and a `ticket` has none."""
    random = np.random.default_rng(seed)
    shops, tickets = random.integers(LEVELS, size=(2, rows))
    size = random.normal(size=rows)
    x = pd.DataFrame(
        {
            "shop": [f"shop {number}" for number in shops],
            "ticket": pd.Categorical(tickets),
            "size": np.where(random.random(rows) < 0.1, np.nan, size),
            "day": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(random.integers(900, size=rows), "D"),
        }
    )
    return x, gaussian(LEVELS, 1).numpy()[shops, 0], 0.5 * random.normal(size=rows)


def for_table(x):
    return MeanFieldNet.for_data(x, num_particles=64)


def test_lookups_give_the_product_with_the_encoded_inputs():
    x, effect, noise = table(1500, seed=0)
    _, optimizer = start((x, effect + noise), model=for_table(x), lambda2=0.01)
    inputs = optimizer._run.data.inputs
    encoded = functional.pad(inputs.whole(), (0, 1), value=1.0)
    matrix = gaussian(encoded.shape[1], 5)
    torch.testing.assert_close(inputs.times(matrix).whole(), encoded @ matrix, atol=1e-4, rtol=0)


def test_every_level_is_learnt_and_stored():
    x, effect, noise = table(5000, seed=0)
    new_x, new_effect, _ = table(1000, seed=1)
    model, optimizer = stopped((x, effect + noise), model=for_table(x))
    least = 0.5 / np.sqrt(len(x) / LEVELS)  # The error of a level's own mean.
    assert rms(model(new_x)[:, 0] - torch.tensor(new_effect)) < 1.5 * least
    assert rms(model(new_x.assign(shop="new"))) < 0.2

    loaded, resumed = start((x, effect + noise), model=for_table(x))
    loaded.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert_same_bits(loaded(new_x), model(new_x))
    assert resumed.converged


def test_a_levels_mean_does_not_leak_a_rows_own_target():
    x, _, noise = table(5000, seed=0)
    model, _ = stopped((x, noise), model=for_table(x))
    assert rms(model(table(1000, seed=1)[0])) < 0.1 * noise.std()


def fit(x, y, *weights, **options):
    return MeanFieldRegressor(num_particles=64, random_state=0).fit(x, y, *weights, **options)


def test_level_means_are_near_ridge_regression_on_both_columns_beside_a_number():
    random = np.random.default_rng(0)
    people, items = random.integers(100, size=(2, 1500))
    size = random.normal(size=1500)
    effects = random.normal(size=(2, 100))
    y = effects[0, people] + effects[1, items] + 2 * size + 0.5 * random.normal(size=1500)
    x = pd.DataFrame(
        {"person": pd.Categorical(people), "item": pd.Categorical(items), "size": size}
    )
    model = for_table(x)
    PSDCA(model, (x, y), loss="squared", lambda2=0.01)
    found = model.standardisation.encoding.means(model.to_tensor(x)).sum(1)
    one_hot = np.c_[np.eye(100)[people], np.eye(100)[items]]
    exact = Ridge(alpha=0.5**2).fit(one_hot, y - 2 * size).predict(one_hot)
    assert np.std(found.numpy() - exact) < 0.15  # The effects have a deviation of 1.4.


@pytest.mark.parametrize(("levels", "copies", "weight"), [(20, 1, 10), (60, 10, 1)])
def test_a_level_with_one_row_counts_by_its_weight_or_its_copies(levels, copies, weight):
    z, y = gaussian(2, levels).numpy()
    x = pd.DataFrame({"level": [f"level {number}" for number in range(levels)], "z": z})
    rows = np.arange(levels).repeat(copies)
    assert fit(x.iloc[rows], y[rows], np.full(len(rows), weight)).score(x, y) > 0.9


def test_identifiers_alone_give_a_constant():
    x, y = pd.DataFrame({"id": [f"row {row}" for row in range(30)]}), gaussian(1, 30)[0].numpy()
    estimator = fit(x, y)
    assert estimator.predict(x) == pytest.approx(y.mean(), abs=1e-3)
    assert not estimator.model_.standardisation.typical.any()  # It holds none of their codes.


def test_what_varies_in_four_of_many_rows_is_learnt():
    random = np.random.default_rng(0)
    flags = np.eye(24_000, 12)[::-1].repeat(4, 0)[-24_000:]
    x = np.c_[flags, random.normal(size=24_000)]
    rare = np.c_[np.eye(12), np.zeros(12)]
    noisy = 5 * flags.sum(1) + x[:, -1] + 0.3 * random.normal(size=24_000)
    assert fit(x, noisy).predict(rare).min() > 2.5
    for column in (0, 1, 2):  # A sample of a third of the rows misses one flag in five.
        assert fit(x[:, [column]], 5 * x[:, column]).predict([[1.0]]) == pytest.approx(5, abs=0.5)
