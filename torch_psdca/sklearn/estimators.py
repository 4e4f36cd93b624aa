"""The regressor and the classifier."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from torch_psdca.arguments import non_negative
from torch_psdca.deployment.calibration import FEWEST_ROWS
from torch_psdca.sklearn.base import Array, Estimator


class MeanFieldRegressor(MultiOutputMixin, RegressorMixin, Estimator):  # type: ignore[misc]
    """A mean-field network for one or several real targets.

    It takes a table as it is, and chooses all settings. With `scale` or a λ given, it fits bounded
    neurons to standardised numbers. `loss` is "squared" or "huber".
    """

    def __init__(
        self,
        *,
        loss: str = "squared",
        num_particles: int | None = 1000,
        scale: float | None = None,
        lambda1: float | None = None,
        lambda2: float | None = None,
        validation_fraction: float = 0.2,
        max_epochs: int | None = None,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
    ) -> None:
        super().__init__(
            num_particles=num_particles,
            scale=scale,
            lambda1=lambda1,
            lambda2=lambda2,
            validation_fraction=validation_fraction,
            max_epochs=max_epochs,
            device=device,
            random_state=random_state,
            warm_start=warm_start,
        )
        self.loss = loss

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if self.loss not in ("squared", "huber"):
            raise ValueError(f'loss must be "squared" or "huber", got {self.loss!r}')
        X, y, weights = self._checked(X, y, sample_weight, multi_output=True, y_numeric=True)
        self._target_shape, y = y.shape[1:], y.reshape(len(y), -1).astype(np.float64)
        optimizer, self._predictive = self._fit(X, y, weights, self.loss, y.shape[1]), None
        if np.count_nonzero(weights) >= FEWEST_ROWS:
            self._predictive = optimizer.predictive().cpu().double()
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """With `return_std`, also the deviation of the target, which includes its noise."""
        inputs = self._inputs(X)
        shape, factor, centre = (-1, *self._target_shape), 1.0, 0.0
        if not self._raw:
            scaler = self.target_scaler_
            factor, centre = self._target_varied * scaler.scale_, scaler.mean_
        if not return_std:
            targets: Array = (centre + factor * self.model_(inputs).numpy()).reshape(shape)
            return targets
        if self._predictive is None:
            raise ValueError(f"return_std needs a fit on at least {FEWEST_ROWS} rows. Fit again")
        means, deviations = (factor * values.numpy() for values in self._predictive(inputs))
        return (centre + means).reshape(shape), deviations.reshape(shape)


class MeanFieldClassifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """A mean-field network with the logistic loss for two classes, and cross-entropy for more.

    It takes a table as the regressor does. `class_weight` is None, "balanced", or a dict from
    classes to weights.
    """

    # Those of a pickle which holds none.
    class_weight: str | dict[Any, float] | None = None
    _weighted: Array | slice = slice(None)

    def __init__(
        self,
        *,
        num_particles: int | None = 1000,
        scale: float | None = None,
        lambda1: float | None = None,
        lambda2: float | None = None,
        validation_fraction: float = 0.2,
        max_epochs: int | None = None,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = None,
        class_weight: str | dict[Any, float] | None = None,
        warm_start: bool = False,
    ) -> None:
        super().__init__(
            num_particles=num_particles,
            scale=scale,
            lambda1=lambda1,
            lambda2=lambda2,
            validation_fraction=validation_fraction,
            max_epochs=max_epochs,
            device=device,
            random_state=random_state,
            warm_start=warm_start,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._checked(X, y, sample_weight)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            weights = weights / np.bincount(labels, weights).clip(min=1e-300)[labels]
        else:
            factors = compute_class_weight(self.class_weight, classes=classes, y=y)
            weights = (
                weights * np.array([non_negative("a class_weight", f) for f in factors])[labels]
            )
        weighted = np.unique(labels[weights > 0])
        if len(weighted) < 2:
            raise ValueError(
                f"y has {'one class' if len(weighted) else 'no class'} with any weight, "
                f"{classes[weighted].tolist()}. A classifier needs at least two"
            )
        loss, outputs = ("logistic", 1) if len(weighted) == 2 else ("cross_entropy", len(weighted))
        self._fit(X, np.searchsorted(weighted, labels), weights, loss, outputs)
        self.classes_, self._weighted = classes, weighted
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

    def _logits(self, X: Any) -> torch.Tensor:
        """A class with no weight keeps its column, at a probability of 0."""
        inputs = self._inputs(X)
        outputs = self.model_(inputs)
        logits = np.full((len(outputs), len(self.classes_)), -np.inf)
        logits[:, self._weighted] = torch.nn.functional.pad(
            outputs, (int(outputs.shape[1] == 1), 0)
        ).numpy()
        return torch.from_numpy(logits)
