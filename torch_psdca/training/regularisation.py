"""The default λ1 and λ2, and with `scale="auto"` the standardised problem that they refer to."""

import math
from typing import NamedTuple

from torch_psdca.data.standard import REACH, Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.model import MeanFieldNet
from torch_psdca.training import pilot

RIDGE = 1e-2  # nλ2/R². Less fits the rows more closely, and takes more epochs.
# Many rows to a feature can pin down a rougher function, so "auto" widens the prior with them.
ROWS_EACH, WIDEST = 75, 4.0

# Under this ridge logits grow, and the bound with them. Near it, particles split into many modes.
ROOMY, MOST_ROOM = 0.06, 2.5
OVER_SIZE = 1.5  # One logit's bound, over the kernel model's weights. Less splits the particles.
NOISIEST = 3.2  # That bound over √M, at most. More adds noise to the logit.


class Settings(NamedTuple):
    standard: Standard | None
    lambda1: float
    lambda2: float


def with_defaults(
    model: MeanFieldNet,
    rows: TrainingSet,
    lambda1: float | None,
    lambda2: float | None,
    kept: Standard | None = None,
    learnt: bool = False,
) -> Settings:
    """A `kept` standardisation stays as it is. Inputs are `learnt` if a backbone gives them."""
    standard, ridge = None, RIDGE * _factor(rows)
    scale, deviation = model.scale, REACH / math.sqrt(model.in_features)
    if model.standardisation is not None:
        standard = kept or Standard.measure(rows, model, learnt)
        scale, deviation = standard.scale, float(standard.maps.deviation)
        if lambda1 is None and lambda2 is None:
            if not (kept or learnt):
                widest = WIDEST / math.sqrt(pilot.crowding(len(rows.inputs)))
                deviation = min(max(len(rows.inputs) / (ROWS_EACH * model.in_features), 1), widest)
                standard = standard.widened(deviation)
            ridge, size = pilot.choose(standard.apply(rows), model, deviation)
            if not (kept or rows.loss.real):
                room = min(max(math.sqrt(ROOMY * _factor(rows) / ridge), 1), MOST_ROOM)
                standard = standard._replace(scale=max(standard.scale, room * scale))
            if not kept and rows.labels is not None and model.out_features == 1:
                needed = min(OVER_SIZE * size, NOISIEST * math.sqrt(model.num_particles))
                standard = standard._replace(scale=max(standard.scale, needed))
        scale = standard.scale
    ratio = 2 * deviation**2  # λ2/λ1.
    lambda2 = lambda2 or (ratio * lambda1 if lambda1 else ridge * scale**2 / len(rows.inputs))
    return Settings(standard, lambda1 or lambda2 / ratio, lambda2)


def _factor(rows: TrainingSet) -> float:
    """So that a loss and its multiples, such as MSELoss, have the same optimum."""
    return 1.0 if rows.loss.factors is None else float(rows.loss.factors.mean())
