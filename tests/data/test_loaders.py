import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from tests.support import assert_same_bits, build, sample, seeded, snapshot, stepped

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


def from_dicts(rows):
    return torch.stack([row["x"] for row in rows]), torch.stack([row["y"] for row in rows])


DICTS = Rows(lambda i: {"x": X[i], "y": Y[i]})
EVERY = list(range(24))
SOURCES = {
    "dataset": (ROWS, EVERY),
    "numpy rows with an index": (Rows(lambda i: (X[i].numpy(), float(Y[i]), i)), EVERY),
    "list of rows": (list(ROWS), EVERY),
    "subset": (data.Subset(ROWS, SOME), SOME),
    "short last batch": (DataLoader(ROWS, 7), EVERY),
    "shuffled": (DataLoader(ROWS, 7, shuffle=True, drop_last=True), EVERY),
    "tail never yielded": (DataLoader(ROWS, 7, drop_last=True), EVERY[:21]),
    "subset sampler": (DataLoader(ROWS, 2, sampler=data.SubsetRandomSampler(SOME)), sorted(SOME)),
    "tensor sampler": (DataLoader(ROWS, 2, sampler=torch.tensor(SOME)), sorted(SOME)),
    "batch sampler": (DataLoader(ROWS, batch_sampler=[SOME[:2], SOME[2:]]), sorted(SOME)),
    "collate_fn": (DataLoader(DICTS, 5, collate_fn=from_dicts), EVERY),
    "workers": (DataLoader(ROWS, 12, num_workers=1), EVERY),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_pass_is_one_epoch_on_the_rows_that_are_yielded(name):
    source, rows = SOURCES[name]
    steps = len(source) if isinstance(source, DataLoader) else 1
    with pytest.warns(UserWarning, match="ignores the third") if "index" in name else nullcontext():
        run = build(source)
    assert_same_bits(stepped(*run, 3 * steps), stepped(*build((X[rows], Y[rows])), 3))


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
        (DICTS, "collate_fn"),
        (data.Subset(ROWS, []), "no rows"),
        (Rows(lambda i: (X[i, : 1 + i % 2], Y[i])), "differ in width"),
        (Rows(lambda i: (X[i] / (i - 5), Y[i])), "row 5"),
    ],
)
def test_what_cannot_be_read_is_named(source, message):
    with pytest.raises(ValueError, match=message):
        build(source)
