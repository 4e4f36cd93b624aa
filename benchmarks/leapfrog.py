"""Times one leapfrog step at MNIST's size against its two bare matrix products."""

import statistics
from collections.abc import Callable, Sequence

import torch

from benchmarks import command, large_problems
from benchmarks.race import clock
from torch_psdca.solvers.bounded.moves.momentum import Momentum
from torch_psdca.solvers.bounded.potential import Potential

EXTRA_STEPS, REPEATS = 8, 15


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser("leapfrog", __doc__)
    parser.add_argument("--device", default="cpu", help="(default: %(default)s)")
    args = parser.parse_args(argv)
    large = large_problems.mnist(args.data).to(args.device)
    optimizer = large.optimizer(large.model())
    optimizer.fit(progress=False)
    problem, state = optimizer._problem(), optimizer._run.state
    potential, generator = Potential(problem, state.duals), torch.Generator(args.device)
    positions, inputs = state.positions, problem.feature_map.inputs
    forward, backward = positions @ inputs.T, torch.empty_like(positions)

    def products() -> None:
        for _ in range(EXTRA_STEPS):
            torch.mm(torch.mm(positions, inputs.T, out=forward), inputs, out=backward)

    def move(steps: int) -> None:
        Momentum(leapfrog_steps=steps).move(potential, problem.cloud(positions), 0.3, generator)

    def seconds(function: Callable, *arguments) -> float:
        start = clock(positions.device)
        function(*arguments)
        return clock(positions.device) - start

    # A longer move less an ordinary one leaves the leapfrog steps alone.
    usual = Momentum.leapfrog_steps
    samples = [
        (seconds(products), seconds(move, usual + EXTRA_STEPS) - seconds(move, usual))
        for _ in range(REPEATS)
    ]
    bare, step = (1000 * statistics.median(s) / EXTRA_STEPS for s in zip(*samples, strict=True))
    row = [*inputs.shape, len(positions), f"{bare:.3g}", f"{step:.3g}", f"{step / bare:.2f}"]
    header = ["n", "Directions", "M", "Two products, ms", "Leapfrog step, ms", "Ratio"]
    command.publish(args.out, "leapfrog", [command.table(header, [row])], samples)


if __name__ == "__main__":
    main()
