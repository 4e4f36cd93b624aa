"""How much worse rows are predicted when all that are like them were left out of the fit.

Those are the rows of a new group, or the ones after some date. A ridge regression on random ReLU
features stands in for the model, since it can be fitted again in milliseconds.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sparse import Inputs, dense, moments
from torch_psdca.data import origins
from torch_psdca.data.standard import REACH
from torch_psdca.evidence.relevance import LEAST_RIDGE
from torch_psdca.solvers.automatic import FEWEST_ROWS, TRIAL_PARTICLES
from torch_psdca.tables.encoding import Time

GROUP_FOLDS = 10  # More leave out fewer groups at once, so the fits are more like the model.
CUTS = (0.35, 0.5, 0.65, 0.8, 0.9)  # A fit takes the earliest rows up to each of these shares,
AHEAD = 0.3  # and is tried on this share more.
# A trend is followed past the last date if that leaves less than this share of the square error
# after every cut. A level that only wanders seldom does.
TREND_GAIN = 0.9
RECENT = 0.08  # Any other is held at its mean on this share of the rows. Less is noisier.


class Later(NamedTuple):
    """Some rows after a cut: how far after it, and their square errors, `[rows, K]`.

    `usual` are those of a fit that left out each row alone.
    """

    horizons: Tensor
    squares: Tensor
    usual: Tensor


class _Fit(NamedTuple):
    """Ridge regressions for every ridge. `slopes` is `[ridges, directions, K]`."""

    centre: Tensor
    mean: Tensor
    directions: Tensor
    shrinkage: Tensor
    slopes: Tensor

    def predictions(self, features: Tensor) -> Tensor:
        return self.mean + (features - self.centre) @ self.directions @ self.slopes


class _Cut(NamedTuple):
    """A `fit` on the rows up to some date, with masks of the last of those and of some after."""

    fit: _Fit
    is_recent: Tensor
    is_later: Tensor
    horizons: Tensor


def is_recent(times: Tensor) -> Tensor:
    return times >= times.nanquantile(1 - RECENT)


class Backtest:
    """On standardised `inputs` and their `targets`, `[n, K]`, with weights `[n, 1]` of mean 1."""

    def __init__(self, inputs: Inputs, targets: Tensor, weights: Tensor) -> None:
        self._inputs = inputs.to("cpu").to(torch.float32)
        self._targets = targets.cpu().double()
        self._weights = weights.cpu().double()
        centre, variance = moments(self._inputs)
        shape = (len(centre) + 1, TRIAL_PARTICLES)
        draws = torch.randn(shape, generator=fixed_stream(), device="cpu")
        self._hidden = draws[:-1] * float((REACH / variance.sum().sqrt()).nan_to_num(0, 0))
        self._biases = draws[-1] - centre.float() @ self._hidden
        self._features = self._features_of(self._inputs)
        three_a_decade = torch.logspace(0, 7, 22, dtype=torch.float64, device="cpu")
        self._ridges = LEAST_RIDGE * len(targets) * three_a_decade

        everything = self._fitted(torch.ones(len(targets), dtype=torch.bool, device="cpu"))
        coordinates = (self._features - everything.centre) @ everything.directions
        leverage = self._weights * (
            coordinates.square() @ everything.shrinkage.T + 1 / len(targets)
        )
        residuals = everything.predictions(self._features) - self._targets
        self._left_out = (residuals / (1 - leverage.T[:, :, None]).clamp(min=1e-12)).square()
        self._ridge = self._best(self._left_out)

    def excess_of_groups(self, groups: Tensor) -> Tensor:
        """Of the mean square error on new groups, over that on new rows of known ones, `[K]`."""
        folds = origins.folds(groups.unique(return_inverse=True)[1], GROUP_FOLDS)
        squares = self._left_out.clone()
        for fold in folds.unique():
            is_out = folds == fold
            if not is_out.all():
                predictions = self._fitted(~is_out).predictions(self._features[is_out])
                squares[:, is_out] = (predictions - self._targets[is_out]).square()
        best = self._best(squares)
        return (self._weights * (squares[best] - self._left_out[best])).mean(0).clamp(min=0)

    def later(self, times: Tensor, time: Time) -> Iterator[Later]:
        """After each cut, with the inputs of this `time` as they would be past the last date."""
        for cut in self._cuts(times):
            yield self._tried(cut, time)

    def has_trend(self, times: Tensor, time: Time) -> bool:
        """Whether later rows gain if the time's number goes on rising."""
        for cut in self._cuts(times):
            going_on = self._tried(cut, time._replace(is_held=False)).squares.sum()
            held = self._tried(cut, time._replace(is_held=True)).squares.sum()
            if not going_on < TREND_GAIN * held:
                return False
        return True

    def _cuts(self, times: Tensor) -> Iterator[_Cut]:
        present = times[~times.isnan()]
        for share in CUTS if len(present) else ():
            start, stop = present.quantile(present.new_tensor([share, min(share + AHEAD, 1)]))
            is_earlier = times <= start
            is_later = (times > start) & (times <= stop)
            if is_earlier.sum() >= FEWEST_ROWS and is_later.any():
                yield _Cut(
                    fit=self._fitted(is_earlier),
                    is_recent=is_recent(times.where(is_earlier, torch.nan)),
                    is_later=is_later,
                    horizons=times[is_later] - start,
                )

    def _tried(self, cut: _Cut, time: Time) -> Later:
        recent = dense(self._inputs)[cut.is_recent]
        inputs = dense(self._inputs)[cut.is_later]
        if time.is_held:
            inputs[:, time.ramps] = recent[:, time.ramps].mean(0)
            inputs[:, time.number] = recent[:, time.number].mean()
        else:
            inputs[:, time.ramps] = recent[:, time.ramps].amax(0)
        predictions = cut.fit.predictions(self._features_of(inputs))[self._ridge]
        errors = predictions - self._targets[cut.is_later]
        weights = self._weights[cut.is_later]
        return Later(
            horizons=cut.horizons,
            squares=weights * errors.square(),
            usual=weights * self._left_out[self._ridge, cut.is_later],
        )

    def _features_of(self, inputs: Inputs) -> Tensor:
        activations = functional.relu(inputs @ self._hidden + self._biases)
        return activations.double() / math.sqrt(TRIAL_PARTICLES)

    def _fitted(self, rows: Tensor) -> _Fit:
        weights = self._weights[rows]
        centre = weights.T @ self._features[rows] / weights.sum()
        mean = weights.T @ self._targets[rows] / weights.sum()
        features = self._features[rows] - centre
        weighted = weights * features
        eigenvalues, directions = torch.linalg.eigh(weighted.T @ features)
        shrinkage = 1 / (eigenvalues.clamp(min=0) + self._ridges[:, None])
        correlations = directions.T @ (weighted.T @ self._targets[rows])
        return _Fit(centre, mean, directions, shrinkage, shrinkage[:, :, None] * correlations)

    def _best(self, squares: Tensor) -> int:
        """The ridge with the least of these errors, `[ridges, n, K]`."""
        return int((self._weights * squares).sum((1, 2)).argmin())
