"""The automatic scale of bounded neurons.

They cannot grow to make up for their prior. So their R is only a few amplitudes, which learns
features strongly, and the prior widens where real targets use up the random features.
"""

import math
from typing import NamedTuple

from torch import Tensor

from torch_psdca.data.spread import ROOM
from torch_psdca.data.standard import Standard
from torch_psdca.losses import RowLoss
from torch_psdca.network.neurons import Kind
from torch_psdca.solvers.automatic import EvidenceFit, gate_room

AMPLITUDES = 2.8  # R is so many times the output weight that the evidence expects.
WIDEST_PRIOR = 2.0  # The prior's deviation, once the fit uses half of its particles' dimensions.
# The most that R/√M may be, for standardised targets and for logits. More adds Monte Carlo noise.
NOISIEST = 0.4
NOISIEST_LOGIT = 3.2


def scaled(
    standard: Standard, fit: EvidenceFit, ridge: float, loss: RowLoss, particles: int
) -> Standard:
    """With R and the prior's deviation. Smaller inputs make up for a `ridge` under the fit's."""
    room = gate_room(len(fit.output_weights))
    deviation = WIDEST_PRIOR ** (min(2 * fit.crowding, 1) ** 2) if loss.real else 1
    noisiest = NOISIEST_LOGIT if loss.base.on_labels else NOISIEST * deviation
    scale = min(AMPLITUDES * fit.amplitude, noisiest * room * particles**0.5)
    largest_prediction = float(fit.predictions.abs().max())
    scale = max(scale, ROOM * largest_prediction * room)  # R is such a neuron's bound too.
    standard = standard.stretched(math.sqrt(ridge / fit.ridge))
    return standard.changed(deviation=deviation)._replace(scale=scale)


class FirstOutput(NamedTuple):
    """A neuron with so many `outputs`, of which it gives the first."""

    neuron: Kind
    outputs: int

    def num_parameters(self, in_features: int, out_features: int) -> int:
        return self.neuron.num_parameters(in_features, self.outputs)

    def __call__(self, particles: Tensor, inputs: Tensor, /) -> Tensor:
        activations, gates = self.neuron.factors(particles, inputs, self.outputs)
        return activations[:, :, 0] * gates[:, :1]
