"""One estimator's fit: standardise, choose the settings, calibrate, and train on all rows."""

import warnings
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import training_set
from torch_psdca.deployment.predictive import FEWEST_ROWS, Predictive
from torch_psdca.model import MeanFieldNet
from torch_psdca.optimizer import PSDCA
from torch_psdca.training.context import plain_mode
from torch_psdca.training.record import FitResult
from torch_psdca.training.regularisation import with_defaults

MOST_ROWS = 6000  # In the first fit, with its held-out rows. More calibrate a large set better.


class Fitted(NamedTuple):
    """`model` and `predictive` map standardised inputs to standardised outputs."""

    standard: Standard
    lambdas: tuple[float, float]
    model: MeanFieldNet
    predictive: Predictive | None
    result: FitResult
    warning: str | None


@dataclass(frozen=True)
class Task:
    """`held_out` is the share of the rows that calibrates the error bars."""

    loss: str
    outputs: int
    num_particles: int
    max_epochs: int
    held_out: float
    device: str | torch.device
    seed: int

    def fit(
        self,
        x: Tensor,
        y: Tensor,
        weights: Tensor,
        scale: float | None,
        lambda1: float | None,
        lambda2: float | None,
    ) -> Fitted:
        """What is not given is chosen as `scale="auto"` chooses it."""
        shape = self._model(x.shape[1], "auto", self.num_particles).double()
        with plain_mode(shape):
            rows = training_set(x, y, shape, self.loss, weights)
            measured = Standard.measure(rows, shape)._replace(scale=scale) if scale else None
            standard, lambda1, lambda2 = with_defaults(shape, rows, lambda1, lambda2, measured)
            assert standard is not None
            standard.warn_of_losses(rows)
            standardised = standard.apply(rows)
        x = standardised.inputs.float()
        y = y if rows.labels is not None else standardised.loss.targets
        model = self._model(x.shape[1], standard.scale, self.num_particles).to(self.device)

        def start(taken: Tensor | slice) -> PSDCA:
            # nλ2 acts as a prior does, so it stays as it is on fewer rows.
            times = len(x) / len(x[taken])
            return PSDCA(
                model,
                (x[taken], y[taken]),
                loss=self.loss,
                lambda1=times * lambda1,
                lambda2=times * lambda2,
                seed=self.seed,
                sample_weight=weights[taken],
                warm_start=True,
            )

        order = torch.randperm(
            len(x), generator=torch.Generator().manual_seed(self.seed), device="cpu"
        )[:MOST_ROWS]
        held, rest = order.tensor_split([int(self.held_out * len(order))])
        noise = predictive = None
        if len(held) >= FEWEST_ROWS:
            _fit(first := start(rest), self.max_epochs)
            noise = first.predictive((x[held], y[held])).noise
        result, warning = _fit(optimizer := start(slice(None)), self.max_epochs)
        if noise is not None:
            predictive = optimizer.predictive((x[held], y[held]))
            predictive.noise = noise
        return Fitted(standard, (lambda1, lambda2), model, predictive, result, warning)

    def _model(self, inputs: int, scale: float | Literal["auto"], particles: int) -> MeanFieldNet:
        with torch.random.fork_rng(devices=[]):  # The first step replaces these draws anyway.
            return MeanFieldNet(
                inputs,
                self.outputs,
                num_particles=particles,
                scale=scale,
                device="cpu",
                dtype=torch.float32,
            )


def _fit(optimizer: PSDCA, max_epochs: int) -> tuple[FitResult, str | None]:
    """With its warning, which scikit-learn's users expect under another class."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = optimizer.fit(max_epochs=max_epochs, progress=False)
    return result, " ".join(str(warning.message) for warning in caught) or None
