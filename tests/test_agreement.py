"""Pairs of runs that must agree, on seeded random problems, for both families of neurons."""

import io
import random

import pytest
import torch

from tests.support import assert_same_bits, gaussian, rms, seeded, snapshot, stepped
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.solvers.bounded.feature_maps import Chunked
from torch_psdca.solvers.solved.memory import SolvedBudget

PARTICLES = 96
pytestmark = pytest.mark.parametrize("seed", range(3))
both_families = pytest.mark.parametrize("neuron", ["gated", "relu"])


def problem(seed, rows=80):
    """x, y, the loss and the number of outputs."""
    pick = random.Random(seed)
    x = gaussian(rows, pick.choice([2, 3, 6]), seed)
    signal = x[:, :2].sin() + 0.2 * gaussian(rows, 2, seed + 100)
    kinds = [
        (signal[:, 0], "squared", 1),
        (signal.argmax(1), "cross_entropy", 2),
        (signal, "huber", 2),
    ]
    return x, *kinds[seed % 3]


def start(x, y, loss, outputs, neuron, scale=None, **options):
    model = MeanFieldNet(x.shape[1], outputs, num_particles=PARTICLES, neuron=neuron, scale=scale)
    return model, PSDCA(model, (x, y), loss=loss, **{"seed": 0} | options)


@both_families
@pytest.mark.parametrize("is_automatic", [False, True], ids=["given", "automatic"])
def test_weights_and_repeated_rows(seed, neuron, is_automatic):
    x, y, *objective = problem(seed)
    counts = torch.randint(4, (len(x),), generator=seeded(seed))
    settings = {} if is_automatic else {"scale": 3.0, "lambda1": 3e-3, "lambda2": 3e-3}
    repeated = x.repeat_interleave(counts, 0), y.repeat_interleave(counts, 0)
    runs = [
        start(x, y, *objective, neuron, sample_weight=counts, **settings),
        start(*repeated, *objective, neuron, **settings),
        start(*repeated, *objective, neuron, seed=1, **settings),
    ]
    for run in runs:
        stepped(*run, 6)
    weighted, same, of_another_seed = (model(x) for model, _ in runs)
    assert rms(weighted - same) < 2 * rms(of_another_seed - same)


@both_families
def test_a_run_under_a_memory_limit_and_one_without(seed, neuron, monkeypatch):
    for least in ("least_read", "least_block", "least_kept"):  # So that few rows make many blocks.
        monkeypatch.setattr(SolvedBudget, least, 2**10)
    x, *rest = problem(seed, rows=400)
    settings = {"scale": 3.0, "lambda1": 1e-2, "lambda2": 1e-2}
    limit = 5.2e5 if neuron == "relu" else 6e5
    (whole, plain), (model, limited) = (
        start(x, *rest, neuron, memory_limit=size, **settings) for size in (None, limit)
    )
    stepped(whole, plain, 2), stepped(model, limited, 2)
    bound = limited._problem()
    if neuron == "relu":
        assert bound.hidden.kept_size < 400 * PARTICLES
    else:
        assert isinstance(bound.feature_map, Chunked)
    assert rms(model(x) - whole(x)) < 0.1 * 3 / PARTICLES**0.5  # A tenth of the particles' noise.


@both_families
def test_a_resumed_run_and_an_unbroken_one(seed, neuron):
    unbroken, resumed = (start(*problem(seed), neuron) for _ in range(2))
    stepped(*unbroken, 1 + seed)
    file = io.BytesIO()
    torch.save([part.state_dict() for part in unbroken], file)
    for part, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert_same_bits(snapshot(*resumed), snapshot(*unbroken))
    assert_same_bits(stepped(*resumed, 2), stepped(*unbroken, 2))


@pytest.mark.parametrize("neuron", ["gated", "for_data"])
def test_shifted_and_scaled_columns_and_the_originals(seed, neuron):
    x, y, loss, outputs = problem(seed)
    x = x.double()
    sizes = 10 ** (3 * gaussian(2, x.shape[1], seed + 200).double()).clamp(-6, 6)
    predictions = []
    for rows, own_seed in ((x, 0), (sizes[0] * (x + sizes[1]), 0), (x, 1)):
        model = MeanFieldNet(x.shape[1], outputs, num_particles=PARTICLES, neuron="gated")
        if neuron == "for_data":
            model = MeanFieldNet.for_data(rows, outputs, num_particles=PARTICLES)
        stepped(model, PSDCA(model, (rows, y), loss=loss, seed=own_seed), 2)
        predictions.append(model(rows))
    original, moved, of_another_seed = predictions
    assert rms(moved - original) < 1.5 * rms(of_another_seed - original)
