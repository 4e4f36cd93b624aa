"""A fit on one core, on two threads, and on two ranks that share its rows."""

import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from sklearn.metrics import root_mean_squared_error
from torch import distributed as dist

from benchmarks.large import tables
from benchmarks.large.measuring import load_late_imports
from benchmarks.memory import in_new_process
from torch_psdca import MeanFieldNet
from torch_psdca.optimizer import with_tuning
from torch_psdca.solvers.solved.batches.schedule import Schedule

ROWS = 400_000
EPOCHS = 7  # Runs that round differently would stop after different ones.
ENDLESS = with_tuning(batches=Schedule(patience=EPOCHS + 1))
SIDE = 1024  # Of the matrices whose product shows what the machine's second core is worth.


class Timed(NamedTuple):
    """The test RMSE, and three spans in seconds."""

    error: float
    settings: float
    training: float
    product: float


def timed(threads: int, share: slice = slice(None), **options) -> Timed:
    torch.set_num_threads(threads)
    load_late_imports()
    task = tables.synthetic(ROWS)
    data = task.x[share], task.y[share]
    ticks = []

    def tick() -> None:
        if dist.is_initialized():
            dist.barrier()
        ticks.append(time.perf_counter())

    tick()
    model = MeanFieldNet.for_data(task.x)
    optimizer = ENDLESS(model, data, loss="squared", seed=0, **options)
    optimizer._problem()  # Ranks bind their rows in the constructor, and one process later.
    tick()
    for _ in range(EPOCHS - 1):
        optimizer.step()
    optimizer.fit(max_seconds=1e-3, progress=False)  # One more epoch, and the last solve.
    tick()
    matrix = torch.randn(SIDE, SIDE)
    for _ in range(40):
        matrix[share].contiguous() @ matrix
    tick()
    error = root_mean_squared_error(task.y_test, model(task.x_test).detach())
    return Timed(error, *torch.tensor(ticks, dtype=torch.float64).diff().tolist())


def one_and_two(args) -> Iterator[list[object]]:
    yield ["Speed-up", "Reading and settings", "Training", "Both", "A bare product", "Error ratio"]
    one = in_new_process(timed, 1)
    for name, two in {"Two threads": in_new_process(timed, 2), "Two ranks": _on_ranks()}.items():
        ratios = (
            one.settings / two.settings,
            one.training / two.training,
            (one.settings + one.training) / (two.settings + two.training),
            one.product / two.product,
            two.error / one.error,
        )
        yield [name, *(f"{ratio:.2f}" for ratio in ratios)]


def _on_ranks() -> Timed:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (folder, results), nprocs=2)
    return results.get()


def _rank_main(rank: int, folder: str, results) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    seconds = timed(1, slice(rank, None, 2), process_group=dist.group.WORLD, shard="rows")
    if rank == 0:
        results.put(seconds)
    dist.destroy_process_group()
