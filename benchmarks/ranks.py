"""An epoch on one rank and on two, which share particles or rows. Each rank has one thread."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import torch
from torch import distributed as dist

from benchmarks import command, large_problems, tabular
from benchmarks.scaling import epoch_seconds
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.optimizer import with_options

SETTLING_EPOCHS, TIMED_EPOCHS, ROUNDS = 12, 3, 3
COLLECTIVES = {"all_reduce": 0, "all_gather": 1, "broadcast": 0}  # Which argument is sent.


def by_particles(rank: int, data: Path | None) -> tuple[PSDCA, PSDCA]:
    problem = large_problems.mnist(data)
    options = {"particle_schedule": lambda _: problem.particles}
    share = problem.model(problem.particles // 2)
    two = problem.optimizer(share, process_group=dist.group.WORLD, **options)
    return problem.optimizer(problem.model(), **options), two


def by_rows(rank: int, data: Path | None) -> tuple[PSDCA, PSDCA]:
    x, y = tabular.table(data, "protein")

    def start(rows: slice, **options) -> PSDCA:
        model = MeanFieldNet.for_data(x, num_particles=400)
        on_all_rows = with_options(held_out=0)  # `benchmarks.large` times the mini-batches.
        return on_all_rows(model, (x[rows], y[rows]), loss="squared", seed=0, **options)

    two = start(slice(rank, None, 2), process_group=dist.group.WORLD, shard="rows")
    return start(slice(None)), two


def rank_main(rank: int, data: Path | None, folder: str, results) -> None:
    """The two take turns, so that a slow spell of the machine falls on both."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    for name, start in {"Particles of `mnist`": by_particles, "Rows of protein": by_rows}.items():
        (one, two), seconds, sent = start(rank, data), [], []
        epoch_seconds(two, SETTLING_EPOCHS)
        one.load_state_dict(two.state_dict())
        for _ in range(ROUNDS):
            alone = epoch_seconds(one, TIMED_EPOCHS) if rank == 0 else None
            dist.barrier()
            seconds.append((alone, epoch_seconds(two, TIMED_EPOCHS)))
        with patch.multiple(dist, **{name: _counted(name, sent) for name in COLLECTIVES}):
            two.step()
        if rank == 0:
            first, second = torch.tensor(seconds).median(0).values.tolist()
            times = (f"{value:.2f}" for value in (first, second, first / second))
            losses = " and ".join(f"{run._record().loss:.3g}" for run in (one, two))
            results.put([name, *times, losses, len(sent), f"{sum(sent):,}"])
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
    rows = [results.get(), results.get()]
    header = ["Shared", "One rank, s", "Two, s", "Speed-up", "Their losses", "Collectives", "Bytes"]
    command.publish(args.out, "ranks", [command.table(header, rows)], rows)


if __name__ == "__main__":
    main()
