"""The bounded model of an estimator that is given `scale` or a λ. It works on standardised rows."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch_psdca.data.memory import Budget
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.evidence.settings import Selection
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.training.context import plain_mode


class Standardised(NamedTuple):
    standard: Standard | None
    data: tuple[Any, Any]
    options: dict[str, Any]


def standardised(
    model: MeanFieldNet,
    data: tuple[Any, Any],
    loss: str,
    weights: Any,
    scale: float | None,
    lambdas: tuple[float | None, float | None],
) -> Standardised:
    """For a `model` with scale="auto". What is not given is chosen as that would choose it."""
    with plain_mode(model):
        rows = Source.read(Budget(model, model.num_particles), data, loss, weights).given
        selection = Selection(model, rows, len(rows), model.num_particles)
        standard, lambda1, lambda2, _ = replace(selection, scale=scale).settings(*lambdas)
        assert standard is not None
        standard.warn_of_losses(rows.loss)
        rows = standard.apply(rows)
    pair = rows.inputs.whole().float(), rows.loss.targets if rows.labels is None else rows.labels
    options = {"lambda1": lambda1, "lambda2": lambda2, "sample_weight": rows.shares}
    return Standardised(standard, pair, options)
