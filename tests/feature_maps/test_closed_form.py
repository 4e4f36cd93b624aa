import pytest
import torch

from tests.support import seeded
from torch_psdca.core import sizes
from torch_psdca.core.rotation import principal_directions
from torch_psdca.network.features import Features
from torch_psdca.network.neurons import resolve_neuron
from torch_psdca.solvers.bounded.feature_maps import Autograd, ClosedForm


def randn(*shape, seed=0):
    return torch.randn(shape, generator=seeded(seed), dtype=torch.float64)


def rotated(name, x, outputs=1):
    return ClosedForm.rotate(
        resolve_neuron(name, outputs), x, principal_directions(x), outputs, 1.7
    )


@pytest.mark.parametrize(("name", "outputs"), [("tanh", 1), ("gated", 1), ("gated", 3)])
@pytest.mark.parametrize(("rows", "width"), [(20, 4), (3, 9), (1, 1)])
def test_closed_form_matches_autograd(name, outputs, rows, width):
    x, duals = randn(rows, width), randn(rows, outputs, seed=1)
    closed = rotated(name, x, outputs)
    positions = randn(6, closed.width, seed=2)
    particles = closed.particles(positions, 0.5, seeded())
    features, expected = Autograd(closed.neuron, x, outputs, 1.7).gradient(particles, duals, None)
    expected = torch.cat([expected[:, : width + 1] @ closed.basis, expected[:, width + 1 :]], 1)
    torch.testing.assert_close(closed.gradient(positions, duals, None), (features, expected))
    torch.testing.assert_close(closed.gradient(positions, duals, features)[1], expected)


def test_unseen_directions_leave_and_follow_the_prior():
    x = randn(30, 4)
    x[:, 1], x[:, 3] = 0, x[:, 0]
    closed, count = rotated("tanh", x), 20000
    assert closed.width == 3
    particles = closed.particles(randn(count, 3), 0.3, seeded(5))
    for unseen in (particles[:, 1], (particles[:, 0] - particles[:, 3]) / 2**0.5):
        assert abs(unseen.var() / 0.09 - 1) < 4 * (2 / count) ** 0.5


def test_a_huge_column_does_not_push_the_others_out():
    x = randn(30, 3) * torch.tensor([1e6, 1, 0.1])
    assert principal_directions(x).shape == (4, 4)


@pytest.mark.parametrize("shared", [True, False])
def test_products_match_the_dense_features(shared):
    features = Features(randn(5, 7, 1 if shared else 3), randn(5, 3, seed=1))
    dense, weights, duals = features.activations * features.gates[:, None], randn(5), randn(7, 3)
    torch.testing.assert_close(features.combine(weights), torch.einsum("m,mik->ik", weights, dense))
    torch.testing.assert_close(features.pair(duals), torch.einsum("ik,mik->m", duals, dense))
    torch.testing.assert_close(features.rows(slice(2, 4)).dense(), dense[:, 2:4])


@pytest.mark.parametrize("numbers", [2**20, 20])
@pytest.mark.parametrize("rows", [30, 3], ids=["tall", "wide"])
def test_the_rotation_whole_or_in_parts_is_the_singular_value_decomposition(
    rows, numbers, monkeypatch
):
    monkeypatch.setattr(sizes, "NUMBERS_AT_ONCE", numbers)
    x = randn(rows, 9) + randn(rows, 1, seed=1)
    x[1:, 4] = 0  # Only the first part shows that this column is used.
    left, values, _ = torch.linalg.svd(torch.nn.functional.pad(x, (0, 1), value=1), False)
    torch.testing.assert_close(rotated("tanh", x).inputs.abs(), (left * values).flip(1).abs())
