"""A neuron bound to the training inputs: features and their gradient, by autograd or closed form.

A map also fixes the coordinates in which particles move. We call a particle in those coordinates a
position.
"""

from torch_psdca.solvers.bounded.feature_maps.autograd import Autograd
from torch_psdca.solvers.bounded.feature_maps.base import FeatureMap
from torch_psdca.solvers.bounded.feature_maps.closed_form import ClosedForm

__all__ = ["Autograd", "ClosedForm", "FeatureMap"]
