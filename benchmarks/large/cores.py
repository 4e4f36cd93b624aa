"""A fit on one core, on two threads, and on two ranks that share its rows."""

import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import distributed as dist

from benchmarks.large import tables
from benchmarks.large.measuring import load_late_imports
from benchmarks.memory import in_new_process
from torch_psdca import PSDCA, MeanFieldNet

ROWS = 400_000
EPOCHS = 6  # Runs that round differently would stop after different ones.
SIDE = 1024  # Of the matrices whose product shows what the machine's second core is worth.


class Seconds(NamedTuple):
    settings: float
    fit: float
    product: float


def timed(threads: int, share: slice = slice(None), **options) -> Seconds:
    torch.set_num_threads(threads)
    load_late_imports()
    task = tables.synthetic(ROWS)
    data = task.x[share], task.y[share]
    together = dist.barrier if options else time.perf_counter
    ticks = []

    def tick() -> None:
        together()
        ticks.append(time.perf_counter())

    tick()
    optimizer = PSDCA(MeanFieldNet.for_data(task.x), data, loss="squared", seed=0, **options)
    tick()
    for _ in range(EPOCHS):
        optimizer.step()
    optimizer.fit(max_seconds=1e-3, progress=False)  # One more epoch, and the last solve.
    tick()
    matrix = torch.randn(SIDE, SIDE)
    for _ in range(40):
        matrix[share].contiguous() @ matrix
    tick()
    return Seconds(*torch.tensor(ticks, dtype=torch.float64).diff().tolist())


def one_and_two(args) -> Iterator[list[object]]:
    yield ["Speed-up", "Reading and settings", "`fit`", "Both", "A bare matrix product"]
    alone = in_new_process(timed, 1)
    for name, two in {"Two threads": in_new_process(timed, 2), "Two ranks": _on_ranks()}.items():
        both = (alone.settings + alone.fit) / (two.settings + two.fit)
        gains = (
            alone.settings / two.settings,
            alone.fit / two.fit,
            both,
            alone.product / two.product,
        )
        yield [name, *(f"{gain:.2f}" for gain in gains)]


def _on_ranks() -> Seconds:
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
