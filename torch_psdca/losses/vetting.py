"""Holds a user's loss against what the mathematics assumes, along lines through its predictions."""

import math
import warnings

import torch
from torch import Tensor

from torch_psdca.core.precision import LOSS_ROUNDING
from torch_psdca.losses.on_rows import RowLoss

UNBOUNDED = 8.0  # The range that is probed for a model with no bound.
NEAREST = (
    'The nearest losses that are smooth and convex are "huber" or SmoothL1Loss for real targets, '
    'and "smoothed_hinge", "logistic" or "cross_entropy" for labels'
)


def vet(loss: RowLoss, outputs: int, bound: float | None) -> None:
    """Raise or warn if a user's own loss is unfit for predictions within ±`bound`, if known."""
    bound = bound or UNBOUNDED
    by_autograd = loss.base.by_autograd
    lines = _Lines(loss, outputs)
    times = lines.grid(bound)
    values = lines.values(times)
    slopes = lines.slopes(times)
    if not (values + slopes).isfinite().all():
        if by_autograd:
            raise ValueError(
                f"the loss or its derivative is NaN or infinite for predictions within ±{bound:g}. "
                "It must take any real prediction, such as a logit or a log rate"
            )
        return  # An epoch says so, if it gets there.

    slope_rounding = LOSS_ROUNDING * (slopes[1:].abs() + slopes[:-1].abs()) + 1e-9
    if (slopes.diff(dim=0) < -slope_rounding).any():
        raise ValueError(f"the loss is not convex: its slope falls. {NEAREST}")

    # A convex function's chord lies between the slopes at its ends.
    widths = times.diff(dim=0)
    chords = values.diff(dim=0) / widths
    slack = slope_rounding + LOSS_ROUNDING * values[1:].abs() / widths
    if ((chords < slopes[:-1] - slack) | (chords > slopes[1:] + slack)).any():
        if not by_autograd:
            raise ValueError("the loss's methods disagree: derivative is not the slope of value")
        raise ValueError(
            "the loss is not smooth and convex: its value jumps or bends the wrong way, or "
            f"autograd cannot follow it. {NEAREST}"
        )

    if lines.has_kink(times, slopes):
        message = f"the loss is not smooth: its slope jumps. {NEAREST}"
        if by_autograd:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    if not by_autograd:
        _vet_conjugate(*lines.points(times))
        _vet_curvature(*lines.points(times))


def _vet_conjugate(loss: RowLoss, predictions: Tensor) -> None:
    values = loss.value(predictions)
    slopes = loss.derivative(predictions)
    projected = loss.project(slopes)
    if ((projected - slopes).abs() > LOSS_ROUNDING * (1 + slopes.abs())).any():
        raise ValueError("the loss's methods disagree: project moves a dual that derivative gave")
    products = (predictions * projected).sum(1)
    excess = (values + loss.conjugate(projected) - products).nan_to_num()
    is_wrong = excess.abs() > LOSS_ROUNDING * (1 + values.abs() + products.abs())
    if is_wrong.any():
        raise ValueError(
            "the loss's methods disagree: at g = derivative(f), conjugate(g) must be f·g − "
            f"value(f), but it is off by {float(excess[is_wrong][0]):.3g}"
        )


def _vet_curvature(loss: RowLoss, predictions: Tensor) -> None:
    """Of the first output, by a central difference."""
    length = 1e-3
    step = torch.zeros_like(predictions)
    step[:, 0] = length
    rise = loss.derivative(predictions + step) - loss.derivative(predictions - step)
    measured = rise[:, 0] / (2 * length)
    stated = loss.curvature(predictions)[:, 0]
    is_off = (measured - stated).abs() > 0.05 * measured.abs().max()
    if is_off.double().mean() > 0.05:  # A few points may straddle a jump of the curvature.
        warnings.warn(
            "the loss's methods disagree: curvature is not the slope of derivative. Training may "
            "be slow, and the certificate's prediction_error too small",
            stacklevel=2,
        )


class _Lines:
    """The loss along f = t·u, with one line for each of some rows. `times` are `[points, rows]`."""

    # More of either see a narrower fault.
    most_rows = 32
    grid_points = 65
    halvings = 24  # Of the interval that may hold a kink. A narrower bend counts as one.

    def __init__(self, loss: RowLoss, outputs: int) -> None:
        self.loss = loss[:: math.ceil(len(loss) / self.most_rows)]
        self.device = loss.targets.device
        places = torch.arange(len(self.loss) * outputs, dtype=torch.float64, device=self.device)
        directions = places.cos() if outputs > 1 else torch.ones_like(places)
        self.directions = directions.view(-1, outputs)

    def grid(self, bound: float) -> Tensor:
        # Ending short of 1 keeps the points off the round numbers where kinks tend to be.
        shares = torch.linspace(
            -1, 0.999, self.grid_points, dtype=torch.float64, device=self.device
        )
        return (bound * shares)[:, None].expand(-1, len(self.loss))

    def points(self, times: Tensor) -> tuple[RowLoss, Tensor]:
        """The loss and the predictions, with a row for each point on each line."""
        rows = torch.arange(len(self.loss), device=self.device).repeat(len(times))
        return self.loss[rows], (times[:, :, None] * self.directions).flatten(0, 1)

    def values(self, times: Tensor) -> Tensor:
        loss, predictions = self.points(times)
        return loss.value(predictions).view(times.shape)

    def slopes(self, times: Tensor) -> Tensor:
        loss, predictions = self.points(times)
        gradients = loss.derivative(predictions).view(*times.shape, -1)
        return (gradients * self.directions).sum(2)

    def has_kink(self, times: Tensor, slopes: Tensor) -> bool:
        """Halve the interval where the slope rises most unevenly. At a kink the rise remains."""
        rises = slopes.diff(dim=0)
        padded = torch.cat([rises[1:2], rises, rises[-2:-1]])
        neighbours = padded[:-2].maximum(padded[2:])
        first = (rises - neighbours).argmax(0, keepdim=True)
        low = times.gather(0, first)
        high = times.gather(0, first + 1)
        at_low = slopes.gather(0, first)
        at_high = slopes.gather(0, first + 1)
        first_rise = at_high - at_low
        for _ in range(self.halvings):
            middle = (low + high) / 2
            at_middle = self.slopes(middle)
            keeps_lower = at_middle - at_low > at_high - at_middle
            low = low.where(keeps_lower, middle)
            high = middle.where(keeps_lower, high)
            at_low = at_low.where(keeps_lower, at_middle)
            at_high = at_middle.where(keeps_lower, at_high)
        negligible = 0.05 * first_rise + LOSS_ROUNDING * (1 + at_high.abs())
        return bool((at_high - at_low > negligible).any())
