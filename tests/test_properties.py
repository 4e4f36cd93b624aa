"""Invariants over random shapes, dtypes, losses and regularisation."""

import math
import random

import pytest
import torch

from tests.support import build, fit_briefly, make_problem, seeded
from torch_psdca import MeanFieldNet
from torch_psdca.core.weights import Weights
from torch_psdca.samplers import MALA, ULA
from torch_psdca.solvers.bounded.duals import Coordinate, Newton


def draw(seed):
    pick = random.Random(seed)
    rows, width, outputs = (
        pick.choice([1, 2, 9, 40]),
        pick.choice([1, 3, 50]),
        pick.choice([1, 1, 3]),
    )
    dtype, loss = pick.choice([torch.float32, torch.float64]), pick.choice(["squared", "logistic"])
    x = torch.randn(rows, width, generator=seeded(seed), dtype=dtype) * 10 ** pick.uniform(-2, 2)
    x[:, 0] = pick.choice([x[:, 0], 0.0, 3.0])
    y = 2 * torch.rand(rows, outputs, generator=seeded(seed + 1), dtype=dtype) - 1
    model = MeanFieldNet(
        width,
        outputs,
        num_particles=pick.choice([1, 2, 30, 300]),
        neuron=pick.choice([None, "gated"]),
        scale=pick.choice([1, 3, 30]),
        dtype=dtype,
    )
    lambdas = {name: 10 ** pick.uniform(-6, 0) for name in ("lambda1", "lambda2")}
    return pick, model, x, y.sign() if loss == "logistic" else y, {"loss": loss, **lambdas}


@pytest.mark.filterwarnings("ignore:The inputs are too large")
@pytest.mark.parametrize("seed", range(120))
def test_every_step_leaves_a_valid_state(seed):
    pick, model, x, y, settings = draw(seed)
    step_size = 0.05 * settings["lambda2"] / settings["lambda1"]
    _, optimizer = build(
        (x, y),
        model=model,
        sampler=pick.choice([None, None, ULA(step_size, 2), MALA(step_size, 2)]),
        dual_update=pick.choice(["newton", "newton", "coordinate"]),
        lr=pick.choice([1, 1, 0.3, 2]),
        **settings,
    )
    for turn in range(8):
        if turn == 7:
            fit_briefly(optimizer, 1)
        else:
            optimizer.step(indices=pick.choice([None, None, pick.choices(range(len(x)), k=5)]))
        assert model.particles.isfinite().all()
        assert model.log_weights.isfinite().all()
        assert float(model.log_weights.exp().sum()) == pytest.approx(1, abs=1e-5)
        assert 0 <= optimizer.duality_gap() < math.inf
        s = -optimizer.duals.reshape(y.shape) * y
        assert s.isfinite().all()
        assert settings["loss"] == "squared" or ((s >= 0) & (s <= 1)).all()


@pytest.mark.parametrize("update", [Coordinate(), Newton()], ids=["coordinate", "newton"])
@pytest.mark.parametrize("seed", range(40))
def test_an_update_never_lowers_the_dual_on_its_particles(seed, update):
    pick, model, x, y, settings = draw(seed)
    problem = make_problem(x.double(), y, scale=model.scale, neuron=model.neuron, **settings)
    particles = model.particles.detach().double()
    h = model.scale * model.neuron(particles, x.double()).reshape(len(particles), -1)

    def dual(g):
        log_mean = (-h @ g.flatten() / (len(x) * problem.lambda2)).logsumexp(0)
        return -problem.loss.conjugate(g).mean() - problem.lambda2 * log_mean

    features = problem.feature_map.features(particles)
    duals, weights = torch.zeros_like(problem.loss.targets), Weights.equal(len(h), h.device)
    start = dual(duals)
    for _ in range(15):
        before, rows = dual(duals), torch.tensor([pick.randrange(len(x))])
        duals, weights, *_ = update.reweight(problem, features, weights, duals, rows, 1.0)
        assert dual(duals) >= before - 1e-12
    assert dual(duals) > start
