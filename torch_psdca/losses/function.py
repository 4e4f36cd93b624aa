"""A loss from a plain function. Autograd gives its derivatives, and a solve gives its conjugate."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from torch_psdca.losses.base import Loss
from torch_psdca.losses.hessian import DenseRoot, Root

SOLVE_STEPS = 80  # Enough for a slope that nears its limit by a constant factor in each.
SOLVED = 1e-11  # Of a slope, relative to the dual.
OUTSIDE = 1e-8  # Likewise. A dual that no slope comes this near is outside the conjugate's domain.
GROWTH, FARTHEST = 4.0, 1e4  # Of the trust radius, which starts at 1.


@dataclass(frozen=True)
class Function(Loss):
    """`function` gives a value for each row, or for each entry."""

    name, users, by_autograd = "function", True, True
    function: Callable[[Tensor, Tensor], Tensor]
    coupled: bool = False
    # A projection is followed by its conjugate, which needs the same solve.
    _projected: list[Tensor] = field(default_factory=list, compare=False, repr=False)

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
        second = self.expansion(predictions, targets)[2]
        return (second.diagonal(dim1=1, dim2=2) if self.coupled else second).clamp(min=0)

    def root(
        self, predictions: Tensor, targets: Tensor, factors: Tensor | float, duals: Tensor | None
    ) -> Root:
        hessians = self.expansion(predictions, targets)[2]
        return DenseRoot((factors * hessians.flatten(1)).view_as(hessians))

    def in_units(self, centre: Tensor, spread: Tensor) -> "Function":
        """The conjugate's solve then starts from the centre, with steps of the right size."""
        return Function(partial(_in_units, self.function, centre, spread), self.coupled)

    def expansion(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """ℓ, ℓ′, and the Hessian: `[n, K, K]` if it is coupled, and else its diagonal."""
        with torch.enable_grad():
            leaf = predictions.detach().requires_grad_()
            values = self.value(leaf, targets)
            slopes = _gradient(values, leaf, again=True)
            if self.coupled:
                second = torch.stack([_gradient(part, leaf) for part in slopes.unbind(1)], 1)
            else:
                second = _gradient(slopes, leaf)
        # A stable formula can give 0·∞ far out, where the loss is flat.
        return values.detach(), slopes.detach(), second.nan_to_num(0)

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        known = self._projected
        reused = known and known[0] is duals and known[1] is targets
        point = known[2] if reused else self._solve(duals, targets)[0]
        return (point * duals).sum(1) - self.value(point, targets)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        """A dual that is no slope of the loss gives way to the slope that its solve ends at."""
        point, slopes = self._solve(duals, targets)
        outside = ((slopes - duals).abs() > OUTSIDE * (1 + duals.abs())).any(1, keepdim=True)
        projected = slopes.where(outside, duals)
        self._projected[:] = projected, targets, point
        return projected

    def _solve(self, duals: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The f that maximises f·g − ℓ(f), and ℓ′ there, by Newton steps in a trust region."""
        point, radius = torch.zeros_like(duals), duals.new_ones(len(duals), 1)
        values, slopes, second = self.expansion(point, targets)
        for _ in range(SOLVE_STEPS):
            residual = duals - slopes
            size = torch.linalg.vector_norm(residual, dim=1, keepdim=True)
            going = (size > SOLVED * (1 + _largest(duals))) & (radius > SOLVED)
            # Far out and still at the widest radius, a row has no maximiser.
            going &= _largest(point) < 2 * FARTHEST + _largest(targets)
            if not going.any():
                break
            damping = (size / radius).clamp(min=1e-14)
            if self.coupled:
                system = second + torch.diag_embed(damping.expand_as(duals))
                step = torch.linalg.solve_ex(system, residual).result
            else:
                step = residual / (second.clamp(min=0) + damping)
            trial = self.expansion(point + step, targets)
            gain = (step * duals).sum(1) - trial[0] + values
            better = going & (gain > -1e-14 * (1 + values.abs()))[:, None]
            better &= trial[1].isfinite().all(1, keepdim=True)
            point = (point + step).where(better, point)
            values, slopes, second = (
                new.where(better.view(-1, *[1] * (new.ndim - 1)), old)
                for new, old in zip(trial, (values, slopes, second), strict=True)
            )
            length = torch.linalg.vector_norm(step, dim=1, keepdim=True).nan_to_num(1)
            longer = (GROWTH * radius).minimum(_largest(point) + FARTHEST)
            radius = longer.where(better, length.minimum(radius) / GROWTH)
        return point, slopes


def _in_units(
    function: Callable[..., Tensor], centre: Tensor, spread: Tensor, *arguments: Tensor
) -> Tensor:
    (predictions, targets), spread = arguments, spread.to(arguments[0])
    values = function(centre.to(spread) + spread * predictions, targets)
    return values / (
        spread.square() if values.shape == predictions.shape else spread.square().mean()
    )


def _largest(values: Tensor) -> Tensor:
    return values.abs().amax(1, keepdim=True)


def _gradient(values: Tensor, leaf: Tensor, again: bool = False) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(leaf)
    return torch.autograd.grad(
        values.sum(), leaf, retain_graph=True, create_graph=again, materialize_grads=True
    )[0]


def from_function(function: Callable[[Tensor, Tensor], Tensor], targets: Tensor) -> Function:
    """Finds out on some rows whether the outputs are coupled."""
    rows = targets[:: max(1, len(targets) // 64)]
    if rows.shape[1] == 1:
        return Function(function)
    waves = torch.arange(rows.numel(), dtype=rows.dtype, device=rows.device).sin().view(rows.shape)
    points = torch.cat([waves, rows + waves / 8, 4 * waves])
    hessians = Function(function, True).expansion(points, rows.repeat(3, 1))[2]
    return Function(function, bool(hessians.triu(1).any()))
