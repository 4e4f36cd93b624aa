"""The mini-batch phase on every kind of problem, dull ones too."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests.batches.runs import NEW_X, NOISE, ROWS, X, Y, error, noisy, start, stopped, truth
from tests.data.test_streams import Rows
from tests.devices import second_device
from tests.support import Cosine, gaussian, phase, rms, seeded
from torch_psdca import PSDCA, MeanFieldNet, Readout


def logits(x):
    return 2 * torch.stack([truth(x), x[:, 2], -x[:, 0]], 1)


CLASSES = torch.multinomial(logits(X).softmax(1), 1, generator=seeded())[:, 0]
WEIGHTS = 0.2 + torch.rand(ROWS, generator=seeded())
LOSSES = {
    "squared": (torch.stack([Y, X[:, 2] + Y], 1), lambda f, y: (f - y).square().sum(1) / 2),
    "huber": (Y[:, None], lambda f, y: functional.huber_loss(f, y, reduction="none")[:, 0]),
    "logistic": (2.0 * (CLASSES[:, None] == 0) - 1, lambda f, y: functional.softplus(-f * y)[:, 0]),
    "cross_entropy": (CLASSES, lambda f, y: functional.cross_entropy(f, y, reduction="none")),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_the_last_solve_is_exact_on_all_weighted_rows(loss):
    """By autograd, a Newton step on the output weights has nothing left to gain."""
    y, by_row = LOSSES[loss]
    outputs = 3 if y.dim() == 1 else y.shape[1]
    model, optimizer = stopped((X, y), outputs, loss=loss, sample_weight=WEIGHTS)
    run = optimizer._run
    maps = model.standardisation
    hidden_weights, output_weights, intercepts = run.state.positions.double().split(
        [4, outputs, outputs], 1
    )
    inputs = functional.pad(maps.inputs(X), (0, 1), value=1.0) @ run.basis
    features = model.scale * (inputs.double() @ hidden_weights.T).relu() / len(hidden_weights)
    predictions = features @ output_weights + intercepts[0]
    torch.testing.assert_close(maps.outputs(predictions).float(), model(X), atol=1e-3, rtol=0)
    targets = maps.targets(y).double() if loss in ("squared", "huber") else y
    lambda1, lambda2 = (optimizer.param_groups[0][name] for name in ("lambda1", "lambda2"))

    def nats(flat):
        weights = flat.view_as(output_weights)
        losses = by_row(features @ weights + intercepts[0], targets)
        penalty = lambda1 * weights.square().sum() / len(weights)
        return ((losses * WEIGHTS).sum() / WEIGHTS.sum() + penalty) / lambda2

    slope = torch.func.grad(nats)(output_weights.flatten())
    hessian = torch.func.jacrev(torch.func.grad(nats))(output_weights.flatten())
    assert slope @ torch.linalg.solve(hessian, slope) / 2 < 0.1


def test_classes_get_their_true_probabilities():
    model, _ = stopped((X, CLASSES), 3, loss=nn.CrossEntropyLoss())
    assert rms(model(NEW_X).softmax(1) - logits(NEW_X).softmax(1)) < 0.04


def test_a_hinge_finds_the_sides():
    model, _ = stopped((X, Y > 0.8), loss="smoothed_hinge")
    assert ((model(NEW_X)[:, 0] > 0) == (truth(NEW_X) > 0.8)).double().mean() > 0.96


def test_a_loss_of_the_users_finds_an_expectile():
    model, _ = stopped(loss=lambda f, y: torch.where(f < y, 0.9, 0.1) * (f - y) ** 2)
    expectile = 0.8616  # Of a standard Gaussian, at 0.9.
    assert rms(model(NEW_X)[:, 0] - truth(NEW_X) - expectile * NOISE) < NOISE / 3


def test_weights_decide_between_rows_that_disagree():
    is_raised = torch.arange(ROWS) % 2
    model, _ = stopped((X, Y + is_raised), sample_weight=1 + 2 * is_raised)
    shift = (model(NEW_X)[:, 0] - truth(NEW_X)).mean()
    assert float(shift.detach()) == pytest.approx(0.75, abs=4 * 0.6 / math.sqrt(ROWS))


def test_a_readout_of_any_neuron_trains():
    assert error(stopped(neuron=Readout(Cosine()))[0]) < NOISE / 2


def test_a_warm_start_follows_new_rows():
    model, _ = stopped()
    x, y = noisy(seed=2)
    _, optimizer = start((x, y + 0.2 * x[:, 2]), model=model, warm_start=True)
    assert optimizer._run.starts_warm
    assert optimizer.fit(progress=False).reason == "held_out"
    assert rms(model(NEW_X)[:, 0] - truth(NEW_X) - 0.2 * NEW_X[:, 2]) < NOISE / 4


def test_a_head_follows_its_backbone_through_a_loop():
    backbone = nn.Linear(3, 4)
    loader = DataLoader(TensorDataset(X, Y), 1000)
    head, optimizer = start(loader, width=4, backbone=backbone)
    adam = torch.optim.Adam(backbone.parameters(), 0.01)
    first_weights = backbone.weight.detach().clone()
    for _ in range(3):
        for x, y in loader:
            adam.zero_grad()
            functional.mse_loss(head(backbone(x))[:, 0], y).backward()
            adam.step()
            optimizer.step()
    assert phase(optimizer) == "batches"
    assert not torch.equal(backbone.weight, first_weights)
    assert optimizer.fit(progress=False).reason == "held_out"
    assert error(nn.Sequential(backbone, head)) < NOISE / 3


def test_a_rows_draws_are_held_out_together():
    """The targets are noise, so a model that had seen a row's other draws would seem to gain."""
    x = gaussian(1000, 20)
    jittered = Rows(x, gaussian(1000, 1, seed=1), lambda row: row + 0.01 * torch.randn(20))
    _, optimizer = stopped(jittered, width=20, draws=5)
    by_draw = optimizer._problem().split.is_held_out.view(5, -1)
    assert by_draw.any()
    assert (by_draw == by_draw[0]).all()


def test_very_many_copies_of_few_rows_still_have_some_held_out():
    _, optimizer = start((X[:60].repeat(12_000, 1), Y[:60].repeat(12_000)))
    by_copy = optimizer._problem().split.is_held_out.view(-1, 60)
    assert 5 < by_copy[0].sum() < 20
    assert (by_copy == by_copy[0]).all()


def test_sorted_rows_on_disk_train_as_well_as_those_in_memory(tmp_path):
    order = X[:, 0].argsort()
    copies = 7  # Of each column, so that the rows do not fit under the limit.
    np.save(tmp_path / "x.npy", X[order].repeat(1, copies).numpy())
    on_disk = np.load(tmp_path / "x.npy", mmap_mode="r")
    model, optimizer = stopped((on_disk, Y[order]), width=3 * copies, memory_limit=1.2e6)
    assert len(optimizer._problem().hidden.parts.lengths) > 1
    assert error(lambda x: model(x.repeat(1, copies))) < NOISE / 3


def test_a_path_goes_on_from_a_stop():
    model, optimizer = stopped()
    path = optimizer.fit_path(noisy(500, seed=3), factors=[1000, 1], progress=False)
    assert path.best == path.points[1]
    assert error(model) < NOISE / 3


def test_on_another_device(tmp_path):
    with second_device() as mode:
        _, optimizer = start((X, CLASSES), 3, loss="cross_entropy", device=mode.device)
        result = optimizer.fit(progress=False, checkpoint=tmp_path / "run.pt", iterate="random")
        probabilities, _ = optimizer.predictive()(NEW_X.to(mode.device))
        assert result.reason == "held_out"
        assert rms(probabilities.cpu() - logits(NEW_X).softmax(1)) < 0.04


def with_defaults(x, y, loss="squared"):
    model = MeanFieldNet(x.shape[1], neuron="relu", scale="auto")
    assert PSDCA(model, (x, y), loss=loss, seed=0).fit(progress=False).reason == "held_out"
    return model


def test_pure_noise_gives_a_constant():
    assert rms(with_defaults(X, gaussian(ROWS, 1, seed=5))(NEW_X)) < 4 / math.sqrt(ROWS)


def test_a_line_in_every_one_of_many_directions_is_hardly_worse_than_least_squares():
    x, new_x = gaussian(2 * ROWS, 300).split(ROWS)
    slopes = gaussian(300, 1, seed=1) / math.sqrt(300)
    y = x @ slopes + 0.5 * gaussian(ROWS, 1, seed=2)
    linear = new_x @ torch.linalg.lstsq(x, y).solution
    own, least = (rms(f - new_x @ slopes) for f in (with_defaults(x, y)(new_x), linear))
    assert math.hypot(own, 0.5) < 1.05 * math.hypot(least, 0.5)


@pytest.mark.parametrize("seed", [0, 1])
def test_separable_classes_do_not_upset_the_last_solve(seed):
    x = gaussian(4 * ROWS, 3, seed)
    model = with_defaults(x, x[:, 0] + x[:, 1] > 0, "logistic")
    sides = (NEW_X[:, 0] + NEW_X[:, 1]).sign()
    assert functional.softplus(-model(NEW_X)[:, 0] * sides).mean() < 0.01
