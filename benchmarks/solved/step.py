"""One step with solved output weights, against its bare matrix products."""

import statistics
from collections.abc import Callable, Iterator

import torch

from benchmarks.race import clock
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.solvers.solved import dynamics

ROWS, WIDTH, PARTICLES, OUTPUTS = 8000, 255, 1000, 10


@torch.no_grad()
def costs(args) -> Iterator[list[object]]:
    device, x = torch.device(args.device), torch.randn(ROWS, WIDTH) / 8
    model = MeanFieldNet(WIDTH, OUTPUTS, num_particles=PARTICLES, neuron="relu", device=device)
    optimizer = PSDCA(model, (x, (8 * x[:, :OUTPUTS]).sin()), loss="squared", seed=0)
    optimizer.step()
    problem, particles = optimizer._problem(), optimizer._run.state.moving.particles
    weights, (inputs,) = particles.positions, problem.hidden.parts
    arguments = problem, particles, torch.randn_like(weights), 1.0, 1

    def products() -> None:
        """The features, the lower half of their Gram matrix, and the force."""
        features = weights @ inputs.T
        features[: PARTICLES // 2] @ features.T, features @ inputs

    def milliseconds(function: Callable, *given) -> float:
        ticks = []
        for _ in range(8):
            function(*given)
            ticks.append(clock(device))
        return 1000 * statistics.median(torch.tensor(ticks, dtype=torch.float64).diff().tolist())

    bare = milliseconds(products)
    yield ["A step", "Milliseconds", "Over its matrix products"]
    steps = {"As it is": dynamics.step, "Compiled": torch.compile(dynamics.step, fullgraph=True)}
    for name, step in steps.items():
        time = milliseconds(step, *arguments)
        yield [name, f"{time:.3g}", f"{time / bare:.2f}"]
