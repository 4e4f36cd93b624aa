"""Reads the rows out of a pair, a `Dataset` or a `DataLoader`, and leaves no trace on them."""

import copy
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset

from torch_psdca.data.blocks import Blocks
from torch_psdca.tables.columns import Columns
from torch_psdca.tables.tensors import Names, as_tensor, column_names, warn_if_misaligned

READ_BATCH = 256  # Rows read at a time from a plain Dataset.
REREAD_ROWS = 64  # More catch rarer augmentations, and take longer to read again.
TARGETS = ("labels", "label")  # The keys of a batch that may hold them.

Data = tuple[Any, Any] | list[Any] | Dataset[Any] | DataLoader[Any]


class Rows(NamedTuple):
    """`batches` is the number of optimizer steps that make one pass over them.

    `x` reads the user's data again at each use if it is `streamed`. `names` are those of y.
    """

    x: Blocks
    y: Tensor
    batches: int
    streamed: bool
    columns: Columns
    names: Names = None


@dataclass(frozen=True)
class Reader:
    """Reads all rows, in the data set's order.

    Attributes:
        plan: Maps their number to the length of a block to stream them in, or to None.
        draws: The seeds of the draws of an augmented data set.
        keywords: Whether x may be a dict of a backbone's keyword arguments.
        sharded: Whether a DistributedSampler may pick this rank's rows.
    """

    columns: Columns
    plan: Callable[[int], int | None]
    draws: tuple[int, ...] = ()
    keywords: bool = False
    sharded: bool = False

    def read(self, data: Data) -> Rows:
        if isinstance(data, (tuple, list)) and len(data) == 2:
            return self._pair(*data)
        with generators_restored():
            if isinstance(data, (tuple, list)) and data and hasattr(data[0], "shape"):
                raise ValueError(
                    f"data must be a pair (x, y), but has {len(data)} items. Weights go in "
                    "sample_weight"
                )
            _require_map_style(data.dataset if isinstance(data, DataLoader) else data)
            if isinstance(data, DataLoader):
                # A huge loader is refused before it is listed. Only its last batch may be short.
                self.plan((len(data) - 1) * (data.batch_size or 1))
                return self._loaded(data, _indices(data, self.sharded), len(data))
            return self._loaded(DataLoader(data, READ_BATCH), range(len(data)), 1)  # type: ignore[arg-type]

    def _pair(self, x: Any, y: Any) -> Rows:
        if self.draws:
            raise ValueError("draws needs a Dataset that augments its rows, but data is a pair")
        warn_if_misaligned(x=x, y=y)
        x = x if hasattr(x, "shape") else self.columns.codes(x, "x")
        if not x.shape or not (targets := as_tensor(y, "y")).ndim:
            raise ValueError("x and y must each have one entry a row, not a single number")
        rows, length = x.shape[0], self.plan(x.shape[0])
        if length is None:
            blocks = Blocks.held([self.columns.codes(x, "x")])
        else:
            lengths = [min(length, rows - start) for start in range(0, rows, length)]
            blocks = Blocks(lengths, partial(_sliced, self.columns, x, length))
        columns = self.columns._replace(names=self.columns.names or column_names(x)).with_levels(x)
        return Rows(blocks, targets, 1, length is not None, columns, column_names(y))

    def _loaded(self, loader: DataLoader[Any], indices: Any, steps: int) -> Rows:
        if not len(indices):
            raise ValueError("the data has no rows")
        length = self.plan(len(indices) * max(1, len(self.draws)))
        size = getattr(loader.batch_sampler, "batch_size", None) or READ_BATCH
        if length is not None and not self.keywords:
            size = length
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]
        jobs = [
            (b, seed and seed + i) for seed in self.draws or [None] for i, b in enumerate(batches)
        ]
        read = partial(self._batch, loader, jobs)
        loaded = map(read, range(len(jobs)))
        if loader.num_workers and not self.draws:
            loaded = map(self._parts, _by_workers(loader, batches))
        xs: list[Any] = []
        ys, reread = [], 1 + (REREAD_ROWS - 1) // size
        for x, y, items in loaded:  # noqa: B007
            # A worker's tensor holds a file open for as long as it lives.
            ys.append(y.clone())
            if length is None or len(xs) < reread:
                xs.append(copy.deepcopy(x) if isinstance(x, dict) else x.clone())
        if items > 2:
            warnings.warn(
                f"each row has {items} items. PSDCA takes the first as x and the second as y, and "
                "ignores the third and any later one. That is right if it is the row's index",
                stacklevel=4,
            )
        again = (read(index)[:2] for index in range(min(reread, len(jobs))))
        if not all(map(_same, zip(xs, ys, strict=False), again)):
            warnings.warn(
                "the dataset's rows change between reads. PSDCA reads each row once and trains on "
                'that copy. For random augmentation, pass draws, which needs neuron="relu"',
                stacklevel=2,
            )
        if len({y.shape[1:] for y in ys}) > 1:
            raise ValueError("the dataset's rows differ in width")
        lengths = [len(y) for y in ys]
        blocks = (
            Blocks.held(xs, lengths) if length is None else Blocks(lengths, partial(_inputs, read))
        )
        return Rows(blocks, torch.cat(ys), steps, length is not None, self.columns)

    def _batch(
        self, loader: DataLoader[Any], jobs: list[Any], index: int
    ) -> tuple[Any, Tensor, int]:
        rows, seed = jobs[index]
        with nullcontext() if seed is None else generators_restored(seed=seed):
            dataset: Any = loader.dataset
            several = getattr(dataset, "__getitems__", None)
            items = several(list(rows)) if several else [dataset[row] for row in rows]
            return self._parts(_collate(loader.collate_fn, items))

    def _parts(self, batch: Any) -> tuple[Any, Tensor, int]:
        """x, y, and the number of items in a row."""
        if isinstance(batch, Mapping) and self.keywords:
            key = next((key for key in TARGETS if key in batch), None)
            if key is None:
                raise ValueError(f'a batch has the keys {list(batch)}, and no "labels" or "label"')
            batch = {name: batch[name] for name in batch if name != key}, batch[key]
        if not isinstance(batch, (tuple, list)) or len(batch) < 2:
            raise ValueError(
                f"each row must be a tuple that starts (x, y), but a batch is a "
                f"{type(batch).__name__}. Give the DataLoader a collate_fn that returns (x, y). "
                "A dict is for a backbone"
            )
        x, y = batch[:2]
        if isinstance(x, Mapping) and self.keywords:
            return {name: _column(x[name], name) for name in x}, _column(y, "y"), len(batch)
        x = self.columns.codes(x, "x") if hasattr(x, "iloc") else x
        return _column(x, "x"), _column(y, "y"), len(batch)


def _sliced(columns: Columns, x: Any, length: int, index: int) -> Tensor:
    return columns.codes(getattr(x, "iloc", x)[index * length : (index + 1) * length], "x")


def _inputs(read: Callable[[int], tuple[Any, ...]], index: int) -> Any:
    return read(index)[0]


def _same(first: Any, second: Any) -> bool:
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except AssertionError:
        return False
    return True


def _require_map_style(dataset: Any) -> None:
    if hasattr(dataset, "columns"):
        raise ValueError(
            "data is one data frame, which does not say which column is the target. Pass a pair, "
            'such as (frame.drop(columns="y"), frame["y"])'
        )
    if isinstance(dataset, torch_data.IterableDataset):
        raise ValueError(
            "an IterableDataset has no fixed rows, and PSDCA keeps one dual for each row. "
            "Collect it into a pair (x, y) or a map-style Dataset"
        )
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexable or isinstance(dataset, (Tensor, np.ndarray, dict, str)):
        raise ValueError(
            "data must be a pair (x, y), a Dataset with a length or a DataLoader, "
            f"got {type(dataset).__name__}"
        )


def _indices(loader: DataLoader[Any], sharded: bool) -> list[Any]:
    """The dataset indices that the loader yields, in ascending order."""
    if loader.batch_sampler is None:
        raise ValueError("a DataLoader with batch_size=None has no rows to tell apart. Pass (x, y)")
    # Iterating a copy keeps the state of the user's sampler, and of its generator.
    batches: Any = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
    sampler = getattr(batches, "sampler", None)
    if sharded and isinstance(sampler, torch_data.DistributedSampler):
        # Without the rows that it repeats or drops to make the ranks even.
        return list(range(sampler.rank, len(loader.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    uneven = isinstance(sampler, (torch_data.WeightedRandomSampler, torch_data.DistributedSampler))
    if not uneven and not getattr(sampler, "replacement", False):
        shuffled = isinstance(sampler, (torch_data.RandomSampler, torch_data.SubsetRandomSampler))
        if shuffled and isinstance(batches, torch_data.BatchSampler):
            batches.drop_last = False  # Other rows are dropped on each pass, so all are yielded.
        first, second = (
            sorted(i.item() if isinstance(i, Tensor) else i for batch in batches for i in batch)
            for _ in range(2)
        )
        if first == second:
            return first
    raise ValueError(
        f"this DataLoader's {type(sampler or batches).__name__} does not yield the same rows on "
        "every pass, as weighted and distributed samplers do not. PSDCA keeps one dual for each "
        "row: give it the Dataset, a Subset, or a loader that only shuffles. A "
        'DistributedSampler needs shard="rows" and neuron="relu"'
    )


def _by_workers(loader: DataLoader[Any], batches: list[Any]) -> DataLoader[Any]:
    return DataLoader(
        loader.dataset,
        batch_sampler=[list(batch) for batch in batches],
        collate_fn=partial(_collate, loader.collate_fn),
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _collate(collate: Callable[[Any], Any], rows: Any) -> Any:
    if collate is torch_data.default_collate:  # It would drop the masks.
        for row in rows:
            for name, item in zip(
                "xy", row if isinstance(row, (tuple, list)) else (), strict=False
            ):
                if np.ma.is_masked(item):
                    raise ValueError(f"a row of the dataset has a masked value in {name}. Fill it")
    try:
        return collate(rows)
    except RuntimeError as error:
        if "size" not in str(error):
            raise
        raise ValueError(f"the dataset's rows differ in width: {error}") from error


def _column(values: Any, name: str) -> Tensor:
    if isinstance(values, list) and values and isinstance(values[0], Tensor):
        raise ValueError(f"the dataset must give {name} as a tensor, array or number, not a list")
    return torch.atleast_1d(as_tensor(values, name)).cpu()  # type: ignore[no-any-return]


@contextmanager
def generators_restored(
    device: torch.device | None = None, seed: int | None = None
) -> Iterator[None]:
    """Loaders, samplers, transforms and layers all draw from the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        far = [] if device is None or device.type == "cpu" else [device]
        with torch.random.fork_rng(far, device_type=far[0].type if far else "cuda"):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                random.seed(seed)
                np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
