"""A neuron bound to the inputs: its features and their gradient, by autograd or in closed form."""

from torch_psdca.solvers.bounded.feature_maps.autograd import Autograd
from torch_psdca.solvers.bounded.feature_maps.base import FeatureMap
from torch_psdca.solvers.bounded.feature_maps.chunked import Chunked, unchunked
from torch_psdca.solvers.bounded.feature_maps.closed_form import ClosedForm

__all__ = ["Autograd", "Chunked", "ClosedForm", "FeatureMap", "unchunked"]
