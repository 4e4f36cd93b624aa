import random

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from tests.support import assert_same_bits, build, sample, seeded, snapshot, stepped
from torch_psdca.data.indices import dataset_indices

X, Y = sample()
ROWS = TensorDataset(X, Y)
SOME = [20, 3, 4, 11, 7]


class Rows(data.Dataset):
    def __init__(self, get):
        self.get = get

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return self.get(i)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class OpenedInWorkers(data.Dataset):
    rows = None

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return self.rows[i]


def open_rows(worker):
    data.get_worker_info().dataset.rows = ROWS


def from_dicts(rows):
    return torch.stack([row["x"] for row in rows]), torch.stack([row["y"] for row in rows])


DICTS = Rows(lambda i: {"x": X[i], "y": Y[i]})
EVERY = list(range(24))
INDEXED_HEAD = TensorDataset(X[:2], Y[:2], torch.arange(2))
SOURCES = {
    "dataset": (ROWS, EVERY),
    "numpy rows with an index": (Rows(lambda i: (X[i].numpy(), float(Y[i]), i)), EVERY),
    "list of rows": (list(ROWS), EVERY),
    "subset with an index": (data.Subset(TensorDataset(X, Y, torch.arange(24)), SOME), SOME),
    "parts with an index": (TensorDataset(X, Y, torch.arange(24)) + INDEXED_HEAD, [*EVERY, 0, 1]),
    "subset": (data.Subset(ROWS, SOME), SOME),
    "short last batch": (DataLoader(ROWS, 7), EVERY),
    "shuffled": (DataLoader(ROWS, 7, shuffle=True, drop_last=True), EVERY),
    "tail never yielded": (DataLoader(ROWS, 7, drop_last=True), EVERY[:21]),
    "subset sampler": (DataLoader(ROWS, 2, sampler=data.SubsetRandomSampler(SOME)), sorted(SOME)),
    "tensor sampler": (DataLoader(ROWS, 2, sampler=torch.tensor(SOME)), sorted(SOME)),
    "batch sampler": (DataLoader(ROWS, batch_sampler=[SOME[:2], SOME[2:]]), sorted(SOME)),
    "collate_fn": (DataLoader(DICTS, 5, collate_fn=from_dicts), EVERY),
    "workers": (DataLoader(OpenedInWorkers(), 12, num_workers=1, worker_init_fn=open_rows), EVERY),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_pass_is_one_epoch_on_the_rows_that_are_yielded(name):
    source, rows = SOURCES[name]
    steps = len(source) if isinstance(source, DataLoader) else 1
    assert_same_bits(stepped(*build(source), 3 * steps), stepped(*build((X[rows], Y[rows])), 3))


def test_fit_runs_whole_epochs_on_a_loader():
    runs = [build(source) for source in (DataLoader(ROWS, 5), (X, Y))]
    for _, optimizer in runs:
        optimizer.fit(progress=False)
    assert_same_bits(*(snapshot(*run) for run in runs))


def test_reading_keeps_the_order_of_a_loader_with_its_own_generator():
    read, unread = (DataLoader(ROWS, 5, shuffle=True, generator=seeded()) for _ in range(2))
    build(read)
    assert_same_bits(list(read), list(unread))


def test_augmentation_gets_a_warning_and_the_global_generators_are_kept():
    def augmented(i):
        return X[i] + torch.randn(3) + random.random() + np.random.rand(), Y[i]

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:][1]

    model, _ = build()
    before = states()
    with pytest.warns(UserWarning, match="augmentation, pass draws"):
        build(DataLoader(Rows(augmented), 5, shuffle=True), model=model)
    assert states() == before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Stream(), "IterableDataset"),
        (DataLoader(Stream()), "IterableDataset"),
        (DataLoader(ROWS, sampler=data.WeightedRandomSampler([1] * 24, 24)), "WeightedRandom"),
        (DataLoader(ROWS, sampler=data.DistributedSampler(ROWS, 2, 0)), "DistributedSampler"),
        (DataLoader(ROWS, sampler=data.RandomSampler(ROWS, num_samples=9)), "same rows"),
        (DataLoader(ROWS, batch_size=None), "batch_size=None"),
        (TensorDataset(X, Y, Y.abs()), "third only if it is the row's index"),
        (TensorDataset(X, Y, torch.arange(24).flip(0)), "sample_weight"),
        (Rows(lambda i: (X[i], Y[i], i, "note")), "4 items"),
        (DICTS, "collate_fn"),
        (data.Subset(ROWS, []), "no rows"),
        (Rows(lambda i: (X[i, : 1 + i % 2], Y[i])), "differ in width"),
        (Rows(lambda i: (X[i] / (i - 5), Y[i])), "row 5"),
    ],
)
def test_what_cannot_be_read_is_named(source, message):
    with pytest.raises(ValueError, match=message):
        build(source)


def lightnings(sampler, rank):
    wrapper = DistributedSamplerWrapper(sampler, num_replicas=2, rank=rank)
    return DataLoader(ROWS, 2, sampler=wrapper)


@pytest.mark.parametrize("sampler", [data.SubsetRandomSampler(SOME), SOME], ids=["random", "list"])
def test_ranks_share_only_the_rows_of_a_sampler_that_lightning_has_wrapped(sampler):
    shares = [dataset_indices(lightnings(sampler, rank), is_sharded=True) for rank in (0, 1)]
    assert shares == [[3, 7, 20], [4, 11]]


@pytest.mark.parametrize(
    "sampler", [data.WeightedRandomSampler(Y.abs(), 24), data.RandomSampler(ROWS, num_samples=9)]
)
def test_a_wrapped_sampler_that_yields_other_rows_on_each_pass_is_refused(sampler):
    with pytest.raises(ValueError, match=type(sampler).__name__):
        dataset_indices(lightnings(sampler, rank=0), is_sharded=True)


def test_a_distributed_sampler_of_the_first_rows_leaves_out_the_rest():
    loader = DataLoader(ROWS, 2, sampler=data.DistributedSampler(range(5), 2, 1))
    assert dataset_indices(loader, is_sharded=True) == [1, 3]
