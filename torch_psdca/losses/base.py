"""What training asks of a loss, and what a loss says about itself."""

from abc import ABC, abstractmethod

from torch import Tensor

from torch_psdca.core.precision import ROUNDING
from torch_psdca.losses.hessian import Root


class Loss(ABC):
    """A smooth loss that is convex in the predictions f.

    Predictions and duals g are float64 tensors `[n, K]`, for any subset of the rows. The targets y
    are those that `encode` gave.

    Attributes:
        name: What a checkpoint calls it.
        on_residuals: Whether it depends on f − y alone, so that targets may be shifted and scaled.
        on_labels: Whether y holds labels, and f their logits.
        encodes: Whether a user's loss has targets in a form of its own.
        quadratic: Whether one Newton step solves for it.
        coupled: Whether its Hessian has entries off the diagonal.
        levels: Those of the outputs, if they are quantiles of one target.
        users: Whether a user wrote it, so that it must be checked.
        by_autograd: Whether its derivatives come from its value, so that they cannot disagree.
    """

    name: str
    on_residuals = False
    on_labels = False
    encodes = False
    quadratic = False
    coupled = False
    levels: tuple[float, ...] = ()
    users = False
    by_autograd = False

    @abstractmethod
    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """ℓ(f), `[n]`."""

    @abstractmethod
    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """ℓ′(f), `[n, K]`."""

    @abstractmethod
    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """ℓ″(f) for each output, `[n, K]`: the diagonal of the Hessian."""

    @abstractmethod
    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        """ℓ*(g), the supremum over f of f·g − ℓ(f), `[n]`."""

    @abstractmethod
    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        """The nearest duals at which ℓ* is finite, `[n, K]`."""

    def encode(self, labels: Tensor, out_features: int) -> Tensor:
        """Check the user's y, `[n, columns]`, and return it as the other methods take it."""
        if labels.shape[1] != out_features:
            raise ValueError(
                f"y has {labels.shape[1]} values a row, but the model has "
                f"out_features={out_features}"
            )
        return labels

    def observed(self, targets: Tensor) -> Tensor:
        """The numbers that were observed for each row, `[n, J]`."""
        return targets.reshape(len(targets), -1)

    def inverse_derivative(self, duals: Tensor, targets: Tensor) -> Tensor | None:
        """The predictions at which ℓ′ equals the `duals`, `[n, K]`, or None if they are unknown."""
        return None

    def secant(self, predictions: Tensor, targets: Tensor, duals: Tensor) -> Tensor:
        """The mean of ℓ″ from the predictions to where ℓ′ equals the `duals`, `[n, K]`.

        With it a Newton step always starts uphill on the dual. With ℓ″ at the predictions it need
        not, and a stiff run then stalls. That is still used where the secant has no finite length.
        """
        curvature = self.curvature(predictions, targets)
        at_duals = self.inverse_derivative(duals, targets)
        if at_duals is None:
            return curvature
        rise = self.derivative(predictions, targets) - duals
        run = predictions - at_duals
        return (rise / run).where(run.isfinite() & (run.abs() > ROUNDING), curvature)

    def root(
        self, predictions: Tensor, targets: Tensor, factors: Tensor | float, duals: Tensor | None
    ) -> Root:
        """Of the Hessian of a `coupled` loss times `factors`, for a step from these `duals`."""
        raise NotImplementedError

    def in_units(self, centre: Tensor, spread: Tensor) -> "Loss":
        """This loss of `centre` + `spread`·f, for each unit of variance."""
        return Rescaled(self, centre, spread)


class Rescaled(Loss):
    """ℓ(c + s·f)/v, with v the mean of s². Its conjugate is ℓ*(v·g/s)/v − c·g/s."""

    def __init__(self, base: Loss, centre: Tensor, spread: Tensor) -> None:
        self.base = base
        self.centre = centre
        self.spread = spread
        self.users = base.users
        self.encodes = base.encodes

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        centre, spread, variance = self._units(predictions)
        return self.base.value(centre + spread * predictions, targets) / variance

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        centre, spread, variance = self._units(predictions)
        return self.base.derivative(centre + spread * predictions, targets) * (spread / variance)

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        centre, spread, variance = self._units(predictions)
        return self.base.curvature(centre + spread * predictions, targets) * (spread**2 / variance)

    def inverse_derivative(self, duals: Tensor, targets: Tensor) -> Tensor | None:
        centre, spread, variance = self._units(duals)
        raw = self.base.inverse_derivative(duals * (variance / spread), targets)
        return None if raw is None else (raw - centre) / spread

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        centre, spread, variance = self._units(duals)
        raw = self.base.project(duals * (variance / spread), targets)
        return (self.base.conjugate(raw, targets) - raw @ centre) / variance

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        _, spread, variance = self._units(duals)
        return self.base.project(duals * (variance / spread), targets) * (spread / variance)

    def _units(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        spread = self.spread.to(like)
        return self.centre.to(like), spread, spread.square().mean()


def listed(labels: Tensor, most: int = 10) -> str:
    """The distinct ones, for an error message."""
    found = labels.unique().tolist()
    more = f" and {len(found) - most} more" if len(found) > most else ""
    return ", ".join(f"{label:g}" for label in found[:most]) + more
