"""What the estimators share: their checks, their fit and its attributes."""

import copy
import math
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone, is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from torch_psdca.arguments import count, non_negative, positive
from torch_psdca.data.arrays import sample_weights
from torch_psdca.data.standard import REACH
from torch_psdca.deployment.predictive import Predictive
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.optimizer import PSDCA
from torch_psdca.sklearn.training import Standardised, standardised
from torch_psdca.tables.tensors import require_unmasked, warn_if_misaligned

MAX_EPOCHS = 200  # By default.

Array = NDArray[Any]


class Estimator(BaseEstimator):  # type: ignore[misc]
    # Those of a pickle which holds none. A fit stores its own.
    warm_start, _raw, _reach = False, False, 2.0
    _varied: Array | float = 1.0
    _target_varied: Array | float = 1.0
    _predictive: Predictive | None = None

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
        warm_start: bool = False,
    ) -> None:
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
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self._automatic
        return tags

    @property
    def _automatic(self) -> bool:
        return self.scale is None and self.lambda1 is None and self.lambda2 is None

    def _checked(self, X: Any, y: Any, sample_weight: Any, **options: bool) -> tuple[Any, ...]:
        for name in ("scale", "lambda1", "lambda2"):
            if getattr(self, name) is not None:
                positive(name, getattr(self, name))
        if non_negative("validation_fraction", self.validation_fraction) >= 1:
            raise ValueError(f"validation_fraction must be under 1, got {self.validation_fraction}")
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        require_unmasked(y, "y")
        reset = not (self.warm_start and hasattr(self, "model_"))
        y = validate_data(clone(self), y=y, **options)
        X = self._table(X, self._automatic, reset)
        check_consistent_length(X, y)
        weights = 1.0 if sample_weight is None else sample_weight
        weights = np.full(len(y), weights) if np.isscalar(weights) else weights
        return X, y, sample_weights(weights, len(y)).numpy()

    def _table(self, X: Any, raw: bool, reset: bool) -> Any:
        """A `raw` one may hold anything that `for_data` takes. Any other holds finite numbers."""
        if not raw:
            require_unmasked(X, "X")
            X = validate_data(self, X, dtype=np.float64, accept_sparse="csr", reset=reset)
            return X.toarray() if hasattr(X, "toarray") else X
        if hasattr(X, "columns") and all(X.shape):
            return validate_data(self, X, skip_check_array=True, reset=reset)
        X = np.ma.filled(X.astype(object), np.nan) if np.ma.isMaskedArray(X) else X
        options = {"dtype": None, "accept_sparse": "csr", "ensure_all_finite": False}
        return validate_data(self, X, reset=reset, **options)

    def _fit(self, X: Any, y: Array, weights: Array, loss: str, outputs: int) -> PSDCA:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        epochs = MAX_EPOCHS if self.max_epochs is None else count("max_epochs", self.max_epochs)
        raw, old = self._automatic, getattr(self, "model_", None) if self.warm_start else None
        weights = (weights / weights.max()).astype(np.float32)  # So that their unit changes no bit.
        size: dict[str, Any] = {"num_particles": self.num_particles, "device": "cpu"}
        with torch.random.fork_rng(devices=[]):  # The first step replaces these draws anyway.
            if raw:
                model = MeanFieldNet.for_data(X, outputs, **size)
                rows = Standardised(None, (X, y), {"sample_weight": weights})
            else:
                model = MeanFieldNet(X.shape[1], outputs, scale="auto", dtype=torch.float64, **size)
                lambdas = self.lambda1, self.lambda2
                rows = standardised(model, (X, y), loss, weights, self.scale, lambdas)
                model = MeanFieldNet(
                    X.shape[1], outputs, scale=(rows.standard or model).scale, **size
                )
        if old is not None:
            same = self.num_particles in (None, old.num_particles)
            if not same or (old.out_features, self._raw) != (outputs, raw):
                raise ValueError(
                    "warm_start needs the outputs or classes, num_particles and kind of model of "
                    "the last fit. Set warm_start=False"
                )
            scale, model = model.scale, copy.deepcopy(old).requires_grad_()
            model.scale = model.scale if raw else scale
        model.to(self.device, torch.float32)
        optimizer = PSDCA(model, rows.data, loss=loss, seed=seed, warm_start=True, **rows.options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = optimizer.fit(max_epochs=epochs, progress=False)
        for warning in caught:
            message = f"{type(self).__name__}'s {warning.message}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        # In float64 a row's prediction does not depend on the rows that it is batched with.
        self.model_ = optimizer.gather().cpu().double().requires_grad_(False)
        self._describe(
            raw, rows.standard.maps if rows.standard else self.model_.standardisation, len(y)
        )
        self.lambda1_, self.lambda2_ = (optimizer.param_groups[0][f"lambda{k}"] for k in (1, 2))
        self.scale_ = model.scale
        self.converged_ = result.converged
        self.n_iter_ = result.epochs
        self.duality_gap_ = result.gap
        return optimizer

    def _describe(self, raw: bool, maps: Any, rows: int) -> None:
        """The standardisation as scalers. A `raw` model holds its own, and does not use them."""
        self._raw, self._reach = raw, REACH
        if raw:
            encoding, width = maps.encoding, self.n_features_in_
            first = slice(len(encoding.factor) - int(encoding.period.count_nonzero()))
            centre, factor = np.zeros((2, width))
            numbers = encoding.number_column[first].numpy()
            centre[numbers] = encoding.centre.sum(0)[first].numpy()
            factor[numbers], whole = encoding.factor[first].numpy(), 1.0
        else:
            centre, factor = maps.input_centre.sum(0).numpy(), maps.input_factor.numpy()
            # Columns that never varied count for nothing, and the others make up for them.
            self._varied = (factor > 0) * math.sqrt(len(factor) / max((factor > 0).sum(), 1))
            whole = self._varied * REACH / math.sqrt(len(factor))
        spread = np.divide(whole, factor, out=np.zeros_like(factor), where=factor > 0)
        self.scaler_ = _scaler(centre, spread, rows)
        if is_regressor(self):
            centre, spread = maps.output_centre.numpy(), maps.output_spread.numpy()
            self.target_scaler_, self._target_varied = _scaler(centre, spread, rows), spread > 0

    def _inputs(self, X: Any) -> Any:
        check_is_fitted(self, "model_")
        X = self._table(X, self._raw, reset=False)
        if self._raw:
            return X
        standard = np.asarray(self.scaler_.transform(X)) * self._varied
        return torch.tensor(standard * (self._reach / math.sqrt(X.shape[1])), device="cpu")


def _scaler(centre: Array, spread: Array, rows: int) -> StandardScaler:
    scaler = StandardScaler().fit([centre])
    scaler.var_, scaler.scale_ = spread**2, np.where(spread > 0, spread, 1)
    scaler.n_samples_seen_ = rows
    return scaler
