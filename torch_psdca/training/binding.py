"""Binds a model's neuron to rows, in the coordinates and chunks that a run takes them in."""

from torch import Tensor

from torch_psdca.data.memory import Budget
from torch_psdca.feature_maps import Autograd, ClosedForm, FeatureMap
from torch_psdca.feature_maps.chunked import Chunked
from torch_psdca.neurons import kind_of


def bind(budget: Budget, inputs: Tensor, scale: float, basis: Tensor | None) -> FeatureMap:
    """Without a `basis`, positions are the user's particles, and autograd differentiates."""
    neuron, outputs = kind_of(budget.model.neuron), budget.model.out_features
    if basis is None:
        return chunked(budget, Autograd(neuron, inputs, outputs, scale))
    built_in, basis = neuron.built_in("rotation"), basis.to(inputs.device)
    return chunked(budget, ClosedForm.rotate(built_in, inputs, basis, outputs, scale))


def chunked(budget: Budget, whole: Autograd | ClosedForm) -> FeatureMap:
    chunk = budget.chunk(rows := len(whole.inputs))
    return whole if chunk is None else Chunked(whole, chunk, budget.columns(rows))
