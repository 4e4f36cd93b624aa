"""Gets batches of chosen rows from a `DataLoader`'s data set, where that loader would get them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from torch_psdca.data.generators import generators_restored, seed_generators


class Job(NamedTuple):
    """The indices of a batch, and the seed of its augmentation if it is one of several draws."""

    indices: Sequence[Any]
    seed: int | None = None


class Fetcher:
    """A loader's workers do the reading if it has any, since only they may have its files open."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._orders: list[_Order] = []
        self._waiting_worker: DataLoader[Any] | None = None

    def __reduce__(self) -> tuple[type, tuple[DataLoader[Any]]]:
        return Fetcher, (self._loader,)  # A worker cannot be copied.

    def batches(self, jobs: Sequence[Job]) -> Iterator[Any]:
        if not self._loader.num_workers:
            return map(self._here, jobs)
        return iter(self._workers(list(map(_Order, jobs)), num_workers=self._loader.num_workers))

    def batch(self, job: Job) -> Any:
        """For rows that are read again and again. One worker stays for all those calls."""
        if not self._loader.num_workers:
            return self._here(job)
        if self._waiting_worker is None:
            self._waiting_worker = self._workers(
                self._orders, num_workers=1, persistent_workers=True
            )
        self._orders[:] = [_Order(job)]
        (batch,) = self._waiting_worker
        return batch

    def _here(self, job: Job) -> Any:
        dataset: Any = self._loader.dataset
        with nullcontext() if job.seed is None else generators_restored(seed=job.seed):
            if getattr(dataset, "__getitems__", None):
                rows = dataset.__getitems__(list(job.indices))
            else:
                rows = [dataset[index] for index in job.indices]
            return _collate(self._loader.collate_fn, rows)

    def _workers(self, orders: list[Any], **workers: Any) -> DataLoader[Any]:
        return DataLoader(
            self._loader.dataset,
            batch_sampler=orders,
            collate_fn=partial(_collate, self._loader.collate_fn),
            worker_init_fn=self._loader.worker_init_fn,
            multiprocessing_context=self._loader.multiprocessing_context,
            generator=torch.Generator(),  # Or each pass would draw from the global one.
            **workers,
        )


class _Order:
    """A job on its way to a worker. Unpickling it there seeds that worker and gives the indices."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __reduce__(self) -> tuple[Callable[[Job], list[Any]], tuple[Job]]:
        return _received, (self._job,)


def _received(job: Job) -> list[Any]:
    if job.seed is not None:
        seed_generators(job.seed)
    return list(job.indices)


def _collate(collate: Callable[[Any], Any], rows: Any) -> Any:
    if collate is default_collate:  # It would drop the masks.
        for row in rows:
            _require_unmasked(row)
    try:
        return collate(rows)
    except RuntimeError as error:
        if "size" not in str(error):
            raise
        raise ValueError(f"the dataset's rows differ in width: {error}") from error


def _require_unmasked(row: Any) -> None:
    if isinstance(row, (tuple, list)):
        for name, item in zip(("x", "y"), row, strict=False):
            if np.ma.is_masked(item):
                raise ValueError(f"a row of the dataset has a masked value in {name}. Fill it")
