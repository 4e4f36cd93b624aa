"""Losses that are plain functions, and the checks on a user's own loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import SIDES, WAVE, build, rms, seeded, sine, stepped
from torch_psdca import MeanFieldNet
from torch_psdca.losses import resolve_loss
from torch_psdca.losses.function import from_function
from torch_psdca.losses.regression import Squared

WRITTEN = {
    "squared": lambda f, y: (f - y) ** 2 / 2,
    "huber": lambda f, y: F.huber_loss(f, y, reduction="none"),
    "logistic": lambda f, y: F.softplus(-y * f).sum(1),
    "smoothed_hinge": lambda f, y: F.huber_loss((1 - y * f).relu(), 0 * f, reduction="none"),
    "cross_entropy": lambda f, y: F.cross_entropy(f, y, reduction="none"),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_built_in_loss_written_as_a_function_has_its_closed_forms(name):
    f, y, far = 2 * torch.randn(3, 50, 3, generator=seeded(), dtype=torch.float64)
    y = {"cross_entropy": y.softmax(1), "logistic": y.sign(), "smoothed_hinge": y.sign()}.get(
        name, y
    )
    known, written = resolve_loss(name), from_function(WRITTEN[name], y)
    for method in ("value", "derivative", "curvature"):
        torch.testing.assert_close(getattr(written, method)(f, y), getattr(known, method)(f, y))
    duals = known.derivative(f, y)
    torch.testing.assert_close(written.conjugate(duals, y), known.conjugate(duals, y))
    projected = written.project(far, y)
    torch.testing.assert_close(known.project(projected, y), projected, atol=1e-6, rtol=0)
    expected = known.conjugate(known.project(projected, y), y)
    torch.testing.assert_close(written.conjugate(projected, y), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("update", ["newton", "coordinate"])
@pytest.mark.parametrize("small", [WAVE, SIDES], ids=["squared", "logistic"])
def test_it_reaches_the_same_optimum(small, update):
    model = small.model()
    optimizer = small.optimizer(model, loss=WRITTEN[small.loss], dual_update=update)
    assert optimizer.fit(progress=False).converged
    assert small.error(model) < min(0.01, optimizer.certify().prediction_error)


def test_a_stiff_fit_agrees_with_the_built_in_loss():
    x, y = sine(200)
    models = [MeanFieldNet(3, num_particles=200, scale=20.0) for _ in "ab"]
    for model, loss in zip(models, ["huber", WRITTEN["huber"]], strict=True):
        assert build((x, y), model=model, loss=loss)[1].fit(progress=False).converged
    assert rms(models[0](x) - models[1](x)) < 0.03


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda f, y: (f - y).abs(), "not smooth.*huber"),
        (lambda f, y: torch.maximum(0.9 * (y - f), 0.1 * (f - y)), "not smooth.*huber"),
        (lambda f, y: (f - y) ** 2 + 0.05 * (f - y).abs(), "not smooth.*huber"),
        (lambda f, y: (1 - y * f).relu(), "not smooth.*smoothed_hinge"),
        (lambda f, y: (f - y).square().log1p(), "not convex.*huber"),
        (lambda f, y: (-y * f).sigmoid(), "not convex.*logistic"),
        (lambda f, y: (y * f < 0).double(), "not smooth"),
        (lambda f, y: F.mse_loss(f, y), 'reduction="none"'),
        (lambda f, y: f - y * f.log(), "NaN or infinite"),
        (nn.L1Loss(), "SmoothL1Loss"),
        (nn.SmoothL1Loss(beta=0), "not smooth"),
        (nn.PoissonNLLLoss(log_input=False), "log_input=True"),
    ],
)
def test_an_unfit_loss_names_the_nearest_that_is_fit(loss, message):
    with pytest.raises(ValueError, match=message):
        build((SIDES.x, SIDES.y), model=MeanFieldNet(1, scale=3.0), loss=loss)


def broken(method, change):
    def changed(self, first, y):
        return change(getattr(Squared, method)(self, first, y), first)

    return type("Own", (Squared,), {method: changed})()


@pytest.mark.parametrize(
    "loss",
    [
        broken("conjugate", lambda result, g: result - 1),
        broken("conjugate", lambda result, g: result + 0.01 * g.square().sum(1)),
        broken("derivative", lambda result, f: 2 * result),
        broken("project", lambda result, g: result.clamp(-0.1, 0.1)),
    ],
)
def test_methods_that_disagree_are_refused(loss):
    with pytest.raises(ValueError, match="methods disagree"):
        build(loss=loss)


def test_a_negative_gap_that_appears_later_is_not_clamped_away():
    faults = []
    model, optimizer = build(loss=broken("conjugate", lambda result, g: result - len(faults)))
    stepped(model, optimizer)
    faults.append(1)
    with pytest.raises(RuntimeError, match="none can be negative"):
        optimizer.step()


def test_a_wrong_curvature_gets_a_warning():
    with pytest.warns(UserWarning, match="curvature is not the slope"):
        build(loss=broken("curvature", lambda result, f: 3 * result))
