"""The rows that a `DataLoader` yields, which must be the same on every pass."""

import copy
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)


def dataset_indices(loader: DataLoader[Any], is_sharded: bool) -> list[Any]:
    """In ascending order. Where rows are sharded, a DistributedSampler may pick this rank's."""
    if loader.batch_sampler is None:
        raise ValueError("a DataLoader with batch_size=None has no rows to tell apart. Pass (x, y)")
    # Iterating a copy keeps the state of the user's sampler, and of its generator.
    batches: Any = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
    sampler = getattr(batches, "sampler", None)
    if is_sharded and isinstance(sampler, DistributedSampler):
        return _share_of_rank(sampler)
    if isinstance(sampler, DistributedSampler) or _draws_unevenly(sampler):
        raise _other_rows_error(sampler)
    is_shuffled = isinstance(sampler, (RandomSampler, SubsetRandomSampler))
    if is_shuffled and isinstance(batches, BatchSampler):
        batches.drop_last = False  # Other rows are dropped on each pass, so all are yielded.
    first_pass = _ascending(index for batch in batches for index in batch)
    if first_pass != _ascending(index for batch in batches for index in batch):
        raise _other_rows_error(sampler or batches)
    return first_pass


def are_own_indices(values: Any, dataset: Any, indices: Sequence[Any]) -> bool:
    """Whether the `values` are these rows' indices, in this data set or in one that it wraps."""
    if isinstance(values, (Tensor, np.ndarray)):
        values = values.flatten().tolist()
    if not isinstance(values, (list, tuple)) or len(values) != len(indices):
        return False
    return all(
        isinstance(value, Real | str) and value in _aliases(dataset, index)
        for value, index in zip(values, indices, strict=True)
    )


def _aliases(dataset: Any, index: Any) -> Iterator[Any]:
    yield index
    if isinstance(dataset, Subset):
        yield from _aliases(dataset.dataset, _plain(dataset.indices[index]))
    elif isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        yield from _aliases(dataset.datasets[part], index - start)


def _share_of_rank(sampler: DistributedSampler[Any]) -> list[Any]:
    """Of the rows that all ranks get together, without those that make their shares even.

    Lightning wraps a user's sampler in one of these, so they need not be the whole data set.
    """
    own = slice(sampler.rank, None, sampler.num_replicas)
    wrapped = getattr(sampler.dataset, "_sampler", None)
    if _draws_unevenly(wrapped):
        raise _other_rows_error(wrapped)
    sampler.rank = 0
    sampler.num_replicas = 1
    sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    first_pass = _ascending(sampler)
    sampler.set_epoch(sampler.epoch + 1)
    if first_pass != _ascending(sampler):
        raise _other_rows_error(wrapped or sampler)
    return first_pass[own]


def _draws_unevenly(sampler: Any) -> bool:
    return isinstance(sampler, WeightedRandomSampler) or getattr(sampler, "replacement", False)


def _other_rows_error(sampler: Any) -> ValueError:
    return ValueError(
        f"this DataLoader's {type(sampler).__name__} does not yield the same rows on every pass, "
        "as weighted and distributed samplers do not. PSDCA keeps one dual for each row: give it "
        "the Dataset, a Subset, or a loader that only shuffles, with any weights as "
        'sample_weight. A DistributedSampler needs shard="rows" and neuron="relu"'
    )


def _ascending(indices: Iterable[Any]) -> list[Any]:
    return sorted(map(_plain, indices))


def _plain(index: Any) -> Any:
    return index.item() if isinstance(index, Tensor) else index
