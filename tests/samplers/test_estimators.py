"""The estimates of ∇f, against autograd on whole sums. Tolerances are 4 standard errors."""

from itertools import combinations, islice

import pytest
import torch

from tests.support import Cosine, assert_same_bits, build, make_problem, sample, seeded, stepped
from torch_psdca.core import sizes
from torch_psdca.samplers import SAGALD, SGLD, SVRGLD
from torch_psdca.samplers.finite_sum import minibatches
from torch_psdca.solvers.bounded.moves.potential_sum import PotentialSum
from torch_psdca.solvers.bounded.potential import Potential

ROWS, CHAINS = 10, 4000
NEURONS = {"tanh": ("tanh", 1), "gated": ("gated", 3), "own": (Cosine(), 1)}


def potential(name="tanh"):
    neuron, outputs = NEURONS[name]
    duals = torch.randn(ROWS, outputs, generator=seeded(1), dtype=torch.float64)
    return Potential(make_problem(sample(ROWS)[0].double(), duals, scale=2, neuron=neuron), duals)


def points(potential, count, seed):
    return torch.randn(count, potential.feature_map.width, generator=seeded(seed)).double()


def assert_mean(values, expected):
    error = values.std(0) / len(values) ** 0.5
    assert ((values.mean(0) - expected).abs() <= 4 * error + 1e-9).all()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", NEURONS)
def test_a_batchs_gradient_is_that_of_the_potential_on_its_rows(name, shared, monkeypatch):
    monkeypatch.setattr(sizes, "NUMBERS_AT_ONCE", 20)
    whole = potential(name)
    positions, target = points(whole, 5, 2), PotentialSum(whole)
    rows = next(minibatches(ROWS, 3, () if shared else (5,), seeded()))
    coded = target.total(target.row_gradients(positions, rows), rows)
    torch.testing.assert_close(
        target.gradient(positions, rows), ROWS / 3 * coded + target.prior_gradient(positions)
    )
    for chain, own in enumerate(rows.expand(5, 3)):
        x, duals = whole.feature_map.inputs[own], whole.scaled_duals[own] * ROWS * 1e-2
        part = Potential(make_problem(x, duals, scale=2, neuron=NEURONS[name][0]), duals)
        expected = part.gradient(positions)[1][chain]
        torch.testing.assert_close(target.gradient(positions, rows)[chain], expected)


@pytest.mark.parametrize("name", NEURONS)
@pytest.mark.parametrize("kind", [SGLD, SVRGLD, SAGALD])
def test_estimates_are_unbiased(kind, name, monkeypatch):
    monkeypatch.setattr(sizes, "NUMBERS_AT_ONCE", 4 * CHAINS)
    whole = potential(name)
    path = points(whole, 3, 2)[:, None].expand(-1, CHAINS, -1)
    estimate = kind(1, 1, 3)._estimator(PotentialSum(whole), path[0], seeded())
    for positions in path:
        values = estimate(positions)
        assert_mean(values, whole.gradient(positions[:1])[1][0])
    assert values.std(0).min() > 1


@pytest.mark.parametrize("kind", [SVRGLD, SAGALD])
def test_the_noise_vanishes_near_the_anchor(kind):
    whole = potential()
    anchor = points(whole, 1, 2).expand(100, -1)
    noise = []
    for sampler in (SGLD(1, 1, 3), kind(1, 1, 3)):
        estimate = sampler._estimator(PotentialSum(whole), anchor, seeded())
        estimate(anchor)
        noise.append(estimate(anchor + 1e-3).std(0).norm())
    assert 0 < noise[1] < 0.01 * noise[0]


@pytest.mark.parametrize("size", [1, 4, 9])
def test_the_anchors_error_has_the_mean_square_of_sampling_without_replacement(size):
    whole = potential()
    target, anchor, generator = PotentialSum(whole), points(whole, 1, 2), seeded()
    each = target.gradient(anchor.expand(ROWS, -1), torch.arange(ROWS)[:, None])
    variance = each.var(0, correction=0).sum()
    anchors = anchor.expand(10, -1)
    estimate = SVRGLD(1, 1, 1, anchor_size=size, anchor_every=1)._estimator(
        target, anchors, generator
    )
    squares = [(estimate(anchors) - each.mean(0)).square().sum(1).mean() for _ in range(400)]
    assert_mean(torch.stack(squares), (ROWS - size) / (size * (ROWS - 1)) * variance)


def test_every_subset_of_rows_is_as_likely_and_chains_overlap_by_chance_only():
    batches = torch.stack(list(islice(minibatches(5, 2, (3,), seeded()), 2000)))
    for pair in combinations(range(5), 2):
        hits = (batches.sort().values == torch.tensor(pair)).all(2)
        assert_mean(hits.double().mean(1), 1 / 10)
    assert (batches[..., 0] != batches[..., 1]).all()
    overlap = (batches[:, 0, :, None] == batches[:, 1, None, :]).sum((1, 2))
    assert_mean(overlap.double(), 2 * 2 / 5)


@pytest.mark.parametrize("size", [24, 25])
def test_an_anchor_of_all_rows_is_svrg(size):
    plain, plus = (build(sampler=SVRGLD(0.01, 9, 5, anchor_size=b)) for b in (None, size))
    assert_same_bits(stepped(*plus), stepped(*plain))


@pytest.mark.parametrize(
    ("sampler", "rows"),
    [
        (SGLD(0.01, 7, 5), 7 * 5),
        (SGLD(0.01, 7, 5, shared_rows=True), 7 * 5),
        (SGLD(0.01, 7, 100), 7 * 24),
        (SVRGLD(0.01, 7, 5), 2 * 24 + 5 * 2 * 5),
        (SVRGLD(0.01, 7, 5, anchor_every=7), 24 + 6 * 2 * 5),
        (SVRGLD(0.01, 7, 5, anchor_size=12), 3 * 12 + 4 * 2 * 5),
        (SAGALD(0.01, 7, 5), 24 + 7 * 5),
    ],
)
def test_work_counts_the_rows_touched(sampler, rows):
    run = build(sampler=sampler)
    first = stepped(*run, 1)[-1]
    assert stepped(*run, 1)[-1] - first == pytest.approx(rows / 24 + 0.5)


@pytest.mark.parametrize(("name", "width"), [("tanh", 1), ("gated", 4)])
def test_saga_stores_scalars_for_a_built_in_neuron(name, width):
    whole = potential(name)
    estimate = SAGALD(1, 1, 3)._estimator(PotentialSum(whole), points(whole, 7, 2), seeded())
    assert estimate._table.shape == (7, ROWS, width)


@pytest.mark.parametrize("name", ["batch_size", "anchor_every", "anchor_size"])
@pytest.mark.parametrize("value", [0, 2.5, True])
def test_bad_sizes(name, value):
    with pytest.raises(ValueError, match=name):
        SVRGLD(0.1, 5, **{"batch_size": 2, name: value})
