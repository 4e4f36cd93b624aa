import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import make_problem, seeded
from torch_psdca import MeanFieldNet
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.training_set import training_set
from torch_psdca.losses import resolve_loss

ROWS, OUTPUTS = 12, 3
F, REALS = 2 * torch.randn(2, ROWS, OUTPUTS, generator=seeded(), dtype=torch.float64)
LABELS, BY_CLASS = torch.arange(ROWS) % OUTPUTS, torch.tensor([0.5, 2.0, 0.0]).double()


def hinge(f, y):
    margins = f * y
    return torch.where(margins < 0, 0.5 - margins, (1 - margins).relu() ** 2 / 2).sum(1).mean()


# Each loss with its labels. A name comes with a second way to compute its mean.
CASES = {
    "squared": ("squared", REALS, lambda f, y: (f - y).square().sum(1).mean() / 2),
    "huber": ("huber", REALS, lambda f, y: OUTPUTS * functional.huber_loss(f, y)),
    "logistic": (
        "logistic",
        REALS.sign(),
        lambda f, y: OUTPUTS * functional.soft_margin_loss(f, y),
    ),
    "smoothed_hinge": ("smoothed_hinge", REALS.sign(), hinge),
    "cross_entropy": ("cross_entropy", LABELS, functional.cross_entropy),
    "probabilities": ("cross_entropy", REALS.softmax(1), functional.cross_entropy),
} | {
    name: (criterion, y, criterion)
    for name, (criterion, y) in {
        "MSE": (nn.MSELoss(), REALS),
        "MSE, sum": (nn.MSELoss(reduction="sum"), REALS),
        "Huber": (nn.HuberLoss(delta=0.7), REALS),
        "BCE": (nn.BCEWithLogitsLoss(), (REALS > 0).double()),
        "BCE, weights": (nn.BCEWithLogitsLoss(BY_CLASS, pos_weight=BY_CLASS + 1), REALS.sigmoid()),
        "CE": (nn.CrossEntropyLoss(), LABELS),
        "CE, ignored": (nn.CrossEntropyLoss(BY_CLASS), LABELS.masked_fill(F[:, 0] > 1, -100)),
        "CE, smoothed": (
            nn.CrossEntropyLoss(BY_CLASS, ignore_index=0, label_smoothing=0.2),
            LABELS,
        ),
        "CE, soft": (nn.CrossEntropyLoss(BY_CLASS, label_smoothing=0.1), REALS.softmax(1)),
        "CE, sum": (nn.CrossEntropyLoss(BY_CLASS, reduction="sum"), LABELS),
    }.items()
}
every_loss = pytest.mark.parametrize("name", CASES)


def prepared(choice, y, weights=None):
    model = MeanFieldNet(1, OUTPUTS, num_particles=1, dtype=torch.float64)
    return training_set(
        Blocks.held([y]), y.double().reshape(len(y), -1), model, choice, weights
    ).loss


@every_loss
def test_values_are_torchs_and_a_weight_counts_as_copies_of_its_row(name):
    choice, y, mean = CASES[name]
    loss = prepared(choice, y)
    torch.testing.assert_close(loss.value(F).mean(), mean(F, y))
    copies = torch.arange(ROWS) % 4
    loss = prepared(choice, y, copies)
    expected = mean(F.repeat_interleave(copies, 0), y.repeat_interleave(copies, 0))
    torch.testing.assert_close(loss.value(F[copies > 0]).mean(), expected)


@every_loss
def test_derivatives_match_autograd(name):
    loss = prepared(*CASES[name][:2])
    f = F.clone().requires_grad_()
    (first,) = torch.autograd.grad(loss.value(f).sum(), f, create_graph=True)
    second = torch.stack(
        [torch.autograd.grad(column.sum(), f, retain_graph=True)[0] for column in first.T], 1
    )
    torch.testing.assert_close(loss.derivative(F), first)
    torch.testing.assert_close(loss.curvature(F), second.diagonal(dim1=1, dim2=2))
    root, expected = loss.root(F), (second @ REALS[:, :, None])[:, :, 0]
    torch.testing.assert_close(root.times(root.transposed(REALS)), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(root.times(root.solve(first)), first)


@every_loss
def test_every_loss_has_its_conjugate_and_projects_onto_its_domain(name):
    """ℓ*(g) is the supremum of f·g − ℓ(f): it bounds that everywhere, and meets it at g = ℓ′(f)."""
    loss = prepared(*CASES[name][:2])
    g = loss.derivative(F)
    torch.testing.assert_close(loss.conjugate(g), (F * g).sum(1) - loss.value(F))
    torch.testing.assert_close(loss.project(g), g)
    torch.testing.assert_close(loss.project(0 * g), 0 * g)
    for f, outside in 3 * torch.randn(30, 2, ROWS, OUTPUTS, generator=seeded(1)).double():
        inside = loss.project(outside)
        assert ((outside - inside) * (g - inside)).sum(1).max() < 1e-9  # It is the nearest point.
        for duals in (g, inside):
            assert loss.conjugate(duals).isfinite().all()
            assert (loss.conjugate(duals) > (f * duals).sum(1) - loss.value(f) - 1e-9).all()


@pytest.mark.parametrize("name", ["squared", "huber", "logistic", "smoothed_hinge"])
def test_conjugate_is_the_supremum(name):
    loss, f, y = resolve_loss(name), F.reshape(-1, 1), REALS.sign().reshape(-1, 1)
    g = loss.derivative(f, y)
    grid = torch.linspace(-15, 15, 30001, dtype=torch.float64)[:, None, None]
    supremum = ((grid * g).sum(-1) - loss.value(grid, y)).amax(0)
    torch.testing.assert_close(loss.conjugate(g, y), supremum, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("choice", "y", "message"),
    [
        ("cross_entropy", LABELS + 1, "labels 0 to 2, but y has 3"),
        ("cross_entropy", LABELS / 2, "y has 0.5"),
        ("cross_entropy", REALS.sigmoid(), "row 0.*sum to 1"),
        ("cross_entropy", REALS[:, :2], "2 values a row"),
        ("smoothed_hinge", 2 * REALS.sign(), "y has -2, 2"),
        (nn.BCEWithLogitsLoss(), REALS.sign(), "from 0 to 1, but y has -1"),
        (nn.BCEWithLogitsLoss(torch.ones(OUTPUTS, 1)), REALS > 0, "sample_weight"),
        (nn.CrossEntropyLoss(-BY_CLASS), LABELS, "at least 0"),
        (nn.CrossEntropyLoss(), 0 * LABELS - 100, "ignores every row"),
        (nn.MSELoss(reduction="none"), REALS, "reduction"),
    ],
)
def test_what_a_loss_cannot_take_is_refused(choice, y, message):
    with pytest.raises(ValueError, match=message):
        prepared(choice, y)


def test_other_criteria_and_subclasses_are_refused():
    for criterion in (nn.NLLLoss(), type("Mine", (nn.MSELoss,), {})()):
        with pytest.raises(TypeError, match="CrossEntropyLoss"):
            prepared(criterion, REALS)


@pytest.mark.parametrize(
    ("margin", "s", "gap"),
    [(0, 0, math.log(2)), (0, 1, math.log(2)), (100, 0, 0), (100, 1, 100), (-100, 0, 100)],
)
@pytest.mark.parametrize("label", [-1.0, 1.0])
def test_logistic_gap_at_the_edge_of_the_domain(margin, s, gap, label):
    problem = make_problem(torch.zeros(1, 1), torch.tensor([label]), "logistic")
    value = problem.fenchel_gap(margin * problem.loss.targets, -s * problem.loss.targets)
    assert value >= 0
    assert float(value) == pytest.approx(gap, abs=1e-12)


def test_an_incomplete_loss_is_told_what_it_lacks():
    class Partial:
        value = derivative = curvature = print

    with pytest.raises(TypeError, match="conjugate, project"):
        resolve_loss(Partial())


@pytest.mark.parametrize("name", ["huber", "smoothed_hinge", "Huber"])
def test_a_step_from_a_flat_stretch_takes_the_secant_to_the_duals(name):
    """So the curvature turns the dual's gradient, f less the duals' own point, into ℓ′(f) − g."""
    loss = prepared(*CASES[name][:2])
    inside = loss.targets * (1 - 0.3 * REALS.sigmoid() / loss.targets.abs())
    duals = loss.derivative(inside)
    assert (loss.curvature(F) == 0).any()
    product = loss.root(F, duals).squared(F - inside)
    torch.testing.assert_close(product, loss.derivative(F) - duals)


SECANTS = {name: case[:2] for name, case in CASES.items() if not name.startswith("CE, ")} | {
    "poisson": (nn.PoissonNLLLoss(), REALS.abs().round()),
    "function": (lambda f, y: (f - y).cosh().log(), REALS),
}


@pytest.mark.parametrize("name", SECANTS)
def test_a_newton_step_starts_along_the_gradient_of_the_dual(name):
    """That gradient is f less the duals' own point, and the step aims at ℓ′(f) − g."""
    loss = prepared(*SECANTS[name])
    point = loss.targets - loss.targets.sign() * REALS.sigmoid() / 2  # Every loss is curved there.
    duals = loss.derivative(point)
    product = loss.root(F, duals).squared(F - point)
    torch.testing.assert_close(product, loss.derivative(F) - duals, atol=1e-5, rtol=0)


def test_a_loss_in_other_units_keeps_its_secant():
    centre, spread = torch.tensor([3.0, -1, 0]).double(), torch.tensor([0.5, 2, 4]).double()
    loss, point = resolve_loss("huber").in_units(centre, spread), F / 3
    targets = centre + spread * point + REALS.tanh()
    duals = loss.derivative(point, targets)
    product = loss.secant(F, targets, duals) * (F - point)
    torch.testing.assert_close(product, loss.derivative(F, targets) - duals)
