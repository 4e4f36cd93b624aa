"""The user's choice of loss as one of ours, with the factors that give PyTorch's their meaning."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_psdca.arguments import positive
from torch_psdca.losses.base import Loss
from torch_psdca.losses.binary import Bernoulli, Logistic, SmoothedHinge
from torch_psdca.losses.cross_entropy import CrossEntropy
from torch_psdca.losses.function import from_function
from torch_psdca.losses.methods import METHODS, Methods, Written
from torch_psdca.losses.placed import Place, Placed
from torch_psdca.losses.quantile import Quantile
from torch_psdca.losses.regression import Huber, Poisson, Squared

LossChoice = str | Methods | Callable[[Tensor, Tensor], Tensor]

NAMED: dict[str, Loss] = {
    "squared": Squared(),
    "huber": Huber(),
    "poisson": Poisson(),
    "quantile": Quantile(),
    "logistic": Logistic(),
    "smoothed_hinge": SmoothedHinge(),
    "cross_entropy": CrossEntropy(),
}


class Terms(NamedTuple):
    """With sample weights s, the mean loss is Σ s_i·factors_i·ℓ(f_i, targets_i) / Σ s_i·counts_i.

    `factors` is `[n, 1]` or `[n, K]`, or None for ones. `counts` is None for a sum, undivided.
    """

    loss: Loss
    targets: Tensor
    factors: Tensor | None = None
    counts: Tensor | float | None = 1.0


def resolve_loss(loss: LossChoice, place: Place | None = None) -> Loss:
    """The loss for a name, or the user's own object once it is seen to be one."""
    if isinstance(loss, str):
        if loss not in NAMED:
            raise ValueError(f"loss must be one of {list(NAMED)} or an object, got {loss!r}")
        return NAMED[loss]
    if isinstance(loss, Quantile):
        return loss
    missing = [name for name in METHODS if not callable(getattr(loss, name, None))]
    if missing:
        criteria = ", ".join(kind.__name__ for kind in _CRITERIA)
        raise TypeError(
            f"the loss {type(loss).__name__} lacks the methods {', '.join(missing)}. "
            f"Add them, or pass a function of predictions and targets, one of {list(NAMED)}, or an "
            f"instance of torch.nn's {criteria}"
        )
    return Written(loss, place)


def at_quantile(choice: LossChoice, quantile: Any) -> LossChoice:
    """With the user's `quantile`, which no other loss would heed."""
    if isinstance(choice, str) and choice == "quantile":
        return Quantile.at(quantile)
    if Quantile.at(quantile) != Quantile():
        raise ValueError(f'quantile={quantile!r} needs loss="quantile"')
    return choice


def terms(choice: LossChoice, y: Tensor, out_features: int, place: Place | None = None) -> Terms:
    """Check and encode the user's `y`, float64 `[n, columns]`."""
    criterion: Any = choice
    if type(choice) in _NEAREST:
        raise ValueError(
            f"{type(choice).__name__} is not smooth, or not convex, and the duality gap needs "
            f"both. The nearest loss that is, is {_NEAREST[type(choice)]}"
        )
    if type(choice) not in _CRITERIA:
        if _is_function(choice):  # So is a subclass of a criterion, which may compute anything.
            targets = Squared().encode(y, out_features)
            return Terms(from_function(Placed(criterion, place), targets), targets)
        loss = resolve_loss(choice, place)
        return Terms(loss, loss.encode(y, out_features))
    if criterion.reduction not in ("mean", "sum"):
        raise ValueError(
            f'the loss must have reduction "mean" or "sum", got {criterion.reduction!r}. To weigh '
            "the rows, pass sample_weight"
        )
    result = _CRITERIA[type(choice)](criterion, y, out_features)
    return result if criterion.reduction == "mean" else result._replace(counts=None)


def _is_function(choice: Any) -> bool:
    reduces = getattr(choice, "reduction", "none") != "none"
    has_methods = any(hasattr(choice, name) for name in METHODS)
    return callable(choice) and not (isinstance(choice, type) or has_methods or reduces)


def _uniform(loss: Loss, factor: float, y: Tensor, outputs: int) -> Terms:
    """This multiple of the loss, as a mean over the outputs too."""
    factors = y.new_full((len(y), 1), factor)
    return Terms(loss, loss.encode(y, outputs), factors=factors, counts=outputs)


def _mse(criterion: nn.MSELoss, y: Tensor, outputs: int) -> Terms:
    return _uniform(Squared(), 2, y, outputs)


def _huber(criterion: nn.HuberLoss, y: Tensor, outputs: int) -> Terms:
    return _uniform(Huber(positive("HuberLoss's delta", criterion.delta)), 1, y, outputs)


def _smooth_l1(criterion: nn.SmoothL1Loss, y: Tensor, outputs: int) -> Terms:
    beta = positive("SmoothL1Loss is not smooth at beta=0, so its beta", criterion.beta)
    return _uniform(Huber(beta), 1 / beta, y, outputs)


def _poisson(criterion: nn.PoissonNLLLoss, y: Tensor, outputs: int) -> Terms:
    if not criterion.log_input:
        raise ValueError(
            "PoissonNLLLoss(log_input=False) is not smooth at 0, nor defined below it. The nearest "
            "loss that is has log_input=True, where the model predicts the log rate"
        )
    return _uniform(Poisson(criterion.full), 1, y, outputs)


def _bce(criterion: nn.BCEWithLogitsLoss, y: Tensor, outputs: int) -> Terms:
    """Weights on the two outcomes are a factor on the loss of another probability."""
    y = Bernoulli().encode(y, outputs)
    mass_of_yes = y * _by_output(criterion, "pos_weight", outputs)
    mass = mass_of_yes + (1 - y)
    targets = torch.where(mass > 0, mass_of_yes / mass, y)
    factors = mass * _by_output(criterion, "weight", outputs)
    return Terms(Bernoulli(), targets, factors=factors, counts=outputs)


def _cross_entropy(criterion: nn.CrossEntropyLoss, y: Tensor, outputs: int) -> Terms:
    """Weights on the classes and smoothing are a factor on the loss of other probabilities."""
    class_weights = _by_output(criterion, "weight", outputs)
    smoothing = criterion.label_smoothing
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {smoothing}")
    has_labels = y.shape[1] == 1
    weights = y.new_ones(len(y), 1) * class_weights
    if has_labels:
        is_ignored = y == criterion.ignore_index
        y = y.masked_fill(is_ignored, 0)
        weights = weights.masked_fill(is_ignored, 0)
    classes = CrossEntropy().encode(y, outputs)
    masses = weights * ((1 - smoothing) * classes + smoothing / outputs)
    factors = masses.sum(1, keepdim=True)
    targets = torch.where(factors > 0, masses / factors, classes)
    # PyTorch divides by the labels' total weight, but for probabilities by the number of rows.
    counts = (weights * classes).sum(1) if has_labels else 1.0
    return Terms(CrossEntropy(), targets, factors=factors, counts=counts)


def _by_output(criterion: nn.Module, name: str, outputs: int) -> Tensor | float:
    values: Tensor | None = getattr(criterion, name)
    if values is None:
        return 1.0
    if values.numel() not in (1, outputs) or values.numel() != values.shape[-1:].numel():
        raise ValueError(
            f"the loss's {name} has shape {list(values.shape)}, but needs one value for each of "
            f"the {outputs} outputs. To weigh the rows, pass sample_weight"
        )
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError(f"the loss's {name} must be finite and at least 0, got {values.tolist()}")
    return values.detach().to("cpu", torch.float64).flatten()


_CRITERIA: dict[type, Callable[[Any, Tensor, int], Terms]] = {
    nn.MSELoss: _mse,
    nn.HuberLoss: _huber,
    nn.SmoothL1Loss: _smooth_l1,
    nn.PoissonNLLLoss: _poisson,
    nn.BCEWithLogitsLoss: _bce,
    nn.CrossEntropyLoss: _cross_entropy,
}
_NEAREST: dict[type, str] = {
    nn.L1Loss: '"quantile", or SmoothL1Loss',
    nn.BCELoss: "BCEWithLogitsLoss",
    nn.HingeEmbeddingLoss: '"smoothed_hinge"',
    nn.MultiMarginLoss: '"cross_entropy"',
    nn.MultiLabelMarginLoss: '"smoothed_hinge"',
}
