"""The classifier."""

from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from torch.nn import functional

from torch_psdca.arguments import non_negative
from torch_psdca.core.deadline import Deadline
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import Neuron
from torch_psdca.optimizer import PSDCA
from torch_psdca.sklearn.base import Array, Estimator, Objective, Rows


class MeanFieldClassifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """A mean-field network with the logistic loss for two classes, and cross-entropy for more.

    A `y` of `[rows, labels]` holds several yes-or-no labels at once.

    It takes a table as the regressor does. `class_weight` is None, "balanced", or a dict from
    classes to weights.
    """

    classes_: Array
    _weighted: Array  # The classes that have any weight. The model has outputs only for those.
    _has_labels = False  # Whether its outputs are such labels, and not classes.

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

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        validation: Any = None,
    ) -> Self:
        """Rows of one of the `groups` are not independent.

        `validation` is a pair of held-out rows, for the stop.
        """
        deadline = Deadline.after(self.max_seconds)
        if _has_several_columns(y):
            rows = self._checked(X, y, sample_weight, groups, validation, multi_output=True)
            self._fit_labels(rows, deadline)
            return self
        rows = self._checked(X, y, sample_weight, groups, validation)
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
            return {"classes_": classes, "_weighted": weighted, "_has_labels": False}

        if len(weighted) == 2:
            self._fit(rows, Objective("logistic", outputs=1), deadline, further)
        else:
            self._fit(rows, Objective("cross_entropy", outputs=len(weighted)), deadline, further)
        return self

    def decision_function(self, X: Any) -> Array:
        logits = self._logits(X).numpy()
        return logits[:, 1] if logits.shape[1] == 2 and not self._has_labels else logits

    def predict_proba(self, X: Any) -> Array:
        logits = self._logits(X)
        return (logits.sigmoid() if self._has_labels else logits.softmax(1)).numpy()

    def predict_log_proba(self, X: Any) -> Array:
        logits = self._logits(X)
        return (
            functional.logsigmoid(logits) if self._has_labels else logits.log_softmax(1)
        ).numpy()

    def predict(self, X: Any) -> Array:
        logits = self._logits(X).numpy()
        if self._has_labels:
            return (logits > 0).astype(self.classes_.dtype)
        labels: Array = self.classes_[logits.argmax(1)]
        return labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit_labels(self, rows: Rows, deadline: Deadline) -> None:
        if self.class_weight is not None:
            raise ValueError("class_weight is for classes, but y has several labels a row")
        rows = rows.with_targets(_indicators)
        labels = np.arange(rows.y.shape[1])

        def further(optimizer: PSDCA, model: MeanFieldNet) -> dict[str, Any]:
            return {"classes_": labels, "_weighted": labels, "_has_labels": True}

        self._fit(rows, Objective("logistic", outputs=len(labels)), deadline, further)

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
        outputs: torch.Tensor = self.model_(inputs)
        if outputs.shape[1] == 1:  # It is the second class's logit against the first.
            outputs = functional.pad(outputs, (1, 0))
        if outputs.shape[1] == len(self.classes_):
            return outputs
        logits = np.full((len(outputs), len(self.classes_)), -np.inf)
        logits[:, self._weighted] = outputs.numpy()
        return torch.from_numpy(logits)


def _has_several_columns(y: Any) -> bool:
    shape = y.shape if hasattr(y, "shape") else np.asarray(y, object).shape
    return len(shape) == 2 and shape[1] > 1


def _indicators(y: Any) -> Array:
    given = y.toarray() if issparse(y) else y
    others = given[~np.isin(given, (0, 1))]
    if len(others):
        raise ValueError(
            f"a y of [rows, labels] must hold 0 and 1, or booleans, but has {others[0]}. For "
            "several columns of classes, use scikit-learn's MultiOutputClassifier"
        )
    indicators: Array = given.astype(bool)
    return indicators


def _require_known(labels: Array, classes: Array) -> None:
    unknown = set(labels.tolist()) - set(classes.tolist())
    if unknown:
        raise ValueError(
            f"the validation y has classes that no training row has: {sorted(unknown, key=str)}"
        )
