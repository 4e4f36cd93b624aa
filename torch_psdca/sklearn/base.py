"""What the estimators share: their checks, their fit and its attributes."""

import copy
import math
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from torch_psdca.arguments import count, non_negative, positive
from torch_psdca.core.deadline import Deadline
from torch_psdca.core.sparse import is_sparse
from torch_psdca.data.arrays import sample_weights
from torch_psdca.network.model import MeanFieldNet, columns_of, fix_scale, for_serving
from torch_psdca.network.neurons import Neuron, kind_of
from torch_psdca.optimizer import PSDCA, kept_shortfalls, so_far, with_options
from torch_psdca.sklearn.migrations import migrated
from torch_psdca.tables.frames import Names, column_names, is_frame, row_count, table_of
from torch_psdca.tables.targets import without_text
from torch_psdca.tables.tensors import as_sparse_rows, require_aligned, require_unmasked
from torch_psdca.training.record import FitResult

MAX_EPOCHS = 200  # By default.
_GLOBAL_GENERATOR = threading.Lock()  # Or one thread could put back another's state.

Array = NDArray[Any]
# An estimator's own fitted attributes, from the optimizer and the model that it has trained.
Further = Callable[[PSDCA, MeanFieldNet], dict[str, Any]]


class Objective(NamedTuple):
    """The `loss` and `quantile` of `PSDCA`, for a model with so many `outputs`."""

    loss: str
    outputs: int
    quantile: float | tuple[float, ...] = 0.5


class Rows(NamedTuple):
    """`columns` has scikit-learn's fitted attributes that describe X."""

    X: Any
    y: Array
    weights: Array
    groups: Any
    validation: tuple[Any, Array] | None
    columns: dict[str, Any]

    def with_targets(self, convert: Callable[[Array], Array]) -> "Rows":
        if self.validation is None:
            return self._replace(y=convert(self.y))
        X, y = self.validation
        return self._replace(y=convert(self.y), validation=(X, convert(y)))


class Estimator(BaseEstimator):  # type: ignore[misc]
    model_: MeanFieldNet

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
        warm_start: bool = False,
        verbose: bool = False,
    ) -> None:
        self.neuron = neuron
        self.num_particles = num_particles
        self.scale = scale
        self.lambda1 = lambda1
        self.lambda2 = lambda2
        self.validation_fraction = validation_fraction
        self.max_epochs = max_epochs
        self.max_seconds = max_seconds
        self.device = device
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose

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

    def _checked(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        validation: Any,
        **target_options: bool,
    ) -> Rows:
        for name in ("scale", "lambda1", "lambda2"):
            if getattr(self, name) is not None:
                positive(name, getattr(self, name))
        fraction = self.validation_fraction
        if fraction is not None and non_negative("validation_fraction", fraction) >= 1:
            raise ValueError(f"validation_fraction must be under 1, got {fraction}")
        require_aligned(X=X, y=y, sample_weight=sample_weight, groups=groups)
        require_unmasked(y, "y")
        # On copies, so that the last fit stays whole until the next one has a model.
        y = self._targets(y, **target_options)
        checker = copy.copy(self)
        X = checker._table(X, self._encodes_columns, reset=not self._goes_on)
        names = ("n_features_in_", "feature_names_in_")
        columns = {name: getattr(checker, name) for name in names if hasattr(checker, name)}
        check_consistent_length(range(row_count(X)), y)
        weights = 1.0 if sample_weight is None else sample_weight
        if np.isscalar(weights):
            weights = np.full(y.shape[0], weights)
        if validation is not None:
            validation = checker._checked_validation(validation, y, **target_options)
        weights = sample_weights(weights, y.shape[0]).numpy()
        return Rows(
            X=X, y=y, weights=weights, groups=groups, validation=validation, columns=columns
        )

    def _checked_validation(
        self, validation: Any, like: Array, **options: bool
    ) -> tuple[Any, Array]:
        """`like` is the training rows' y."""
        if not (isinstance(validation, (tuple, list)) and len(validation) == 2):
            raise ValueError(f"validation must be a pair (X, y), got {type(validation).__name__}")
        X, y = validation
        try:
            require_aligned(X=X, y=y)
            require_unmasked(y, "y")
            y = self._targets(y, **options)
            X = self._table(X, self._encodes_columns, reset=False)
            check_consistent_length(range(row_count(X)), y)
        except ValueError as error:
            raise ValueError(f"the validation rows cannot be used: {error}") from error
        found = math.prod(y.shape[1:])
        wanted = math.prod(like.shape[1:])
        if found != wanted:
            raise ValueError(f"the validation y has {found} values a row, not {wanted}")
        return X, y

    def _targets(self, y: Any, **options: bool) -> Any:
        if options.get("y_numeric"):
            y = without_text(y)
        return validate_data(clone(self), y=y, **options)

    def _inputs(self, X: Any) -> Any:
        """For the fitted model."""
        if "model_" not in vars(self):  # It takes a twentieth of a row's prediction to say so.
            check_is_fitted(self, "model_")
        return self._table(X, columns_of(self.model_).kinds is not None, reset=False)

    def _table(self, X: Any, is_encoded: bool, reset: bool) -> Any:
        """One that `is_encoded` may hold anything that `for_data` takes."""
        if isinstance(X, torch.Tensor) and is_sparse(X):  # scikit-learn takes only SciPy's.
            rows = as_sparse_rows(X.cpu(), "X")
            X = csr_array((rows.values, rows.columns, rows.starts), rows.shape)
        if not is_encoded:
            require_unmasked(X, "X")
            return validate_data(self, X, dtype=np.float64, accept_sparse="csr", reset=reset)
        if isinstance(X, (list, tuple, dict)) and len(X):
            return self._listed(X, reset)
        if is_frame(X) and all(X.shape):
            if not reset and self._was_fitted_on(column_names(X)):
                return X  # scikit-learn's check would take as long as a row's prediction.
            return validate_data(self, X, skip_check_array=True, reset=reset)
        if np.ma.isMaskedArray(X):
            X = np.ma.filled(X.astype(object), np.nan)
        return validate_data(
            self, X, reset=reset, dtype=None, accept_sparse="csr", ensure_all_finite=False
        )

    def _listed(self, X: Any, reset: bool) -> Any:
        """Rows or dicts stay as they are, since NumPy would give all their cells one type."""
        table = table_of(X)
        width = len(table.columns)
        if reset:
            self.n_features_in_ = width
            self.__dict__.pop("feature_names_in_", None)
            if table.names:
                self.feature_names_in_ = np.array(table.names, object)
        elif not table.names:
            validate_data(self, np.empty((1, width)), skip_check_array=True, reset=False)
        return X

    def _was_fitted_on(self, names: Names) -> bool:
        return names == tuple(getattr(self, "feature_names_in_", ()))

    def _fit(self, rows: Rows, objective: Objective, deadline: Deadline, further: Further) -> None:
        """Ctrl-C leaves the best model so far. Before the first epoch it leaves the last fit's."""
        epochs = MAX_EPOCHS if self.max_epochs is None else count("max_epochs", self.max_epochs)
        optimizer = self._optimizer(rows, objective, deadline)
        shortfalls = kept_shortfalls(optimizer)
        try:
            result = optimizer.fit(
                max_epochs=epochs, progress=bool(self.verbose), validation=rows.validation
            )
        except KeyboardInterrupt:
            result = so_far(optimizer)
            if result.epochs:
                self._keep(optimizer, rows, result, further)
            raise
        self._keep(optimizer, rows, result, further)
        for shortfall in shortfalls:
            warnings.warn(f"{type(self).__name__}'s {shortfall}", ConvergenceWarning, stacklevel=3)

    def _optimizer(self, rows: Rows, objective: Objective, deadline: Deadline) -> PSDCA:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        model = self._new_model(rows.X, objective.outputs)
        if self._goes_on:
            model = self._last_model(like=model)
        fix_scale(model, self.scale)
        if rows.validation is not None:  # A cell of the wrong kind is refused before any work.
            columns_of(model).codes(rows.validation[0], "the validation X")
        return with_options(held_out=self.validation_fraction, deadline=deadline)(
            model.to(self.device, torch.float32),
            (rows.X, rows.y),
            loss=objective.loss,
            quantile=objective.quantile,
            lambda1=self.lambda1,
            lambda2=self.lambda2,
            seed=seed,
            sample_weight=rows.weights,
            groups=rows.groups,
        )

    def _keep(self, optimizer: PSDCA, rows: Rows, result: FitResult, further: Further) -> None:
        """All attributes are made first, so that none is of another fit than the rest."""
        model = for_serving(optimizer.gather())
        attributes = further(optimizer, model) | {
            "model_": model,
            "scale_": model.scale,
            "lambda1_": optimizer.param_groups[0]["lambda1"],
            "lambda2_": optimizer.param_groups[0]["lambda2"],
            "converged_": result.converged,
            "reason_": result.reason,
            "n_iter_": result.epochs,
            "duality_gap_": result.gap,
        }
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(attributes | rows.columns)

    def _new_model(self, X: Any, outputs: int) -> MeanFieldNet:
        size: dict[str, Any] = {"num_particles": self.num_particles, "device": "cpu"}
        # The first step replaces these draws anyway.
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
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
