import math

import pytest
import torch

from benchmarks.small_problems import SMALL
from tests.support import GATED_WAVE, SIDES, WAVE, seeded
from torch_psdca import MeanFieldNet
from torch_psdca.objectives import dual, primal
from torch_psdca.objectives.entropy import entropy

PROBLEMS = [WAVE, SMALL["cold wave"], SIDES, GATED_WAVE]


def settings(small):
    return {"loss": small.loss, "lambda1": small.lambda1, "lambda2": small.lambda2}


def assert_mean(values, expected, bias=0.0):
    """Within four standard errors, beyond a known bias."""
    values = torch.tensor(values)
    assert abs(values.mean() - expected) < bias + 4 * values.std() / len(values) ** 0.5


@pytest.mark.parametrize("width", [1, 3, 5])
@pytest.mark.parametrize("kind", ["equal", "tilted", "noisy", "selected"])
def test_the_entropy_of_a_gaussian(width, kind):
    def estimate(generator):
        points = torch.randn(1500, width, generator=generator)
        weights = torch.ones(1500)
        if kind == "tilted":  # From N(0, 1) to N(0, 0.8²) in the first coordinate, then back.
            weights = torch.exp(-(points[:, 0] ** 2) * (0.8**-2 - 1) / 2)
            points[:, 0] /= 0.8
        if kind == "noisy":
            weights = torch.exp(0.6 * torch.randn(1500, generator=generator))
        if kind == "selected":
            points = torch.cat([points, points[:500]])
            weights = torch.ones(2000)
        return entropy(points, weights)

    exact = width / 2 * math.log(2 * math.pi * math.e)
    assert_mean([estimate(seeded(seed)) for seed in range(8)], exact)


def test_copies_that_share_a_weight_and_dead_particles_change_nothing():
    points, weights = torch.randn(50, 2, generator=seeded()), torch.rand(50, generator=seeded(1))
    more = torch.cat([points, points[:9], points[:5] + 0.001])
    shared = torch.cat([weights[:9] / 2, weights[9:], weights[:9] / 2, torch.zeros(5)])
    assert entropy(more, shared) == pytest.approx(entropy(points, weights))
    with pytest.raises(ValueError, match="two distinct"):
        entropy(torch.ones(5, 2), torch.ones(5))


def test_a_cloud_that_has_collapsed_onto_a_few_points_is_refused():
    with pytest.raises(ValueError, match="only 5 of 200 particles"):
        entropy(torch.randn(5, 3, generator=seeded()).repeat(40, 1), torch.ones(200))


@pytest.mark.parametrize("width", [2, 11, 785])
def test_copies_that_differ_by_rounding_count_as_one(width):
    points = torch.randn(50, width, generator=seeded())
    copies = points[:9].nextafter(2 * points[:9])
    weights = torch.cat([torch.full((9,), 0.5), torch.ones(41), torch.full((9,), 0.5)])
    expected = entropy(points, torch.ones(50))
    assert entropy(torch.cat([points, copies]), weights) == pytest.approx(expected)


@pytest.mark.parametrize("small", PROBLEMS)
def test_the_primal_of_a_fit_is_the_optimal_value(small):
    def estimate(seed):
        model = small.model(2000)
        small.optimizer(model, seed=seed).fit(progress=False)
        return primal(model, (small.x, small.y), **settings(small))

    # In three dimensions the nearest-neighbour entropy of so few points is low by up to 0.05 nats.
    bias = 0.05 * small.lambda2 if small.neuron == "gated" else 0
    assert_mean([estimate(seed) for seed in range(6)], small.quadrature.primal(small.duals), bias)


@pytest.mark.parametrize("small", PROBLEMS)
def test_the_dual_matches_quadrature(small):
    duals, data = 0.8 * small.duals, (small.x, small.y)
    values = [dual(small.model(1000), data, duals, **settings(small), seed=s) for s in range(8)]
    assert_mean(values, small.quadrature.dual(duals))
    assert torch.tensor(values).std() < 0.05 * small.lambda2


def test_the_dual_counts_directions_that_the_rows_do_not_reach():
    wide = torch.nn.functional.pad(WAVE.x, (0, 3))
    value = dual(MeanFieldNet(4), (wide, WAVE.y), WAVE.duals, **settings(WAVE))
    narrow = dual(MeanFieldNet(1), (WAVE.x, WAVE.y), WAVE.duals, **settings(WAVE))
    assert value - narrow == pytest.approx(-0.01 * 1.5 * math.log(math.pi), abs=5e-4)


@pytest.mark.parametrize(
    ("duals", "message"), [(torch.zeros(3), "shape"), (2 * torch.ones(14), "row 0.*domain")]
)
def test_bad_duals(duals, message):
    with pytest.raises(ValueError, match=message):
        dual(SIDES.model(), (SIDES.x, SIDES.y), duals, **settings(SIDES))
