"""Holds a user's loss against what the mathematics assumes, along lines through its predictions."""

import math
import warnings

import torch
from torch import Tensor

from torch_psdca.losses.on_rows import RowLoss

ROWS, POINTS = 32, 65  # More see a narrower fault.
UNBOUNDED = 8.0  # The range that is probed for a model with no bound.
HALVINGS = 24  # Of the interval that may hold a kink. A bend narrower than that counts as one.
ROUNDING = 1e-5  # Relative. It leaves room for a loss that computes in float32.
NEAREST = (
    'The nearest losses that are smooth and convex are "huber" or SmoothL1Loss for real targets, '
    'and "smoothed_hinge", "logistic" or "cross_entropy" for labels'
)


def vet(loss: RowLoss, outputs: int, scale: float | None) -> None:
    """Raise or warn if a user's own loss is unfit for predictions within ±`scale`, if known."""
    scale = scale or UNBOUNDED
    by_autograd = loss.base.by_autograd
    lines = _Lines(loss[:: math.ceil(len(loss) / ROWS)], outputs)
    # The offset keeps the points off the round numbers where kinks tend to be.
    times = scale * torch.linspace(-1, 0.999, POINTS, dtype=torch.float64, device=lines.device)
    times = times[:, None].expand(-1, len(lines.loss))
    values, slopes = lines.values(times), lines.slopes(times)
    if not (values + slopes).isfinite().all():
        if by_autograd:
            raise ValueError(
                f"the loss or its derivative is NaN or infinite for predictions within ±{scale:g}. "
                "It must take any real prediction, such as a logit or a log rate"
            )
        return  # An epoch says so, if it gets there.
    width, slack = times.diff(dim=0), ROUNDING * (slopes[1:].abs() + slopes[:-1].abs()) + 1e-9
    if (slopes.diff(dim=0) < -slack).any():
        raise ValueError(f"the loss is not convex: its slope falls. {NEAREST}")
    chords, slack = values.diff(dim=0) / width, slack + ROUNDING * values[1:].abs() / width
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
        _vet_methods(*lines.points(times))


def _vet_methods(loss: RowLoss, predictions: Tensor) -> None:
    values, slopes = loss.value(predictions), loss.derivative(predictions)
    projected = loss.project(slopes)
    if ((projected - slopes).abs() > ROUNDING * (1 + slopes.abs())).any():
        raise ValueError("the loss's methods disagree: project moves a dual that derivative gave")
    products = (predictions * projected).sum(1)
    excess = (values + loss.conjugate(projected) - products).nan_to_num()
    if (wrong := excess.abs() > ROUNDING * (1 + values.abs() + products.abs())).any():
        raise ValueError(
            "the loss's methods disagree: at g = derivative(f), conjugate(g) must be f·g − "
            f"value(f), but it is off by {float(excess[wrong][0]):.3g}"
        )
    step = torch.zeros_like(predictions)
    step[:, 0] = 1e-3
    above, below = (loss.derivative(predictions + side) for side in (step, -step))
    measured, stated = (above - below)[:, 0] / 2e-3, loss.curvature(predictions)[:, 0]
    # A few points may straddle a jump of the curvature.
    if ((measured - stated).abs() > 0.05 * measured.abs().max()).double().mean() > 0.05:
        warnings.warn(
            "the loss's methods disagree: curvature is not the slope of derivative. Training may "
            "be slow, and the certificate's prediction_error too small",
            stacklevel=2,
        )


class _Lines:
    """The loss along f = t·u, with one line for each row. `times` are `[points, rows]`."""

    def __init__(self, loss: RowLoss, outputs: int) -> None:
        self.loss, self.device = loss, loss.targets.device
        places = torch.arange(len(loss) * outputs, dtype=torch.float64, device=self.device)
        self.directions = (places * (outputs > 1)).cos().view(-1, outputs)

    def points(self, times: Tensor) -> tuple[RowLoss, Tensor]:
        rows = torch.arange(len(self.loss), device=self.device).repeat(len(times))
        return self.loss[rows], (times[:, :, None] * self.directions).flatten(0, 1)

    def values(self, times: Tensor) -> Tensor:
        return RowLoss.value(*self.points(times)).view(times.shape)

    def slopes(self, times: Tensor) -> Tensor:
        slopes = RowLoss.derivative(*self.points(times)).view(*times.shape, -1)
        return (slopes * self.directions).sum(2)

    def has_kink(self, times: Tensor, slopes: Tensor) -> bool:
        """Halve the interval where the slope rises most unevenly. At a kink the rise remains."""
        rises = slopes.diff(dim=0)
        padded = torch.cat([rises[1:2], rises, rises[-2:-1]])
        first = (rises - padded[:-2].maximum(padded[2:])).argmax(0, keepdim=True)
        (low, below), (high, above) = (
            (times.gather(0, i), slopes.gather(0, i)) for i in (first, first + 1)
        )
        whole = above - below
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            there = self.slopes(middle)
            left = there - below > above - there
            low, below = low.where(left, middle), below.where(left, there)
            high, above = middle.where(left, high), there.where(left, above)
        return bool((above - below > 0.05 * whole + ROUNDING * (1 + above.abs())).any())
