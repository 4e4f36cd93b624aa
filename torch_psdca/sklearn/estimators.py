"""The regressor and the classifier."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from torch_psdca.arguments import non_negative
from torch_psdca.core.deadline import Deadline
from torch_psdca.deployment.calibration import FEWEST_ROWS
from torch_psdca.deployment.predictive import Predictive
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import Neuron
from torch_psdca.optimizer import PSDCA
from torch_psdca.sklearn.base import Array, Estimator, Rows


class MeanFieldRegressor(MultiOutputMixin, RegressorMixin, Estimator):  # type: ignore[misc]
    """A mean-field network for one or several real targets.

    With the default `neuron` it takes a table as it is. It chooses every setting that is not given.
    `loss` is "squared" or "huber".
    """

    _target_shape: tuple[int, ...]
    _predictive: Predictive | None

    def __init__(
        self,
        *,
        loss: str = "squared",
        neuron: str | Neuron | None = "relu",
        num_particles: int | None = 1000,
        scale: float | None = None,
        lambda1: float | None = None,
        lambda2: float | None = None,
        validation_fraction: float | None = None,
        max_epochs: int | None = None,
        max_seconds: float | None = None,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            neuron=neuron,
            num_particles=num_particles,
            scale=scale,
            lambda1=lambda1,
            lambda2=lambda2,
            validation_fraction=validation_fraction,
            max_epochs=max_epochs,
            max_seconds=max_seconds,
            device=device,
            random_state=random_state,
            warm_start=warm_start,
            verbose=verbose,
        )
        self.loss = loss

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, validation: Any = None) -> Self:
        """`validation` is a pair of held-out rows, for the stop and the band."""
        deadline = Deadline.after(self.max_seconds)
        if self.loss not in ("squared", "huber"):
            raise ValueError(f'loss must be "squared" or "huber", got {self.loss!r}')
        rows = self._checked(X, y, sample_weight, validation, multi_output=True, y_numeric=True)
        target_shape = rows.y.shape[1:]
        rows = rows.with_targets(lambda y: y.reshape(len(y), -1).astype(np.float64))

        def further(optimizer: PSDCA, model: MeanFieldNet) -> dict[str, Any]:
            return {"_target_shape": target_shape, "_predictive": _band(optimizer, model, rows)}

        self._fit(rows, self.loss, rows.y.shape[1], deadline, further)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """With `return_std`, also the deviation of the target, which includes its noise."""
        inputs = self._inputs(X)
        if not return_std:
            return self._shaped(self.model_(inputs))
        if self._predictive is None:
            raise ValueError(f"return_std needs a fit on at least {FEWEST_ROWS} rows. Fit again")
        means, deviations = self._predictive(inputs)
        return self._shaped(means), self._shaped(deviations)

    def _shaped(self, outputs: torch.Tensor) -> Array:
        """As the targets were given."""
        return outputs.numpy().reshape(-1, *self._target_shape)


class MeanFieldClassifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """A mean-field network with the logistic loss for two classes, and cross-entropy for more.

    It takes a table as the regressor does. `class_weight` is None, "balanced", or a dict from
    classes to weights.
    """

    classes_: Array
    _weighted: Array  # The classes that have any weight. The model has outputs only for those.

    def __init__(
        self,
        *,
        neuron: str | Neuron | None = "relu",
        num_particles: int | None = 1000,
        scale: float | None = None,
        lambda1: float | None = None,
        lambda2: float | None = None,
        validation_fraction: float | None = None,
        max_epochs: int | None = None,
        max_seconds: float | None = None,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = None,
        class_weight: str | dict[Any, float] | None = None,
        warm_start: bool = False,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            neuron=neuron,
            num_particles=num_particles,
            scale=scale,
            lambda1=lambda1,
            lambda2=lambda2,
            validation_fraction=validation_fraction,
            max_epochs=max_epochs,
            max_seconds=max_seconds,
            device=device,
            random_state=random_state,
            warm_start=warm_start,
            verbose=verbose,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, validation: Any = None) -> Self:
        """`validation` is a pair of held-out rows, for the stop."""
        deadline = Deadline.after(self.max_seconds)
        rows = self._checked(X, y, sample_weight, validation)
        check_classification_targets(rows.y)
        classes, labels = np.unique(rows.y, return_inverse=True)
        weights = self._with_class_weights(rows.weights, classes, labels)
        weighted = np.unique(labels[weights > 0])
        if len(weighted) < 2:
            raise ValueError(
                f"y has {'one class' if len(weighted) else 'no class'} with any weight, "
                f"{classes[weighted].tolist()}. A classifier needs at least two"
            )
        if rows.validation is not None:
            _require_known(rows.validation[1], classes[weighted])
        rows = rows._replace(weights=weights).with_targets(classes[weighted].searchsorted)

        def further(optimizer: PSDCA, model: MeanFieldNet) -> dict[str, Any]:
            return {"classes_": classes, "_weighted": weighted}

        if len(weighted) == 2:
            self._fit(rows, "logistic", 1, deadline, further)
        else:
            self._fit(rows, "cross_entropy", len(weighted), deadline, further)
        return self

    def decision_function(self, X: Any) -> Array:
        logits = self._logits(X).numpy()
        return logits[:, 1] if logits.shape[1] == 2 else logits

    def predict_proba(self, X: Any) -> Array:
        return self._logits(X).softmax(1).numpy()

    def predict_log_proba(self, X: Any) -> Array:
        return self._logits(X).log_softmax(1).numpy()

    def predict(self, X: Any) -> Array:
        best = self._logits(X).argmax(1).numpy()
        labels: Array = self.classes_[best]
        return labels

    def _with_class_weights(self, weights: Array, classes: Array, labels: Array) -> Array:
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(labels, weights).clip(min=np.finfo(float).tiny)
            balanced: Array = weights / totals[labels]
            return balanced
        given = compute_class_weight(self.class_weight, classes=classes, y=classes[labels])
        factors = np.array([non_negative("a class_weight", factor) for factor in given])
        weighted: Array = weights * factors[labels]
        return weighted

    def _logits(self, X: Any) -> torch.Tensor:
        """A class with no weight keeps its column, at a probability of 0."""
        inputs = self._inputs(X)
        outputs = self.model_(inputs)
        if outputs.shape[1] == 1:  # It is the second class's logit against the first.
            outputs = torch.nn.functional.pad(outputs, (1, 0))
        logits = np.full((len(outputs), len(self.classes_)), -np.inf)
        logits[:, self._weighted] = outputs.numpy()
        return torch.from_numpy(logits)


def _band(optimizer: PSDCA, model: MeanFieldNet, rows: Rows) -> Predictive | None:
    if np.count_nonzero(rows.weights) < FEWEST_ROWS:
        return None
    has_enough = rows.validation is not None and len(rows.validation[1]) >= FEWEST_ROWS
    band = optimizer.predictive(rows.validation if has_enough else None)
    band.model = model  # One copy serves both.
    return band.cpu().double()


def _require_known(labels: Array, classes: Array) -> None:
    unknown = set(labels.tolist()) - set(classes.tolist())
    if unknown:
        raise ValueError(
            f"the validation y has classes that no training row has: {sorted(unknown, key=str)}"
        )
