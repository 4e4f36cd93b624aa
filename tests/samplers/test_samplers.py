"""What every sampler must pass. Tolerances are 4 standard errors."""

import pytest
import torch

from tests.support import WAVE, build, fit_briefly, seeded, stepped
from torch_psdca.samplers import MALA, SAGALD, SGLD, SVRGLD, ULA
from torch_psdca.solvers.bounded.moves.explicit import Explicit
from torch_psdca.solvers.bounded.moves.momentum import Momentum
from torch_psdca.solvers.bounded.potential import Potential

CHAINS = 8000


@pytest.mark.parametrize(
    ("sampler", "variance"),
    [(None, 0.005), (MALA(4e-3, 10), 0.005), (ULA(2e-3, 10), 0.005 / (1 - 2e-3 / 0.01))]
    + [(kind(2e-3, 10, 2), 0.005 / (1 - 2e-3 / 0.01)) for kind in (SGLD, SVRGLD, SAGALD)],
)
def test_zero_duals_give_the_priors_variance(sampler, variance):
    model, optimizer = build(
        particles=CHAINS, lambda2=1e-4, lr=0, sampler=sampler, particle_schedule=lambda _: CHAINS
    )
    first = stepped(model, optimizer, 1)[0]
    last = stepped(model, optimizer, 6)[0]
    assert (first != last).float().mean() > 0.99
    assert abs(last.var() / variance - 1) < 4 * (2 / last.numel()) ** 0.5


@pytest.mark.parametrize(
    ("sampler", "stages"),
    [(Momentum(), 40), (Explicit(MALA(0.2, 150)), 1), (Explicit(ULA(0.004, 1200)), 1)],
)
def test_moments_match_quadrature(sampler, stages):
    duals, generator = WAVE.duals, seeded()
    potential = Potential(WAVE.problem, duals)
    cloud = potential.cloud(torch.zeros(CHAINS // 4, 2, dtype=torch.float64))
    for _ in range(stages):
        cloud = potential.cloud(sampler.move(potential, cloud, sampler.step_size, generator)[0])

    def moments(positions):
        return torch.cat([positions, positions.square(), positions.prod(1, keepdim=True)], 1)

    exact = WAVE.quadrature.weights(duals).values @ moments(WAVE.quadrature.cloud.positions)
    drawn = moments(cloud.positions)
    assert ((drawn.mean(0) - exact).abs() < 4 * drawn.std(0) / len(drawn) ** 0.5).all()


@pytest.mark.parametrize("sampler", [Momentum(1.5), Explicit(MALA(0.5, 3)), Explicit(ULA(0.01, 3))])
def test_a_move_keeps_its_start(sampler):
    potential, generator = Potential(WAVE.problem, 3 * WAVE.duals), seeded()
    start = potential.cloud(torch.randn(300, 2, generator=generator).double())
    selected = start.take(torch.randint(300, (500,), generator=generator))
    before = selected.positions.clone()
    moved, acceptance = sampler.move(potential, selected, sampler.step_size, generator)
    assert 0 < acceptance < 1 or sampler.name == "ula"
    assert not torch.equal(moved, before)
    torch.testing.assert_close(selected.features, potential.cloud(before).features)
    assert torch.equal(selected.positions, before)


@pytest.mark.parametrize(
    "sampler",
    [
        SGLD(0.01, 20, 4),
        SVRGLD(0.01, 20, 4),
        SVRGLD(0.01, 20, 2, anchor_size=8),
        SAGALD(0.01, 20, 4),
    ],
    ids=str,
)
def test_minibatch_samplers_reach_the_optimum(sampler):
    model = WAVE.model(1500)
    fit_briefly(WAVE.optimizer(model, sampler=sampler), 20)
    assert WAVE.error(model) < 0.02


def test_ula_takes_the_papers_step():
    problem, duals = WAVE.problem, WAVE.duals
    theta = torch.randn(9, 2, generator=seeded(1), dtype=torch.float64, requires_grad=True)
    h = torch.tanh(theta[:, :1] * WAVE.x.T + theta[:, 1:])
    energy = ((h * duals.T).mean(1) + problem.lambda1 * theta.square().sum(1)) / problem.lambda2
    noise = torch.randn(9, 2, generator=seeded(), dtype=torch.float64)
    expected = theta - 0.02 * torch.autograd.grad(energy.sum(), theta)[0] + 0.2 * noise
    potential = Potential(problem, duals)
    moved, _ = Explicit(ULA(0.02, 1)).move(
        potential, potential.cloud(theta.detach()), 0.02, seeded()
    )
    torch.testing.assert_close(moved, expected)


@pytest.mark.parametrize("kind", [ULA, MALA])
@pytest.mark.parametrize("arguments", [(0, 5), (float("nan"), 5), (0.1, 0), (0.1, 2.5)])
def test_bad_arguments(kind, arguments):
    with pytest.raises(ValueError, match="step"):
        kind(*arguments)
