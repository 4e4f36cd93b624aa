"""A fit on badly scaled columns is right, or it does not claim to be."""

import math
import warnings
from functools import cache

import pandas as pd
import pytest
import torch

from tests.support import fitted, rms, seeded, sine
from torch_psdca import PSDCA, MeanFieldNet

X, Y = sine()


def start(x, **options):
    model = MeanFieldNet(x.shape[1], scale=3.0, **options)
    return model, PSDCA(model, (x, Y), loss="squared", seed=0)


@pytest.mark.parametrize(("centre", "spread"), [(5e4, 1.5e4), (0, 1e3), (2000, 0)])
def test_an_unscaled_column_is_named_and_gets_no_certificate(centre, spread):
    frame = pd.DataFrame(X.numpy(), columns=list("abc"))
    frame["income"] = centre + spread * torch.randn(60, generator=seeded(1)).numpy()
    _, optimizer = start(frame, num_particles=200)
    with pytest.warns(UserWarning, match=r"column 3 \('income'\).*scale=\"auto\"") as caught:
        assert not optimizer.fit(progress=False, max_epochs=60).converged
    assert "did not converge" in str(caught[-1].message)
    assert "mode" not in str(caught[-1].message)
    with pytest.warns(UserWarning, match="cannot bound the gap"):
        certificate = optimizer.certify()
    assert certificate.gap == certificate.prediction_error == math.inf


def test_a_prior_that_is_too_wide_is_the_same_fault():
    optimizer = PSDCA(
        MeanFieldNet(3, scale=3.0), (X, Y), loss="squared", lambda1=1e-7, lambda2=1e-2
    )
    with pytest.warns(UserWarning, match="lower lambda2/lambda1"):
        optimizer.step()


def disguised(seed):
    """X with its columns shifted and rescaled, and with a constant one."""
    generator = seeded(seed)
    factors, shifts = 10 ** (9 * torch.rand(2, 4, generator=generator, dtype=torch.float64) - 3)
    return torch.nn.functional.pad(X, (0, 1)) * factors + shifts


@cache
def clean_predictions():
    return fitted((X, Y))[0](X)


@pytest.mark.parametrize("seed", range(4))
def test_auto_finds_the_clean_optimum_under_any_disguise(seed):
    clean, x = clean_predictions(), disguised(seed)
    assert rms(fitted((x, Y), seed=seed + 1)[0](x) - clean) < 0.03
    doubled = x.repeat(1, 2)  # Standardised copies share their column's prior.
    assert rms(fitted((doubled, Y), seed=seed + 1)[0](doubled) - clean) < 0.03


@pytest.mark.parametrize("seed", range(10))
def test_a_raw_fit_is_as_good_as_ignoring_a_column_or_does_not_converge(seed):
    """The optimum can spend log(size) nats, to keep the extra column's weight near 0."""
    size, kind = 10 ** (seed / 2), seed % 3
    noise = torch.randn(60, 1, generator=seeded(seed + 1))
    x = torch.cat([X, size * [noise, 3 + noise, 1 + 0 * noise][kind]], 1)
    model, optimizer = start(x, num_particles=400)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(fit did not converge|The inputs are too large)")
        converged = optimizer.fit(progress=False, max_epochs=80).converged
    assert converged or size > 5
    assert not converged or rms(model(x)[:, 0] - Y) < 0.25 * Y.std()
