"""The rows that a `DataLoader` yields, which must be the same on every pass."""

import copy
from typing import Any

from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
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
        # Without the rows that it repeats or drops to make the ranks even.
        rows = len(loader.dataset)  # type: ignore[arg-type]
        return list(range(sampler.rank, rows, sampler.num_replicas))
    is_uneven = isinstance(sampler, (WeightedRandomSampler, DistributedSampler))
    if not is_uneven and not getattr(sampler, "replacement", False):
        is_shuffled = isinstance(sampler, (RandomSampler, SubsetRandomSampler))
        if is_shuffled and isinstance(batches, BatchSampler):
            batches.drop_last = False  # Other rows are dropped on each pass, so all are yielded.
        first_pass = _one_pass(batches)
        if first_pass == _one_pass(batches):
            return first_pass
    raise ValueError(
        f"this DataLoader's {type(sampler or batches).__name__} does not yield the same rows on "
        "every pass, as weighted and distributed samplers do not. PSDCA keeps one dual for each "
        "row: give it the Dataset, a Subset, or a loader that only shuffles. A "
        'DistributedSampler needs shard="rows" and neuron="relu"'
    )


def _one_pass(batches: Any) -> list[Any]:
    indices = (index for batch in batches for index in batch)
    return sorted(index.item() if isinstance(index, Tensor) else index for index in indices)
