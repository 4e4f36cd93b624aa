"""The rows that a run trains on, with the loss and the weights that go with them."""

import hashlib
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_psdca.data.arrays import checked_rows, sample_weights
from torch_psdca.losses import LossChoice, RowLoss
from torch_psdca.losses.criteria import Terms, terms
from torch_psdca.model import MeanFieldNet, standard_outputs


@dataclass(frozen=True)
class TrainingSet:
    """A private CPU copy: `inputs` `[n, d]`, and the `loss` with their targets.

    Rows of weight 0 are left out. The others' weights are part of `loss`, and so of the duals.

    Attributes:
        weights: Those of all the user's rows, `[rows, 1]`, with a mean of 1 over the kept ones.
            None if they are equal.
        labels: y as it was given, `[n, columns]`, for a loss on labels.
    """

    inputs: Tensor
    loss: RowLoss
    weights: Tensor | None = None
    labels: Tensor | None = None

    @cached_property
    def digest(self) -> str:
        """Identifies the rows and their order, whichever dtype they came in."""
        columns = [self.loss.targets.reshape(len(self.loss), -1), self.loss.factors]
        return digest(self.inputs, torch.cat([part for part in columns if part is not None], 1))

    @property
    def shares(self) -> Tensor:
        """The kept rows' weights, `[n, 1]`, with a mean of 1."""
        return self.weighted(self.loss.targets.new_ones(self.given_rows, 1))

    @property
    def given_rows(self) -> int:
        return len(self.loss if self.weights is None else self.weights)

    def own_rows(self, rows: Tensor) -> Tensor:
        """The user's row numbers as ours."""
        if self.weights is None:
            return rows
        kept, rows = self.weights[:, 0] > 0, rows.cpu()
        return kept.cumsum(0)[rows[kept[rows]]] - 1

    def weighted(self, values: Tensor) -> Tensor:
        """From a value for each of the user's rows, such as ℓ′(f), to the weighted loss's."""
        if self.weights is None:
            return values
        weights = self.weights.to(values.device)
        return (values * weights)[weights[:, 0] > 0]

    def unweighted(self, values: Tensor) -> Tensor:
        """The way back. A row that was left out gets 0."""
        if self.weights is None:
            return values
        weights = self.weights.to(values.device)
        kept = weights[:, 0] > 0
        return values.new_zeros(len(kept), values.shape[1]).index_put_(
            (kept,), values / weights[kept]
        )

    def mean_loss(self, predictions: Tensor) -> float:
        return float(self.loss.value(predictions).mean())

    def predicted(self, model: MeanFieldNet) -> Tensor:
        """The model's standardised outputs on these standardised rows, in float64 on the CPU."""
        return standard_outputs(model, self.inputs.to(model.particles)).cpu().double()

    def accuracy(self, predictions: Tensor) -> float | None:
        """The share of right labels, without the rows that the loss ignores."""
        if (labels := self.labels) is None:
            return None
        if not self.loss.base.coupled:
            return float(((predictions > 0) == (labels > 0.5)).double().mean())
        classes = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
        counted = torch.ones_like(classes, dtype=torch.bool)
        if self.loss.factors is not None:
            counted = self.loss.factors[:, 0] > 0
        return float((predictions.argmax(1) == classes)[counted].double().mean())


def digest(*tensors: Tensor) -> str:
    result = hashlib.sha256()
    for values in tensors:
        result.update(values.float().contiguous().numpy().data)
    return result.hexdigest()


def training_set(
    x: Tensor,
    y: Tensor,
    model: MeanFieldNet,
    choice: LossChoice,
    sample_weight: Any = None,
    raw: bool = False,
) -> TrainingSet:
    """`raw` inputs are a backbone's, and keep their form."""
    inputs, labels = checked_rows(x, y, None if raw else model)
    weights = None if sample_weight is None else sample_weights(sample_weight, len(inputs))
    kept = slice(None) if weights is None or weights.all() else weights > 0
    found = terms(choice, labels[kept], model.out_features)
    classes = labels[kept] if found.loss.on_labels else None
    factors = _factors(found, (labels.new_ones(len(labels)) if weights is None else weights)[kept])
    shares = None if weights is None else (weights / weights[kept].mean())[:, None]
    loss = RowLoss(found.loss, found.targets, None if bool((factors == 1).all()) else factors)
    return TrainingSet(inputs[kept], loss, shares, classes)


def warn_if_out_of_reach(data: TrainingSet, model: MeanFieldNet) -> None:
    largest = float(data.loss.targets.abs().max()) if data.loss.real else 0
    if largest > model.scale * (1 + 1e-6):
        warnings.warn(
            f"targets reach ±{largest:.4g}, but the model's outputs stay within ±scale = "
            f'±{model.scale:g}. Give MeanFieldNet scale="auto", or a larger one',
            stacklevel=2,
        )


def _factors(found: Terms, weights: Tensor) -> Tensor:
    """c, such that the loss is the plain mean of c·ℓ over the rows."""
    divisor = 1 / len(weights) if found.counts is None else (weights * found.counts).mean()
    factors = (weights / divisor)[:, None]
    factors = factors if found.factors is None else factors * found.factors
    if not (factors.isfinite().all() and factors.any()):
        raise ValueError("the loss ignores every row, or gives them all a weight of 0")
    return factors
