import copy
import math
from dataclasses import replace

import pandas as pd
import pytest
import torch

from tests.support import (
    METHODS,
    WAVE,
    assert_same_bits,
    automatic,
    build,
    fitted,
    gaussian,
    rms,
    sine,
    stepped,
)
from torch_psdca import PSDCA, MeanFieldNet


@pytest.mark.parametrize(
    "before",
    [replace(WAVE, x=WAVE.x[:10], y=WAVE.y[:10]), replace(WAVE, y=-WAVE.y)],
    ids=["rows added", "rows changed"],
)
def test_a_warm_start_reaches_the_new_optimum(before):
    model = WAVE.model()
    before.optimizer(model).fit(progress=False)
    assert WAVE.error(model) > 0.02
    for method in ("tuned", "mala-newton"):
        warm = copy.deepcopy(model)
        assert WAVE.optimizer(warm, **METHODS[method]).fit(progress=False).converged
        assert WAVE.error(warm) < 0.01


def test_a_loaded_model_keeps_its_standardisation_and_needs_less_work():
    x, y = sine(440)
    settings = {"loss": "squared", "lambda1": 2e-4, "lambda2": 4e-4, "seed": 1}
    saved = fitted((100 * x[:400], y[:400]), **settings)[0].state_dict()
    model = MeanFieldNet.from_state_dict(saved)
    warm = PSDCA(model, (100 * x, y), **settings, warm_start=True)
    assert warm.fit(progress=False).converged
    assert_same_bits(model.standardisation.input_factor, saved["standardisation.input_factor"])
    cold, optimizer = fitted((100 * x, y), **settings)
    assert rms(model(100 * x) - cold(100 * x)) < 0.02
    assert warm.gradient_evaluations < optimizer.gradient_evaluations / 2


def test_an_untrained_model_starts_as_it_would_cold():
    assert_same_bits(*(stepped(*automatic(sine(), warm_start=warm)) for warm in (False, True)))


def test_other_columns_and_a_broken_model_are_refused():
    x, y = sine()
    frame = pd.DataFrame(x.numpy(), columns=list("abc"))
    model, optimizer = automatic((frame, y))
    optimizer.step()
    with pytest.raises(ValueError, match=r"columns \['c', 'b', 'a'\]"):
        PSDCA(model, (frame[list("cba")], y), loss="squared", warm_start=True).step()
    model.particles.detach()[3] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        PSDCA(model, (frame, y), loss="squared", warm_start=True).step()


@pytest.mark.parametrize("scale", [3.0, 20.0], ids=["plentiful", "stiff"])
def test_its_first_epochs_stay_near_the_optimum(scale):
    (x, y), model = sine(440), MeanFieldNet(3, num_particles=1000, scale=scale)
    settings = {"loss": "squared", "lambda1": 5e-4, "lambda2": 1e-3, "seed": 0}
    PSDCA(model, (x[:400], y[:400]), **settings).fit(progress=False)
    before, optimizer = model(x).detach(), PSDCA(model, (x, y), **settings, warm_start=True)
    for _ in range(6):
        optimizer.step()
        assert rms(model(x) - before) < scale / 1000**0.5  # The noise of independent particles.


def test_bounded_neurons_need_under_half_the_work_after_a_tenth_more_of_a_thousand_rows():
    x = gaussian(1100, 5)
    y = x[:, 0].sin() + x[:, 1] / 2 + 0.1 * gaussian(1100, 1, seed=3)[:, 0]
    (model, first), (cold, from_prior) = (
        build((x[:rows], y[:rows]), model=MeanFieldNet(5, scale=5.0), lambda1=None, lambda2=None)
        for rows in (1000, 1100)
    )
    assert all(optimizer.fit(progress=False).converged for optimizer in (first, from_prior))
    distance = rms(model(x) - cold(x))
    warm = PSDCA(model, (x, y), loss="squared", seed=1)
    warm.step()
    assert rms(model(x) - cold(x)) < 1.5 * distance
    assert warm.fit(progress=False).converged
    assert warm.gradient_evaluations < from_prior.gradient_evaluations / 2
    assert rms(model(x) - cold(x)) < 0.7 * distance


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("first_rows", [500, 550], ids=["a tenth more", "the same rows"])
def test_no_epoch_of_a_warm_start_spoils_a_model_with_little_noise(loss, first_rows):
    x = gaussian(550, 30)
    y = x[:, 0].sign()
    settings = {"loss": loss, "lambda1": 1e-2, "lambda2": 2e-5}
    scale = 3.0 if loss == "logistic" else 1.0
    (model, first), (cold, from_prior) = (
        build((x[:rows], y[:rows]), model=MeanFieldNet(30, scale=scale), **settings)
        for rows in (first_rows, 550)
    )
    assert all(optimizer.fit(progress=False).converged for optimizer in (first, from_prior))
    distance = rms(model(x) - cold(x))
    standard_error = scale / math.sqrt(len(model.particles))
    warm = PSDCA(model, (x, y), seed=1, **settings)
    for _ in range(4):
        warm.step()
        assert rms(model(x) - cold(x)) < distance + standard_error / 4
