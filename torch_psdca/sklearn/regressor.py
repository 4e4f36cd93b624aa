"""The regressor."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import MultiOutputMixin, RegressorMixin

from torch_psdca.core.deadline import Deadline
from torch_psdca.deployment.calibration import FEWEST_ROWS
from torch_psdca.deployment.predictive import Predictive
from torch_psdca.losses.quantile import Quantile
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import Neuron
from torch_psdca.optimizer import PSDCA
from torch_psdca.sklearn.base import Array, Estimator, Objective, Rows

WITH_BAND = ("squared", "huber")
LOSSES = (*WITH_BAND, "poisson", "quantile")


class MeanFieldRegressor(MultiOutputMixin, RegressorMixin, Estimator):  # type: ignore[misc]
    """A mean-field network for one or several real targets.

    With the default `neuron` it takes a table as it is. It chooses every setting that is not given.
    `loss` is "squared", "huber", "poisson" for a rate, or "quantile". `quantile` is that one's
    level, or a list of them.
    """

    _target_shape: tuple[int, ...]
    _predictive: Predictive | None
    _fitted_loss = "squared"

    def __init__(
        self,
        *,
        loss: str = "squared",
        quantile: float | Sequence[float] = 0.5,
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
        self.quantile = quantile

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

        `validation` is a pair of held-out rows, for the stop and the band.
        """
        deadline = Deadline.after(self.max_seconds)
        if self.loss not in LOSSES:
            raise ValueError(f"loss must be one of {list(LOSSES)}, got {self.loss!r}")
        rows = self._checked(
            X, y, sample_weight, groups, validation, multi_output=True, y_numeric=True
        )
        target_shape = rows.y.shape[1:]
        rows = rows.with_targets(lambda y: y.reshape(len(y), -1).astype(np.float64))
        objective = Objective(self.loss, outputs=rows.y.shape[1])
        levels = Quantile.at(self.quantile).levels
        if self.loss == "quantile":
            objective = Objective(self.loss, outputs=len(levels), quantile=levels)
            target_shape = np.shape(self.quantile) or target_shape

        def further(optimizer: PSDCA, model: MeanFieldNet) -> dict[str, Any]:
            band = _band(optimizer, model, rows) if self.loss in WITH_BAND else None
            return {"_target_shape": target_shape, "_predictive": band, "_fitted_loss": self.loss}

        self._fit(rows, objective, deadline, further)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """With `return_std`, also the deviation of the target, which includes its noise."""
        inputs = self._inputs(X)
        if not return_std:
            outputs = self.model_(inputs)
            return self._shaped(outputs.exp() if self._fitted_loss == "poisson" else outputs)
        if self._fitted_loss not in WITH_BAND:
            raise ValueError(
                f"return_std needs a loss among {list(WITH_BAND)}. The predictions of "
                f"{self._fitted_loss!r} give the distribution already"
            )
        if self._predictive is None:
            raise ValueError(f"return_std needs a fit on at least {FEWEST_ROWS} rows. Fit again")
        means, deviations = self._predictive(inputs)
        return self._shaped(means), self._shaped(deviations)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        tags.target_tags.multi_output = self.loss != "quantile"
        return tags

    def _shaped(self, outputs: torch.Tensor) -> Array:
        """As the targets were given."""
        return outputs.numpy().reshape(-1, *self._target_shape)


def _band(optimizer: PSDCA, model: MeanFieldNet, rows: Rows) -> Predictive | None:
    if np.count_nonzero(rows.weights) < FEWEST_ROWS:
        return None
    has_enough = rows.validation is not None and len(rows.validation[1]) >= FEWEST_ROWS
    band = optimizer.predictive(rows.validation if has_enough else None)
    band.model = model  # One copy serves both.
    return band.cpu().double()
