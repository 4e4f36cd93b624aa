"""What the estimators share: their checks, their fit and its attributes."""

import copy
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from torch_psdca.arguments import count, non_negative, positive
from torch_psdca.data.arrays import sample_weights
from torch_psdca.network.model import MeanFieldNet, columns_of, fix_scale
from torch_psdca.network.neurons import Neuron, kind_of
from torch_psdca.optimizer import PSDCA
from torch_psdca.sklearn.migrations import migrated
from torch_psdca.tables.tensors import require_unmasked, warn_if_misaligned

MAX_EPOCHS = 200  # By default.

Array = NDArray[Any]


class Rows(NamedTuple):
    X: Any
    y: Array
    weights: Array


class Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        *,
        neuron: str | Neuron | None = "relu",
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
        self.neuron = neuron
        self.num_particles = num_particles
        self.scale = scale
        self.lambda1 = lambda1
        self.lambda2 = lambda2
        self.validation_fraction = validation_fraction
        self.max_epochs = max_epochs
        self.device = device
        self.random_state = random_state
        self.warm_start = warm_start

    @property
    def feature_importances_(self) -> Array:
        """Each column's share in the model. They sum to 1."""
        check_is_fitted(self, "model_")
        return self.model_.relevance().numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._encodes_columns
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrated(state, defaults=type(self)().get_params()))

    @property
    def _encodes_columns(self) -> bool:
        """Whether the model is that of `for_data`. Any other takes finite numbers only."""
        return self.neuron == "relu"

    @property
    def _goes_on(self) -> bool:
        return self.warm_start and hasattr(self, "model_")

    def _checked(self, X: Any, y: Any, sample_weight: Any, **target_options: bool) -> Rows:
        for name in ("scale", "lambda1", "lambda2"):
            if getattr(self, name) is not None:
                positive(name, getattr(self, name))
        if non_negative("validation_fraction", self.validation_fraction) >= 1:
            raise ValueError(f"validation_fraction must be under 1, got {self.validation_fraction}")
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        require_unmasked(y, "y")
        # On a clone, since checking y alone would drop the columns' names of the last fit.
        y = validate_data(clone(self), y=y, **target_options)
        X = self._table(X, self._encodes_columns, reset=not self._goes_on)
        check_consistent_length(X, y)
        weights = 1.0 if sample_weight is None else sample_weight
        if np.isscalar(weights):
            weights = np.full(len(y), weights)
        return Rows(X=X, y=y, weights=sample_weights(weights, len(y)).numpy())

    def _inputs(self, X: Any) -> Any:
        """For the fitted model."""
        check_is_fitted(self, "model_")
        return self._table(X, columns_of(self.model_).kinds is not None, reset=False)

    def _table(self, X: Any, is_encoded: bool, reset: bool) -> Any:
        """One that `is_encoded` may hold anything that `for_data` takes."""
        if not is_encoded:
            require_unmasked(X, "X")
            X = validate_data(self, X, dtype=np.float64, accept_sparse="csr", reset=reset)
            return X.toarray() if hasattr(X, "toarray") else X
        if hasattr(X, "columns") and all(X.shape):
            return validate_data(self, X, skip_check_array=True, reset=reset)
        if np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(object), np.nan)
        return validate_data(
            self, X, reset=reset, dtype=None, accept_sparse="csr", ensure_all_finite=False
        )

    def _fit(self, rows: Rows, loss: str, outputs: int) -> PSDCA:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        epochs = MAX_EPOCHS if self.max_epochs is None else count("max_epochs", self.max_epochs)
        model = self._new_model(rows.X, outputs)
        if self._goes_on:
            model = self._last_model(like=model)
        fix_scale(model, self.scale)
        optimizer = PSDCA(
            model.to(self.device, torch.float32),
            (rows.X, rows.y),
            loss=loss,
            lambda1=self.lambda1,
            lambda2=self.lambda2,
            seed=seed,
            # In this form, the weights' unit changes no bit.
            sample_weight=(rows.weights / rows.weights.max()).astype(np.float32),
            warm_start=True,
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = optimizer.fit(max_epochs=epochs, progress=False)
        for warning in caught:
            message = f"{type(self).__name__}'s {warning.message}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

        # In float64 a row's prediction does not depend on the rows that it is batched with.
        self.model_: MeanFieldNet = optimizer.gather().cpu().double().requires_grad_(False)
        self.scale_ = self.model_.scale
        self.lambda1_ = optimizer.param_groups[0]["lambda1"]
        self.lambda2_ = optimizer.param_groups[0]["lambda2"]
        self.converged_ = result.converged
        self.n_iter_ = result.epochs
        self.duality_gap_ = result.gap
        return optimizer

    def _new_model(self, X: Any, outputs: int) -> MeanFieldNet:
        size: dict[str, Any] = {"num_particles": self.num_particles, "device": "cpu"}
        with torch.random.fork_rng(devices=[]):  # The first step replaces these draws anyway.
            if self._encodes_columns:
                return MeanFieldNet.for_data(X, outputs, **size)
            return MeanFieldNet(X.shape[1], outputs, neuron=self.neuron, scale="auto", **size)

    def _last_model(self, like: MeanFieldNet) -> MeanFieldNet:
        """A copy of the last fit's, if it is of the kind that a new one would be."""
        last = self.model_
        if (
            self.num_particles not in (None, last.num_particles)
            or last.out_features != like.out_features
            or kind_of(last.neuron).name != kind_of(like.neuron).name
        ):
            raise ValueError(
                "warm_start needs the outputs or classes, num_particles and neuron of the last "
                "fit. Set warm_start=False"
            )
        return copy.deepcopy(last).requires_grad_()
