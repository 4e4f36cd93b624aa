"""Reads the rows out of a pair, a `Dataset` or a `DataLoader`, and leaves no trace on them."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset

from torch_psdca.core.sizes import divided_up
from torch_psdca.core.sparse import is_sparse
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.draws import Draws
from torch_psdca.data.fetching import Fetcher, Job
from torch_psdca.data.generators import generators_restored
from torch_psdca.data.indices import are_own_indices, dataset_indices
from torch_psdca.tables.columns import Columns
from torch_psdca.tables.frames import Names, column_names, is_frame, sliced
from torch_psdca.tables.targets import without_text
from torch_psdca.tables.tensors import as_tensor

BATCH = 256  # The rows that a user's code gets at once, unless a loader says otherwise.
REREAD_ROWS = 64  # So many are read twice. More catch rarer augmentations, and take longer.
TARGETS = ("labels", "label")  # The keys of a batch that may hold them.

Data = tuple[Any, Any] | list[Any] | Dataset[Any] | DataLoader[Any]


class Rows(NamedTuple):
    """All the user's rows.

    Attributes:
        is_streamed: Whether `x` reads the user's data again at each use.
        batches: The optimizer steps that make one pass over them.
        table: The user's own, if `x` holds the codes of its cells.
    """

    x: Blocks
    y: Tensor
    is_streamed: bool
    columns: Columns
    batches: int = 1
    target_names: Names = None
    table: Any = None


class _Batch(NamedTuple):
    x: Any
    y: Tensor


def _never_stream(rows: int) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Reader:
    """Reads all rows, in the data set's order.

    Attributes:
        stream_length: Maps their number to the length of a block to stream them in, or to None. It
            raises if they are too many.
        draws: Those of an augmented data set, or None to take its rows once.
        takes_keywords: Whether x may be a dict of a backbone's keyword arguments.
        is_sharded: Whether a DistributedSampler may pick this rank's rows.
        is_held_out: Whether the rows are no training rows, and so add nothing to the `columns`.
    """

    columns: Columns
    stream_length: Callable[[int], int | None] = _never_stream
    draws: Draws | None = None
    takes_keywords: bool = False
    is_sharded: bool = False
    is_held_out: bool = False

    @property
    def draw_count(self) -> int:
        return 1 if self.draws is None else len(self.draws.seeds)

    def read(self, data: Data) -> Rows:
        if isinstance(data, (tuple, list)):
            if len(data) == 2:
                return self._pair(*data)
            if data and hasattr(data[0], "shape"):
                raise ValueError(
                    f"data must be a pair (x, y), but has {len(data)} items. Weights go in "
                    "sample_weight"
                )
        with generators_restored():
            if not isinstance(data, DataLoader):
                _require_map_style(data)
                return self._loaded(DataLoader(data, BATCH), range(len(data)))  # type: ignore[arg-type]
            _require_map_style(data.dataset)
            # A huge loader is refused before it is listed. Only its last batch may be short.
            self.stream_length((len(data) - 1) * (data.batch_size or 1))
            rows = self._loaded(data, dataset_indices(data, self.is_sharded))
            return rows._replace(batches=len(data))

    def _pair(self, x: Any, y: Any) -> Rows:
        if self.draws is not None:
            raise ValueError("draws needs a Dataset that augments its rows, but data is a pair")
        columns = self.columns if self.is_held_out else self.columns.for_training_on(x)
        table = None if columns.kinds is None or isinstance(x, Tensor) else x
        if not hasattr(x, "shape"):
            x = columns.codes(x, "x")
        targets = as_tensor(without_text(y), "y")
        if not x.shape or not targets.ndim:
            raise ValueError("x and y must each have one entry a row, not a single number")
        rows = x.shape[0]
        length = self.stream_length(rows)
        if is_sparse(x):  # A copy of it is small.
            length = None
        if length is None:
            blocks = Blocks.held([columns.codes(x, "x")])
        else:
            lengths = [min(length, rows - start) for start in range(0, rows, length)]
            blocks = Blocks(lengths, partial(_sliced, columns, x, length))
        return Rows(
            x=blocks,
            y=targets,
            is_streamed=length is not None,
            columns=columns,
            table=table if length is None else None,
            target_names=column_names(y),
        )

    def _loaded(self, loader: DataLoader[Any], indices: Sequence[Any]) -> Rows:
        if not len(indices):
            raise ValueError("the data has no rows")
        length = self.stream_length(len(indices) * self.draw_count)
        is_streamed = length is not None
        size = self._batch_size(loader, length)
        parts = [indices[start : start + size] for start in range(0, len(indices), size)]
        jobs = list(map(Job, parts)) if self.draws is None else self.draws.jobs(parts)
        reread = jobs[: divided_up(REREAD_ROWS, size)]
        fetcher = Fetcher(loader)
        fetched = fetcher.batches(jobs + reread)

        xs: list[Any] = []
        ys = []
        for job, items in zip(jobs, fetched, strict=False):
            batch = self._split(items)
            _refuse_further_items(items, loader.dataset, job)
            # Copies, since a worker's tensor holds a file open for as long as it lives.
            ys.append(batch.y.clone())
            if not is_streamed or len(xs) < len(reread):
                xs.append(copy.deepcopy(batch.x) if isinstance(batch.x, dict) else batch.x.clone())
        first_reads = list(zip(xs, ys, strict=False))[: len(reread)]
        if not _same(first_reads, [tuple(self._split(items)) for items in fetched]):
            warnings.warn(
                "the dataset's rows change between reads. PSDCA reads each row once and trains "
                'on that copy. For random augmentation, pass draws, which needs neuron="relu"',
                stacklevel=2,
            )
        if len({y.shape[1:] for y in ys}) > 1:
            raise ValueError("the dataset's rows differ in width")
        lengths = [len(y) for y in ys]
        if is_streamed:
            blocks = Blocks(lengths, partial(self._inputs, fetcher, jobs))
        else:
            blocks = Blocks.held(xs, lengths)
        return Rows(x=blocks, y=torch.cat(ys), is_streamed=is_streamed, columns=self.columns)

    def _batch_size(self, loader: DataLoader[Any], stream_length: int | None) -> int:
        if self.draws is not None and self.draws.rows_a_seed is not None:
            return self.draws.rows_a_seed
        if stream_length is not None and not self.takes_keywords:  # Those are padded by the batch.
            return stream_length
        return getattr(loader.batch_sampler, "batch_size", None) or BATCH

    def _inputs(self, fetcher: Fetcher, jobs: list[Job], index: int) -> Any:
        return self._split(fetcher.batch(jobs[index])).x

    def _split(self, batch: Any) -> _Batch:
        if isinstance(batch, Mapping) and self.takes_keywords:
            key = next((key for key in TARGETS if key in batch), None)
            if key is None:
                raise ValueError(f'a batch has the keys {list(batch)}, and no "labels" or "label"')
            keywords = {name: batch[name] for name in batch if name != key}
            batch = keywords, batch[key]
        if not isinstance(batch, (tuple, list)) or len(batch) < 2:
            raise ValueError(
                f"each row must be a tuple that starts (x, y), but a batch is a "
                f"{type(batch).__name__}. Give the DataLoader a collate_fn that returns (x, y). "
                "A dict is for a backbone"
            )
        x, y = batch[:2]
        if isinstance(x, Mapping) and self.takes_keywords:
            x = {name: _column(x[name], name) for name in x}
        else:
            x = _column(self.columns.codes(x, "x") if is_frame(x) else x, "x")
            x = self.columns.of_tensor(x)
        return _Batch(x=x, y=_column(y, "y"))


def _sliced(columns: Columns, x: Any, length: int, index: int) -> Any:
    return columns.codes(sliced(x, slice(index * length, (index + 1) * length)), "x")


def _same(first: Any, second: Any) -> bool:
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except AssertionError:
        return False
    return True


def _refuse_further_items(items: Any, dataset: Any, job: Job) -> None:
    if isinstance(items, Mapping):
        return
    if not all(are_own_indices(values, dataset, job.indices) for values in items[2:]):
        raise ValueError(
            f"each row has {len(items)} items. PSDCA takes the first as x and the second as y, and "
            "a third only if it is the row's index. Give it rows of (x, y), with any weights as "
            "sample_weight"
        )


def _require_map_style(dataset: Any) -> None:
    if is_frame(dataset):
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


def _column(values: Any, name: str) -> Tensor:
    if isinstance(values, list) and values and isinstance(values[0], Tensor):
        raise ValueError(f"the dataset must give {name} as a tensor, array or number, not a list")
    return torch.atleast_1d(as_tensor(values, name)).cpu()  # type: ignore[no-any-return]
