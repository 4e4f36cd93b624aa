"""What the evidence hands to a family, for it to choose its own scale under `scale="auto"`."""

import math
from typing import NamedTuple

from torch import Tensor

from torch_psdca.core.sparse import Inputs
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet

# Settings are tried on a small network and a few rows. More of either see finer structure, in more
# time. Under the fewest rows, trying says too little, and a default stands.
TRIAL_PARTICLES = 256
TRIAL_ROWS = 2000
FEWEST_ROWS = 20

# R grows by this times √K for K outputs, since gates shrink them and share out the particles.
GATE_ROOM = 1.3


class EvidenceFit(NamedTuple):
    """What the marginal likelihood makes of a ridge regression on particles from the prior.

    Attributes:
        ridge: nλ2/R².
        amplitude: The root mean square output weight that it expects.
        output_weights: A factor on each output's loss, with which one ridge suits them all.
        predictions: Of that regression, on the CPU.
        crowding: Its effective dimensions, over its particles.
        most_ridge: The ridge under which a model with no intercept still reaches the best constant.
    """

    ridge: float
    amplitude: float
    output_weights: Tensor
    predictions: Tensor
    crowding: float
    most_ridge: float


class TrialRows(NamedTuple):
    """The raw `sample` that settings are chosen on, and its standardised `inputs`.

    For a built-in neuron they have a column of ones, and unless they are sparse they are in the
    `basis`. The sample stands for a `total` of rows, which `are_many` if the family says so.
    """

    sample: TrainingSet
    inputs: Inputs
    basis: Tensor | None
    total: int
    are_many: bool


class Scaled(NamedTuple):
    """A standardisation with its R. The `work` is in single-particle gradients on the sample."""

    standard: Standard
    work: float = 0.0


def gate_room(outputs: int) -> float:
    return GATE_ROOM * math.sqrt(outputs) if outputs > 1 else 1
