"""Rows in chunks against the plain forms."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import (
    METHODS,
    WAVE,
    Cosine,
    assert_same_bits,
    build,
    fit_briefly,
    phase,
    sample,
    seeded,
    stepped,
    tuned,
)
from torch_psdca import MeanFieldNet
from torch_psdca.core.weights import Weights
from torch_psdca.network import model
from torch_psdca.samplers import SAGALD, SVRGLD
from torch_psdca.solvers.bounded.duals import Coordinate, Newton
from torch_psdca.solvers.bounded.feature_maps.chunked import Chunked
from torch_psdca.solvers.bounded.potential import Potential


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.numbers = max([self.numbers, *sizes])
        return result


@pytest.mark.parametrize(("neuron", "outputs"), [("tanh", 1), ("gated", 2), (Cosine(), 1)])
def test_features_gradients_and_dual_steps_agree_up_to_rounding(neuron, outputs):
    x, y = sample()
    net = MeanFieldNet(3, outputs, neuron=neuron, dtype=torch.float64)
    whole = build((x, y[:, None].repeat(1, outputs)), model=net)[1]._problem()
    duals = torch.randn(len(x), outputs, generator=seeded()).double() / 20
    positions = torch.randn(50, whole.feature_map.width, generator=seeded(1)).double()
    weights = Weights(positions[:, 0].log_softmax(0))

    def results(problem):
        potential = Potential(problem, duals)
        cloud, gradient = potential.gradient(positions)
        h, rows = cloud.features, torch.tensor([3, 17, 3, 9])
        steps = [
            update.reweight(problem, h, weights, duals, some, 1.0)
            for update, some in ((Newton(), None), (Newton(), rows), (Coordinate(), rows))
        ]
        products = [h.dense(), h.mean_square(weights.values), h.combine(weights.values)]
        return [gradient, potential.energy(cloud), products, [(s[0], s[1].log) for s in steps]]

    chunked = whole.through(Chunked(whole.feature_map, 7 * 50))
    torch.testing.assert_close(results(chunked), results(whole))


@pytest.mark.parametrize("method", ["tuned", "mala"])
def test_a_fit_in_chunks_reaches_the_optimum(method):
    net = WAVE.model()
    optimizer = WAVE.optimizer(net, memory_limit=2.2e6, **METHODS[method])
    assert optimizer.fit(progress=False).converged
    assert isinstance(optimizer._problem().feature_map, Chunked)
    assert WAVE.error(net) < 0.01


@pytest.mark.parametrize(
    ("options", "travels"),
    [
        ({"kind": tuned(unseen_share=math.inf)}, True),
        ({}, False),
        ({"sampler": SVRGLD(1e-3, 2, 10)}, False),
    ],
    ids=["travelling", "tuned", "svrg"],
)
def test_no_array_of_rows_by_particles_exists(options, travels):
    _, optimizer = build(sample(1000), memory_limit=5e6, **options)
    with Largest() as largest:
        stepped(_, optimizer, 2)
        optimizer.state_dict()
    assert (phase(optimizer) != "reweight") == travels
    assert largest.numbers <= 1000 * 200 / 3


def test_a_checkpoint_crosses_between_chunks_and_whole():
    first, second, whole = (build(memory_limit=limit) for limit in (2e5, 2e5, None))
    stepped(*first)
    for _, optimizer in (second, whole):
        optimizer.load_state_dict(first[1].state_dict())
    expected = stepped(*first, 1)
    assert_same_bits(stepped(*second, 1), expected)
    torch.testing.assert_close(stepped(*whole, 1)[:3], expected[:3], atol=1e-3, rtol=0)
    second[1].load_state_dict(whole[1].state_dict())
    assert fit_briefly(second[1], 1).history[0].epoch == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": 1000}, "memory_limit is 1,000 bytes"),
        ({"memory_limit": -1}, "memory_limit must be"),
        ({"memory_limit": 1e5, "sampler": SAGALD(0.01, 2, 2)}, "SAGALD"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


def test_forward_and_backward_on_a_large_batch_go_in_chunks(monkeypatch):
    net, x, saved = MeanFieldNet(3, 2, num_particles=100), sample(200)[0].requires_grad_(), []

    def results():
        outputs = net(x)
        return outputs, torch.autograd.grad(outputs.square().sum(), (x, net.particles))

    expected = results()
    monkeypatch.setattr(model, "EVALUATED_AT_ONCE", 3000)
    with Largest() as largest:
        torch.testing.assert_close(results(), expected)
    assert largest.numbers == 3000
    torch.testing.assert_close(torch.func.grad(lambda x: net(x).square().sum())(x), expected[1][0])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), id):
        net(x)
    assert sum(saved) < 200 * 100 / 2
