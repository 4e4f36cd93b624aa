"""Rows that stay on disk, draws of augmented rows, and the batches of text models."""

import resource

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.support import assert_same_bits, gaussian, rms, seeded, snapshot, stepped
from torch_psdca import PSDCA, MeanFieldNet

X = gaussian(3000, 20)
Y, LIMIT = X[:, 0].sin(), 1.2e6


class Rows(Dataset):
    def __init__(self, x, y, change=lambda row: row):
        self.x, self.y, self.change, self.reads = x, y, change, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.reads += 1
        return self.change(self.x[row]), self.y[row]


def start(data, scale=5.0, width=20, neuron="relu", **options):
    model = MeanFieldNet(width, num_particles=40, neuron=neuron, scale=scale)
    return model, PSDCA(model, data, loss="squared", seed=0, **options)


@pytest.fixture
def on_disk(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    return np.load(tmp_path / "x.npy", mmap_mode="r+")


def test_a_mapped_array_gives_the_step_of_rows_in_memory(on_disk):
    held, streamed = start((X, Y)), start((on_disk, Y), memory_limit=LIMIT)
    stepped(*held, 1), stepped(*streamed, 1)
    assert rms(streamed[0](X) - held[0](X)) < 0.01


def test_automatic_settings_come_from_some_of_its_rows(on_disk):
    model, optimizer = start((on_disk, Y), "auto", memory_limit=LIMIT)
    stepped(model, optimizer, 3)
    assert rms(model(X)[:, 0] - Y) < 0.2 * Y.std()


def test_an_array_that_changes_is_named_and_leaves_the_last_state(on_disk):
    run = start((on_disk, Y), memory_limit=LIMIT)
    before = stepped(*run, 1)
    on_disk[2000, 3] += 1
    with pytest.raises(RuntimeError, match=r"rows .* have changed"):
        run[1].step()
    assert_same_bits(snapshot(*run), before)
    on_disk[2000, 3] = X[2000, 3]
    run[1].step()


def test_a_dataset_is_read_again_only_under_a_limit_and_its_failure_is_named():
    held, streamed = Rows(X, Y), Rows(X, Y)
    start(held)[1].step()
    assert held.reads < 1.1 * len(X)
    run = start(streamed, memory_limit=LIMIT)
    before, streamed.x = snapshot(*run), X[:2900]
    with pytest.raises(RuntimeError, match=r"reading rows .* failed: IndexError"):
        run[1].step()
    assert_same_bits(snapshot(*run), before)


def test_draws_teach_an_invariance_and_follow_from_the_seed():
    x = gaussian(200, 2)
    x[:100, 0] = x[:100, 0].abs()
    mirrored = Rows(x[:100], x[:100, 0], lambda row: row * torch.randn(()).sign())
    first, second = (start(mirrored, width=2, draws=6) for _ in range(2))
    before = torch.get_rng_state()
    stepped(*first)
    second[1].load_state_dict(first[1].state_dict())
    assert_same_bits(stepped(*second), stepped(*first))
    assert torch.equal(torch.get_rng_state(), before)
    assert rms(first[0](x[100:])[:, 0] - x[100:, 0].abs()) < 0.15


class Jittered(Dataset):
    rows = None

    def __len__(self):
        return 100

    def __getitem__(self, row):
        return self.rows[row] + torch.randn(20) + np.random.rand(), Y[row]

    def open(self, worker=None):
        self.rows = X
        return self


def test_draws_resume_with_any_batch_size_memory_limit_and_workers():
    first = start(DataLoader(Jittered().open(), 10), draws=2)
    stepped(*first, 1)
    in_workers = Jittered()
    others = [
        start(DataLoader(Jittered().open(), 7), draws=2),
        start(Jittered().open(), draws=2, memory_limit=1.5e5),
        start(
            DataLoader(in_workers, 50, num_workers=1, worker_init_fn=in_workers.open),
            draws=2,
            memory_limit=1.5e5,
        ),
    ]
    for _, optimizer in others:
        optimizer.load_state_dict(first[1].state_dict())
        assert_same_bits(optimizer.duals, first[1].duals)


def test_more_draws_than_the_limit_are_refused_before_any_is_made():
    rows = Rows(X, Y)
    with pytest.raises(ValueError, match="draws=1,000,000,000 is more than the 10,000"):
        start(rows, draws=10**9)
    assert rows.reads == 0


@pytest.mark.parametrize("options", [{"draws": 2}, {"shard": "rows"}, {"memory_limit": LIMIT}])
def test_a_bounded_neuron_names_relu(options):
    with pytest.raises(ValueError, match='neuron="relu"'):
        start(Rows(X, Y), neuron="tanh", **options)


class MeanOfTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 6, padding_idx=0)

    def forward(self, input_ids, attention_mask=None):
        mask = input_ids > 0 if attention_mask is None else attention_mask
        return self.embedding(input_ids).sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.parametrize("key", [None, "labels", "label"])
def test_batches_padded_to_their_own_lengths_train_a_head(key):
    texts = [torch.randint(1, 12, (2 + row // 10,), generator=seeded(row)) for row in range(90)]

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        y = backbone(ids)[:, 0].detach()
        return {"input_ids": ids, "attention_mask": ids > 0, key: y} if key else (ids, y)

    backbone, head = MeanOfTokens(), MeanFieldNet(6, num_particles=200, neuron="relu", scale="auto")
    loader = DataLoader(texts, 16, shuffle=True, collate_fn=collate)
    optimizer = PSDCA(head, loader, loss="squared", seed=0, backbone=backbone)
    assert optimizer.fit(progress=False, validation=loader).history[-1].validation_loss < 0.01
    batch = collate(texts)
    mean, _ = optimizer.predictive()(batch if key else batch[0])
    assert rms(mean[:, 0] - batch[key or 1]) < 0.1 * batch[key or 1].std()


def test_a_worker_holds_no_file_open_for_each_batch():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        _, optimizer = start(DataLoader(Rows(X[:300], Y[:300]), 1, num_workers=1))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(optimizer.duals) == 300
