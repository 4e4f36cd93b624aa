"""An MNIST epoch with all particles active, on one rank and on two. Each rank has one thread."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import torch
from torch import distributed as dist

from benchmarks import command, large_problems
from benchmarks.scaling import epoch_seconds

SETTLING_EPOCHS, TIMED_EPOCHS, ROUNDS = 15, 15, 3
COLLECTIVES = {"all_reduce": 0, "all_gather": 1, "broadcast": 0}  # Which argument is sent.


def rank_main(rank: int, data: Path | None, folder: str, results) -> None:
    """The two take turns, so that a slow spell of the machine falls on both."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    problem = large_problems.mnist(data)
    options = {"particle_schedule": lambda _: problem.particles}
    share = problem.model(problem.particles // 2)
    two = problem.optimizer(share, process_group=dist.group.WORLD, **options)
    one = problem.optimizer(problem.model(), **options)
    epoch_seconds(two, SETTLING_EPOCHS)
    one.load_state_dict(two.state_dict())
    seconds = []
    for _ in range(ROUNDS):
        alone = epoch_seconds(one, TIMED_EPOCHS) if rank == 0 else None
        dist.barrier()
        seconds.append((alone, epoch_seconds(two, TIMED_EPOCHS)))
    sent = []
    with patch.multiple(dist, **{name: _counted(name, sent) for name in COLLECTIVES}):
        two.step()
    if rank == 0:
        results.put((*torch.tensor(seconds).median(0).values.tolist(), len(sent), sum(sent)))
    dist.destroy_process_group()


def _counted(name: str, sent: list[int]):
    collective = getattr(dist, name)

    def counted(*arguments, **options):
        sent.append(arguments[COLLECTIVES[name]].nbytes)
        return collective(*arguments, **options)

    return counted


def main(argv: Sequence[str] | None = None) -> None:
    args = command.parser("ranks", __doc__).parse_args(argv)
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (args.data, folder, results), nprocs=2)
    one, two, calls, size = numbers = results.get()
    header = ["One rank, s", "Two ranks, s", "Speed-up", "Collectives", "Bytes from a rank"]
    row = [f"{one:.3f}", f"{two:.3f}", f"{one / two:.2f}", calls, f"{size:,}"]
    command.publish(args.out, "ranks", [command.table(header, [row])], numbers)


if __name__ == "__main__":
    main()
