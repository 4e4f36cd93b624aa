"""A loss from a plain function. Autograd gives its derivatives, and a solve gives its conjugate."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.losses.base import Loss
from torch_psdca.losses.hessian import DenseRoot, Root


class Expansion(NamedTuple):
    """ℓ, ℓ′, and the Hessian: `[n, K, K]` if the loss is coupled, and else its diagonal."""

    values: Tensor
    slopes: Tensor
    hessians: Tensor

    def where(self, rows: Tensor, other: "Expansion") -> "Expansion":
        """This in the `rows` of a mask, and the other one in the rest."""
        pairs = zip(self, other, strict=True)
        return Expansion(
            *(own.where(rows.view(-1, *[1] * (own.ndim - 1)), old) for own, old in pairs)
        )


class _Projection(NamedTuple):
    """Projected `duals` for these `targets`, and the `point` at which they are the slopes."""

    duals: Tensor
    targets: Tensor
    point: Tensor


@dataclass(frozen=True)
class Function(Loss):
    """`function` gives a value for each row, or for each entry."""

    function: Callable[[Tensor, Tensor], Tensor]
    coupled: bool = False
    # A projection is followed by its conjugate, which needs the same solve.
    _last: list[_Projection] = field(default_factory=list, compare=False, repr=False)

    name = "function"
    users = True
    by_autograd = True

    # The solve for the point at which a dual is the slope.
    most_steps = 80  # Enough for a slope that nears its limit by a constant factor in each.
    solved = 1e-11  # It ends once the slope is this near the dual, relative to that.
    outside = 1e-8  # A dual that no slope comes this near is outside the conjugate's domain.
    growth = 4.0  # The factor by which the trust radius, which starts at 1, grows or shrinks.
    farthest = 1e4  # The radius exceeds the point's size by this at most.

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        values = self.function(predictions, targets)
        shapes = predictions.shape[:1], (len(predictions), 1), predictions.shape
        if not isinstance(values, Tensor) or values.shape not in shapes:
            found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"the loss must return a value for each row or each entry of "
                f'{list(predictions.shape)}, but returned {found}. Use reduction="none"'
            )
        return values.reshape(len(predictions), -1).sum(1).to(predictions.dtype)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = predictions.detach().requires_grad_()
            return _gradient(self.value(leaf, targets), leaf)

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        hessians = self.expansion(predictions, targets).hessians
        return (hessians.diagonal(dim1=1, dim2=2) if self.coupled else hessians).clamp(min=0)

    def root(
        self, predictions: Tensor, targets: Tensor, factors: Tensor | float, duals: Tensor | None
    ) -> Root:
        hessians = self.expansion(predictions, targets).hessians
        return DenseRoot((factors * hessians.flatten(1)).view_as(hessians))

    def in_units(self, centre: Tensor, spread: Tensor) -> "Function":
        """The conjugate's solve then starts from the centre, with steps of the right size."""
        return Function(partial(_in_units, self.function, centre, spread), self.coupled)

    def expansion(self, predictions: Tensor, targets: Tensor) -> Expansion:
        with torch.enable_grad():
            leaf = predictions.detach().requires_grad_()
            values = self.value(leaf, targets)
            slopes = _gradient(values, leaf, create_graph=True)
            if self.coupled:
                hessians = torch.stack([_gradient(part, leaf) for part in slopes.unbind(1)], 1)
            else:
                hessians = _gradient(slopes, leaf)
        # A stable formula can give 0·∞ far out, where the loss is flat.
        return Expansion(values.detach(), slopes.detach(), hessians.nan_to_num(0))

    def inverse_derivative(self, duals: Tensor, targets: Tensor) -> Tensor:
        known = [last for last in self._last if last.duals is duals and last.targets is targets]
        return known[0].point if known else self._solve(duals, targets)[0]

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        point = self.inverse_derivative(duals, targets)
        return (point * duals).sum(1) - self.value(point, targets)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        """A dual that is no slope of the loss gives way to the slope that its solve ends at."""
        point, slopes = self._solve(duals, targets)
        is_missed = (slopes - duals).abs() > self.outside * (1 + duals.abs())
        projected = slopes.where(is_missed.any(1, keepdim=True), duals)
        self._last[:] = [_Projection(duals=projected, targets=targets, point=point)]
        return projected

    def _solve(self, duals: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The f that maximises f·g − ℓ(f), and ℓ′ there, by Newton steps in a trust region."""
        rounding = 1e-14
        point = torch.zeros_like(duals)
        radius = duals.new_ones(len(duals), 1)
        here = self.expansion(point, targets)
        for _ in range(self.most_steps):
            residual = duals - here.slopes
            size = torch.linalg.vector_norm(residual, dim=1, keepdim=True)
            goes_on = (size > self.solved * (1 + _largest(duals))) & (radius > self.solved)
            # Far out and still at the widest radius, a row has no maximiser.
            goes_on &= _largest(point) < 2 * self.farthest + _largest(targets)
            if not goes_on.any():
                break
            step = self._damped_step(here.hessians, residual, (size / radius).clamp(min=rounding))
            there = self.expansion(point + step, targets)
            gain = (step * duals).sum(1) - there.values + here.values
            is_no_worse = gain > -rounding * (1 + here.values.abs())
            is_taken = goes_on & (is_no_worse & there.slopes.isfinite().all(1))[:, None]
            point = (point + step).where(is_taken, point)
            here = there.where(is_taken, here)
            length = torch.linalg.vector_norm(step, dim=1, keepdim=True).nan_to_num(1)
            wider = (self.growth * radius).minimum(_largest(point) + self.farthest)
            narrower = length.minimum(radius) / self.growth
            radius = wider.where(is_taken, narrower)
        return point, here.slopes

    def _damped_step(self, hessians: Tensor, residual: Tensor, damping: Tensor) -> Tensor:
        if not self.coupled:
            return residual / (hessians.clamp(min=0) + damping)
        system = hessians + torch.diag_embed(damping.expand_as(residual))
        step: Tensor = torch.linalg.solve_ex(system, residual).result
        return step


def _in_units(
    function: Callable[[Tensor, Tensor], Tensor],
    centre: Tensor,
    spread: Tensor,
    predictions: Tensor,
    targets: Tensor,
) -> Tensor:
    spread = spread.to(predictions)
    values = function(centre.to(spread) + spread * predictions, targets)
    is_by_entry = values.shape == predictions.shape
    return values / (spread.square() if is_by_entry else spread.square().mean())


def _largest(values: Tensor) -> Tensor:
    return values.abs().amax(1, keepdim=True)


def _gradient(values: Tensor, leaf: Tensor, create_graph: bool = False) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(leaf)
    return torch.autograd.grad(
        values.sum(), leaf, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


def from_function(function: Callable[[Tensor, Tensor], Tensor], targets: Tensor) -> Function:
    """Finds out on some rows whether the outputs are coupled."""
    rows = targets[:: max(1, len(targets) // 64)]
    if rows.shape[1] == 1:
        return Function(function)
    # Points near zero, near the targets and further out, which need no random numbers.
    waves = torch.arange(rows.numel(), dtype=rows.dtype, device=rows.device).sin().view(rows.shape)
    points = torch.cat([waves, rows + waves / 8, 4 * waves])
    hessians = Function(function, coupled=True).expansion(points, rows.repeat(3, 1)).hessians
    return Function(function, coupled=bool(hessians.triu(1).any()))
