"""`sample`, on Gaussian sums with known answers. Tolerances are 4 standard errors."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from tests.support import assert_same_bits, seeded
from torch_psdca.core import sizes
from torch_psdca.samplers import MALA, SAGALD, SGLD, SVRGLD, ULA, sample

ROWS, CHAINS = 20, 4000
X = torch.randn(ROWS, 2, generator=seeded()) + 1
PRECISION, MEAN = ROWS + 1, X.sum(0) / (ROWS + 1)
STEP = 0.3 / PRECISION
THIN, DRAWS = 12, 100  # Draws so many steps apart have a correlation of 0.01.
STEPS = THIN * (DRAWS + 2)


def log_likelihood(theta, x):
    return -(x - theta).square().sum() / 2


def log_prior(theta):
    return -theta.square().sum() / 2


def draw(sampler, data=X, initial=(0, 0), **options):
    options = {"seed": 0, "progress": False} | options
    return sample(log_likelihood, log_prior, data, initial, sampler=sampler, **options)


def variance(batch_size=ROWS, every=1):
    """The stationary variance at STEP, when v's error is that of a batch, kept for some steps."""
    noise = ROWS**2 * X.var(0) * (1 / batch_size - 1 / ROWS)
    kept = (1 - STEP * PRECISION) ** every
    return 1 / (PRECISION * (1 - STEP * PRECISION / 2)) + noise / PRECISION**2 * (1 - kept) / (
        1 + kept
    )


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (MALA(STEP, STEPS), torch.full((2,), 1 / PRECISION)),
        (ULA(STEP, STEPS), variance()),
        (SGLD(STEP, STEPS, 4), variance(4)),
        (SVRGLD(STEP, STEPS, 4), variance()),
        (SVRGLD(STEP, STEPS, 4, shared_rows=True), variance()),
        (SVRGLD(STEP, STEPS, 2, anchor_size=6), variance(6, every=3)),
        (SAGALD(STEP, STEPS, 19), variance()),
    ],
    ids=["mala", "ula", "sgld", "svrg", "svrg-shared", "svrg+", "saga"],
)
def test_every_sampler_has_the_mean_and_its_known_bias(sampler, expected):
    # In one step the chains share a shuffle of the rows, on which their variance depends. So the
    # draws come from many steps.
    draws = draw(sampler, chains=CHAINS // DRAWS, burn_in=2 * THIN, thin=THIN).flatten(0, 1)
    assert ((draws.mean(0) - MEAN).abs() < 4 * (expected / CHAINS).sqrt()).all()
    tolerance = 4 * (2 / CHAINS) ** 0.5
    assert ((draws.var(0) / expected - 1).abs() < tolerance).all()
    assert isinstance(sampler, MALA) or (draws.var(0) * PRECISION > 1 + tolerance).all()


def test_shared_rows_couple_the_chains():
    own, shared = (
        draw(SGLD(STEP, 60, 2, shared_rows=flag), chains=500).mean(0).std(0)
        for flag in (False, True)
    )
    assert (shared > 5 * own).all()


def test_burn_in_and_thinning_pick_from_the_same_path():
    sampler = SAGALD(STEP, 20, 3)
    path = draw(sampler, burn_in=0)
    assert path.shape == (4, 20, 2)
    assert_same_bits(draw(sampler, burn_in=5, thin=4), path[:, [8, 12, 16]])
    assert_same_bits(draw(sampler), path[:, 10:])


def test_a_seed_fixes_the_draws_in_any_mode_and_spares_the_global_generator(capsys):
    sampler, before = SGLD(STEP, 6, 3), torch.get_rng_state()
    first = draw(sampler, progress=True)
    assert "6/6" in capsys.readouterr().err
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_same_bits(draw(sampler, X.double().numpy(), torch.zeros(2)), first)
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(draw(sampler, seed=None), draw(sampler, seed=None))


def test_rows_taken_in_parts_give_the_same_chain(monkeypatch):
    whole = draw(MALA(STEP, 10), initial=np.zeros(2))
    monkeypatch.setattr(sizes, "NUMBERS_AT_ONCE", 30)
    assert whole.dtype == torch.float64
    torch.testing.assert_close(draw(MALA(STEP, 10), initial=np.zeros(2)), whole)


def test_named_parameters_with_distributions_indices_a_flat_prior_and_a_bounded_support():
    groups = torch.arange(ROWS) % 2

    def grouped(theta, x, group):
        return Normal(theta["means"][group], theta["noise"]).log_prob(x)

    starts = [{"means": torch.full((2,), k / 500), "noise": 1.0} for k in range(500)]
    options = {"sampler": MALA(0.04, 150), "burn_in": 149, "seed": 0, "progress": False}
    draws = sample(grouped, lambda theta: 0.0, (X[:, 0], groups), starts, **options)
    assert (draws["means"].shape, draws["noise"].shape) == ((500, 1, 2), (500, 1))
    by_group = X[:, 0].view(-1, 2)
    # σ² is inverse gamma, with shape (n − 3)/2 and half the residual sum of squares as its scale.
    exact = (by_group - by_group.mean(0)).square().sum() / (ROWS - 5)
    for values, mean in ((draws["means"], by_group.mean(0)), (draws["noise"].square(), exact)):
        assert ((values.mean(0) - mean).abs() < 4 * values.std(0) / 500**0.5).all()


@pytest.mark.parametrize(
    "sampler", [ULA(0.1, 80), SGLD(1.0, 500, 3), SVRGLD(1.0, 50, 3), SAGALD(1.0, 50, 3)], ids=str
)
def test_divergence_names_the_step_size_even_before_it_overflows(sampler):
    with pytest.raises(RuntimeError, match=f"diverged.*step_size={sampler.step_size:g}"):
        draw(sampler)


def test_a_chain_that_accepts_nothing_warns():
    with pytest.warns(UserWarning, match="step_size=100"):
        draw(MALA(100, 20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": X.index_fill(0, torch.tensor(7), torch.nan)}, "row 7"),
        ({"data": X[:0]}, "no rows"),
        ({"data": (X, X[1:])}, r"length: \[20, 19\]"),
        ({"initial": [torch.zeros(2), torch.full((2,), torch.nan)]}, "chain 1 starts"),
        ({"initial": [torch.zeros(2), torch.zeros(3)]}, "shapes"),
        ({"initial": [torch.zeros(2)] * 2, "chains": 3}, "2 starts"),
        ({"initial": {}}, "no parameters"),
        ({"burn_in": 10}, "no draw"),
        ({"thin": 0}, "thin"),
        ({"chains": 0}, "chains"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        draw(ULA(STEP, 10), **options)


def test_a_likelihood_that_is_not_one_number_is_refused():
    with pytest.raises(ValueError, match=r"log_likelihood must return one number.*\[2\]"):
        sample(torch.sub, log_prior, X, torch.zeros(2), sampler=ULA(STEP, 10))


def test_compiling_keeps_the_chain(monkeypatch):
    compile_graph, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_graph(f, backend=backend))
    assert_same_bits(draw(MALA(STEP, 10), compile=True), draw(MALA(STEP, 10)))
    assert graphs
