"""Neurons: functions of one particle and one input."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor

from torch_psdca.core.sparse import Inputs, SparseRows, dense
from torch_psdca.network.features import Features


class Neuron(Protocol):
    """What `MeanFieldNet` needs of a user's neuron. Autograd differentiates it."""

    def num_parameters(self, in_features: int, out_features: int) -> int:
        """p, the length of a particle."""

    def __call__(self, particles: Tensor, inputs: Tensor, /) -> Tensor:
        """Map particles `[M, p]` and inputs `[n, d]` to `[M, n]` or `[M, n, K]`."""


class Kind(ABC):
    """A neuron, with what training may assume of it.

    Attributes:
        name: What a checkpoint calls it, and `code` what a model's `state_dict` does.
        closed_form: Whether it is a `BuiltIn`, which needs no autograd.
        has_output_weights: Whether its last K parameters are free output weights. If not, it
            promises to stay within ±1.
        homogeneous: Whether scaling its hidden weights scales its value alike, as with ReLU.
    """

    name: str
    code = 0
    closed_form = False
    has_output_weights = False
    homogeneous = False

    @property
    def may_break_bound(self) -> bool:
        """Whether it promises to stay within ±1, and only its author vouches for that."""
        return not (self.closed_form or self.has_output_weights)

    @abstractmethod
    def num_parameters(self, in_features: int, out_features: int) -> int: ...

    @abstractmethod
    def factors(self, particles: Tensor, inputs: Inputs, out_features: int) -> Features:
        """Its values, at a scale of 1. Differentiable."""

    def hidden(self, weights: Tensor, inputs: Inputs) -> Tensor:
        """φ, `[M, n]`, from all of a particle but its output weights."""
        with_one_output = torch.nn.functional.pad(weights, (0, 1))
        return self.factors(with_one_output, inputs, 1).activations[:, :, 0]

    def built_in(self, use: str) -> "BuiltIn":
        if not isinstance(self, BuiltIn):
            raise TypeError(f"{use} needs a built-in neuron, and {self!r} is not one")
        return self


class Custom(Kind):
    """A user's bounded neuron."""

    def __init__(self, neuron: Neuron) -> None:
        self.neuron = neuron
        self.name = type(neuron).__name__.lower()

    def num_parameters(self, in_features: int, out_features: int) -> int:
        return self.neuron.num_parameters(in_features, out_features)

    def factors(self, particles: Tensor, inputs: Inputs, out_features: int) -> Features:
        values = self.neuron(particles, dense(inputs))
        expected = (particles.shape[0], inputs.shape[0], out_features)
        activations = values[:, :, None] if values.ndim == 2 else values
        if activations.shape != expected:
            raise ValueError(
                f"the neuron returned shape {tuple(values.shape)}, where [particles, rows, "
                f"outputs] is {expected}"
            )
        gates = particles.new_ones(expected[0], out_features)
        return Features(activations.to(particles.dtype), gates)

    def __repr__(self) -> str:
        return type(self.neuron).__name__


class Readout(Custom):
    """A neuron of your own, with an output weight for each output that training solves for.

    Output k is `scale`·a_k·neuron(θ, x), and a particle is θ, a_1 … a_K.

    Args:
        neuron: It has `num_parameters(in_features, 1)`, and maps θ, `[M, p]`, and inputs `[n, d]`
            to one value for each row, `[M, n]`. That may grow as fast as ‖θ‖.
    """

    has_output_weights = True

    def __init__(self, neuron: Neuron) -> None:
        super().__init__(resolve_neuron(neuron, 1))
        self.name = f"readout({self.name})"

    def num_parameters(self, in_features: int, out_features: int) -> int:
        return self.neuron.num_parameters(in_features, 1) + out_features

    def factors(self, particles: Tensor, inputs: Inputs, out_features: int) -> Features:
        weights = particles[:, :-out_features]
        output_weights = particles[:, -out_features:]
        return Features(super().factors(weights, inputs, 1).activations, output_weights)

    def __call__(self, particles: Tensor, inputs: Tensor, /) -> Tensor:
        outputs = particles.shape[1] - self.num_parameters(inputs.shape[1], 0)
        return self.factors(particles, inputs, outputs).dense().squeeze(2)

    def __repr__(self) -> str:
        return f"Readout({super().__repr__()})"


class BuiltIn(Kind):
    """gate_k(r)·activation(w·x + b) for output k. A particle is w, b and then r, its tail."""

    closed_form = True
    layer: type[torch.nn.Module] = torch.nn.Tanh  # The activation.

    @abstractmethod
    def gates(self, tails: Tensor) -> Tensor:
        """The gates, `[M, K]`."""

    @abstractmethod
    def gate_slopes(self, gates: Tensor, scale: float = 1.0) -> Tensor:
        """The derivatives of these gates, which include `scale`, by their tails."""

    @abstractmethod
    def backward(self, features: Features, duals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The gradients of Σ_i g_i·h_i by the activations, `[M, n]`, and by the tails."""

    def activate(self, sums: Tensor) -> Tensor:
        return sums.tanh()

    def activate_(self, sums: Tensor) -> Tensor:
        return sums.tanh_()

    def activate_doubled_(self, doubled: Tensor) -> Tensor:
        """The activation, from twice w·x + b, in place and outside autograd.

        It goes by the sigmoid, since PyTorch's CPU tanh can take eight times as long.
        """
        return torch.add(doubled.new_full((), -1), doubled.sigmoid_(), alpha=2, out=doubled)

    def times_slopes(self, values: Tensor, activations: Tensor) -> Tensor:
        """`values` times the activation's derivative, where it gave these `activations`.

        A subclass may overwrite the `values`.
        """
        product: Tensor = torch.ops.aten.tanh_backward(values, activations)
        return product

    def factors(self, particles: Tensor, inputs: Inputs, out_features: int = 1) -> Features:
        width = inputs.shape[1]
        biases = particles[:, width, None]
        if isinstance(inputs, SparseRows):
            sums = (inputs @ particles[:, :width].T).T + biases
        else:
            sums = torch.addmm(biases, particles[:, :width], inputs.T)
        tails = particles[:, width + 1 :]
        return Features(self.activate(sums)[:, :, None], self.gates(tails))

    def __call__(self, particles: Tensor, inputs: Tensor, /) -> Tensor:
        activations, gates = self.factors(particles, inputs)
        return (activations * gates[:, None]).squeeze(2)

    def __repr__(self) -> str:
        return repr(self.name)


class Tanh(BuiltIn):
    """tanh(w·x + b)."""

    name = "tanh"
    code = 1

    def num_parameters(self, in_features: int, out_features: int) -> int:
        if out_features != 1:
            raise ValueError(
                f'the "tanh" neuron has one output. Use neuron="gated" for '
                f"out_features={out_features}"
            )
        return in_features + 1

    def gates(self, tails: Tensor) -> Tensor:
        return tails.new_ones(tails.shape[0], 1)

    def gate_slopes(self, gates: Tensor, scale: float = 1.0) -> Tensor:
        return gates[..., :0]

    def backward(self, features: Features, duals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        by_activations = (scale * duals.T).expand(len(features.gates), -1)
        return by_activations, features.gates[:, :0]


class Gated(BuiltIn):
    """tanh(r_k)·tanh(w·x + b) for output k."""

    name = "gated"
    code = 2

    def num_parameters(self, in_features: int, out_features: int) -> int:
        return in_features + 1 + out_features

    def gates(self, tails: Tensor) -> Tensor:
        return tails.tanh()

    def gate_slopes(self, gates: Tensor, scale: float = 1.0) -> Tensor:
        return scale - gates.square() / scale

    def backward(self, features: Features, duals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        activations, gates = features
        by_activations = gates @ duals.T
        by_gates = activations[:, :, 0] @ duals
        return by_activations, by_gates * self.gate_slopes(gates, scale)


class ReLU(Gated):
    """a_k·relu(w·x + b) for output k."""

    name = "relu"
    code = 3
    has_output_weights = True
    homogeneous = True
    layer = torch.nn.ReLU

    def gates(self, tails: Tensor) -> Tensor:
        return tails

    def gate_slopes(self, gates: Tensor, scale: float = 1.0) -> Tensor:
        return torch.full_like(gates, scale)

    def activate(self, sums: Tensor) -> Tensor:
        return sums.relu()

    def activate_(self, sums: Tensor) -> Tensor:
        return sums.relu_()

    def activate_doubled_(self, doubled: Tensor) -> Tensor:
        return doubled.relu_().mul_(0.5)

    def times_slopes(self, values: Tensor, activations: Tensor) -> Tensor:
        """It overwrites the `values`. A third array of their size would not fit in the cache."""
        backward = torch.ops.aten.threshold_backward.grad_input
        product: Tensor = backward(values, activations, 0, grad_input=values)
        return product


NAMED: dict[str, BuiltIn] = {neuron.name: neuron for neuron in (Tanh(), Gated(), ReLU())}


def resolve_neuron(neuron: str | Neuron | None, out_features: int) -> Neuron:
    if neuron is None:
        neuron = "tanh" if out_features == 1 else "gated"
    if isinstance(neuron, str):
        if neuron not in NAMED:
            raise ValueError(f"neuron must be one of {list(NAMED)} or an object, got {neuron!r}")
        return NAMED[neuron]
    for method in ("num_parameters", "__call__"):
        if not callable(getattr(neuron, method, None)):
            raise TypeError(f"the neuron {type(neuron).__name__} lacks the method {method}")
    return neuron


def kind_of(neuron: Neuron) -> Kind:
    return neuron if isinstance(neuron, Kind) else Custom(neuron)


def evaluate(
    neuron: Kind, particles: Tensor, inputs: Inputs, out_features: int, scale: float
) -> Features:
    """h_i(θ_m) = scale·neuron(θ_m, x_i)."""
    activations, gates = neuron.factors(particles, inputs, out_features)
    return Features(activations, scale * gates)
