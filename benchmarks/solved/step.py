"""The steps with solved output weights, against their bare matrix products."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.race import clock
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.core.randomness import Purpose
from torch_psdca.solvers.solved import dynamics
from torch_psdca.solvers.solved.batches import epoch
from torch_psdca.solvers.solved.batches.network import Network
from torch_psdca.solvers.solved.ridge import FIRST_JITTER

ROWS = 8000
WIDTH = 255
PARTICLES = 1000


@torch.no_grad()
def costs(args) -> Iterator[list[object]]:
    device = torch.device(args.device)
    yield ["A step", "Outputs", "Milliseconds", "Over its matrix products"]
    for name, outputs, timings in (
        ("On a mini-batch", 1, _on_batches),
        ("On a mini-batch", 10, _on_batches),
        ("On all rows", 10, _on_all_rows),
    ):
        whole, bare = timings(device, outputs)
        yield [name, outputs, f"{whole:.3g}", f"{whole / bare:.2f}"]


def _on_batches(device: torch.device, outputs: int) -> tuple[float, float]:
    """It includes drawing the batch, and averaging the steps."""
    optimizer = _stepped(device, outputs, scale="auto")
    run = optimizer._run
    problem = optimizer._problem()
    last = run.state.batching
    schedule = run.solver.tuning.batches
    steps = schedule.steps(problem, last.epochs)
    this_epoch = run.solver._epoch(problem, run.state, 1.0, Purpose.EPOCH)
    curvature = run.state.duals.new_ones(outputs)
    chain = partial(epoch.run_chain, this_epoch, last, curvature, run.state.duals.clone())

    weights, output_weights, _ = Network.of(problem, last.chain).narrowed(last.directions)
    inputs = weights.new_empty(schedule.batch_rows(problem), last.directions).normal_()

    def products() -> None:
        """The features, the outputs, and the forces on both layers."""
        for _ in range(steps):
            features = weights @ inputs.T
            pulls = output_weights.T @ features
            pulls @ features.T
            (output_weights @ pulls) @ inputs

    return _milliseconds(device, chain) / steps, _milliseconds(device, products) / steps


def _on_all_rows(device: torch.device, outputs: int) -> tuple[float, float]:
    optimizer = _stepped(device, outputs, scale=1.0)
    problem = optimizer._problem()
    particles = optimizer._run.state.moving.particles
    weights = particles.positions
    (inputs,) = problem.hidden.parts
    step = partial(
        dynamics.step,
        problem,
        particles,
        torch.randn_like(weights),
        1.0,
        dynamics.Effort(1, FIRST_JITTER),
    )

    def products() -> None:
        """The features, the lower half of their Gram matrix, and the force."""
        features = weights @ inputs.T
        features[: len(weights) // 2] @ features.T
        features @ inputs

    return _milliseconds(device, step), _milliseconds(device, products)


def _stepped(device: torch.device, outputs: int, scale: float | str) -> PSDCA:
    x = torch.randn(ROWS, WIDTH) / 8
    size = {"num_particles": PARTICLES, "scale": scale, "device": device}
    model = MeanFieldNet(WIDTH, outputs, neuron="relu", **size)
    optimizer = PSDCA(model, (x, (8 * x[:, :outputs]).sin()), loss="squared", seed=0)
    optimizer.step()
    return optimizer


def _milliseconds(device: torch.device, function: Callable[[], object]) -> float:
    ticks = []
    for _ in range(8):
        function()
        ticks.append(clock(device))
    return 1000 * statistics.median(torch.tensor(ticks, dtype=torch.float64).diff().tolist())
