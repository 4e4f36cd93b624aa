"""The one place that names both families. The neuron picks one, and nothing else asks."""

from typing import cast

from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import Neuron, kind_of
from torch_psdca.solvers.bounded.family import BoundedFamily
from torch_psdca.solvers.family import Family, Options
from torch_psdca.solvers.solved.family import SolvedFamily


def family_for(neuron: Neuron) -> type[Family]:
    family = SolvedFamily if kind_of(neuron).has_output_weights else BoundedFamily
    # A family takes only its own problems and states. Its callers see those as plain ones, and hand
    # back only what the same family gave them.
    return cast(type[Family], family)


def family_of(model: MeanFieldNet, options: Options | None = None) -> Family:
    return family_for(model.neuron)(model, options or Options())
