"""Columns with many levels, and products with a table's inputs by lookups."""

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from tests.batches.runs import start, stopped
from tests.support import assert_same_bits, gaussian, rms
from torch_psdca import MeanFieldNet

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
