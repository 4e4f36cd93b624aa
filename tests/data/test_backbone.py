import copy
import io
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support import (
    WAVE,
    assert_same_bits,
    automatic,
    both_neurons,
    rms,
    seeded,
    sine,
    stepped,
)
from torch_psdca import PSDCA, MeanFieldNet

X, Y = sine(96)


class Training:
    def __init__(self, scale="auto", seed=0, neuron=None, width=4, **options):
        torch.manual_seed(seed)
        self.backbone = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, width)
        )
        self.head = MeanFieldNet(width, num_particles=200, neuron=neuron, scale=scale)
        self.loader = DataLoader(TensorDataset(X, Y[:, None]), 32)
        self.adam = torch.optim.Adam(self.backbone.parameters(), 1e-2)
        options = {"loss": "squared", "seed": 0, "backbone": self.backbone} | options
        self.psdca = PSDCA(self.head, self.loader, **options)
        self.parts = [self.backbone, self.head, self.adam, self.psdca]

    def train(self, steps):
        for x, y in (list(self.loader) * steps)[:steps]:
            self.adam.zero_grad()
            nn.functional.mse_loss(self.head(self.backbone(x)), y).backward()
            self.adam.step()
            self.psdca.step()
        return self

    def predict(self, x):
        return self.head(copy.deepcopy(self.backbone).eval()(x))[:, 0]


@pytest.mark.parametrize("head", [{}, {"scale": 6.0}, {"neuron": "relu"}], ids=str)
def test_training_the_backbone_beats_leaving_it_frozen(head):
    x, y = sine(300, seed=1)
    frozen, trained = Training(width=2, **head), Training(width=2, **head).train(120)
    assert all(run.psdca.fit(progress=False).converged for run in (frozen, trained))
    # Over seeds the ratio is up to 0.58 on average, with a deviation of 0.04. This allows four.
    assert rms(trained.predict(x) - y) < 0.74 * rms(frozen.predict(x) - y)


def test_the_head_ends_at_the_optimum_for_the_present_features():
    backbone, model = nn.Linear(1, 1), WAVE.model()
    optimizer = WAVE.optimizer(model, backbone=backbone)
    for weight in (-0.5, 1.5):
        nn.init.constant_(backbone.weight, weight)
        present = replace(WAVE, x=backbone(WAVE.x).detach())
        error = present.error(model)
        assert error < optimizer.certify().prediction_error < 3 * error
        assert optimizer.fit(progress=False).converged
        assert present.error(model) < 0.01


def test_computing_the_inputs_leaves_no_trace():
    class Noisy(nn.Module):
        def forward(self, x):
            torch.rand(1)
            return x.relu_()

    backbone = nn.Sequential(Noisy(), nn.BatchNorm1d(3), nn.Dropout().eval(), nn.Linear(3, 4))
    head, x = MeanFieldNet(4, num_particles=50, scale="auto"), X.clone()
    state, generator = copy.deepcopy(backbone.state_dict()), torch.get_rng_state()
    optimizer = PSDCA(head, (x, Y), loss="squared", seed=0, backbone=backbone)
    optimizer.step(), optimizer.step(), optimizer.certify()
    assert_same_bits([backbone.state_dict(), torch.get_rng_state(), x], [state, generator, X])
    assert [layer.training for layer in backbone] == [True, True, False, True]
    assert all(parameter.grad is None for parameter in backbone.parameters())


@pytest.mark.parametrize("stop", [3, 9])
@pytest.mark.parametrize("order", [list, reversed])
def test_a_checkpoint_resumes_with_the_same_bits(stop, order):
    first, second, file = Training().train(stop), Training(seed=1), io.BytesIO()
    torch.save([part.state_dict() for part in first.parts], file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    for part, state in order(list(zip(second.parts, saved, strict=True))):
        part.load_state_dict(state)
    assert_same_bits(second.train(7).predict(X), first.train(7).predict(X))


def test_images_and_tokens_reach_the_backbone_as_they_are():
    tokens = torch.randint(5, (80, 2), generator=seeded())
    backbone, head = nn.Embedding(5, 3), MeanFieldNet(6, num_particles=200, scale="auto")
    labels = tokens[:, 0] > tokens[:, 1]
    PSDCA(head, (tokens, labels), loss="logistic", seed=0, backbone=backbone).fit(progress=False)
    assert ((head(backbone(tokens))[:, 0] > 0) == labels).float().mean() > 0.9


@pytest.mark.parametrize("neuron", [None, "relu"])
def test_a_backbone_that_cannot_change_gives_the_run_of_its_outputs(neuron):
    x = X.index_put((torch.tensor(5), torch.tensor(2)), torch.tensor(9999.0))
    plain, frozen = (
        automatic((x, Y), 1, 100, neuron, backbone=backbone) for backbone in (None, nn.Identity())
    )
    torch.testing.assert_close(stepped(*frozen, 2), stepped(*plain, 2), atol=1e-3, rtol=1e-3)


def test_an_outlier_does_not_shrink_a_trainable_backbones_other_outputs():
    x = X.index_put((torch.tensor(5), torch.tensor(2)), torch.tensor(9999.0))
    backbone = nn.Linear(3, 3)
    head, optimizer = automatic((x, Y), 1, 100, "relu", backbone=backbone)
    optimizer.fit(progress=False)
    assert rms(head(backbone(X))[:, 0] - Y) < 0.25 * Y.std()


def test_a_forgotten_backbone_is_named_once_and_refused_when_it_has_changed():
    layer, head = nn.Linear(3, 3), MeanFieldNet(3, num_particles=50, scale=3.0)
    optimizer = PSDCA(head, (X, Y), loss="squared")
    optimizer.step()
    head(X.clone().requires_grad_() * 2)  # A gradient for the inputs alone trains nothing.
    with pytest.warns(UserWarning, match="as backbone") as caught:
        head(layer(X)), head(layer(X))
    assert len(caught) == 1
    optimizer.step()
    head(layer(X)).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="as backbone"):
        optimizer.step()


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (lambda head: nn.Linear(3, 5), "in_features=4"),
        (lambda head: nn.Sequential(nn.Linear(3, 4), head), "only the layers before"),
        (lambda head: nn.Sequential(nn.Linear(3, 4), nn.Threshold(0, torch.nan)), "NaN"),
    ],
)
def test_a_backbone_that_does_not_fit_is_named(backbone, message):
    head = MeanFieldNet(4)
    with pytest.raises(ValueError, match=message):
        PSDCA(head, (X, Y), loss="squared", backbone=backbone(head))


def test_a_change_to_one_embedding_row_is_seen():
    tokens, backbone = torch.arange(600) // 2, nn.Embedding(300, 3)
    head, y = MeanFieldNet(3, num_particles=100, neuron="relu", scale=5.0), tokens.float().sin()
    optimizer = PSDCA(head, (tokens, y), loss="squared", seed=0, backbone=backbone)
    optimizer.step()
    backbone.weight.detach()[157] += 3
    optimizer.step()
    assert rms(optimizer.duals - (head(backbone(tokens))[:, 0] - y)) < 1e-3


@both_neurons
def test_outputs_that_differ_in_their_last_bit_are_no_change(neuron):
    class Jitter(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * (1 + 1e-7 * (self.calls % 3))

    _, optimizer = automatic((X, Y), neuron=neuron, backbone=Jitter(3, 3))
    assert optimizer.fit(max_epochs=150, progress=False).converged
