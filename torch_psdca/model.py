"""The two-layer mean-field network."""

import copy
import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torch_psdca.arguments import count, positive
from torch_psdca.neurons import Neuron, evaluate, resolve_neuron

EVALUATED_AT_ONCE = 2**24  # Particles × rows in `forward`. Fewer take less memory, in more calls.


class MeanFieldNet(nn.Module):
    """`scale` times the weighted mean of `num_particles` neurons.

    Outputs lie within ±`scale`. At scale 1 a logistic model's probabilities therefore stay between
    0.27 and 0.73.

    Args:
        in_features: The numbers in one input. Inputs such as images are flattened.
        out_features: K, the numbers in one output.
        num_particles: M, the width of the hidden layer.
        neuron: `"tanh"` (the default for one output), `"gated"` (the default for several), or an
            object with `num_parameters(in_features, out_features)` that maps particles `[M, p]`
            and inputs `[n, d]` to `[M, n]` or `[M, n, K]`, within ±1.
        scale: R, the bound on the outputs.

    Attributes:
        particles: θ, `[M, p]`. A row of a built-in neuron is w, b and, if gated, r_1 … r_K.
        log_weights: `[M]`. The weights r are its softmax.
    """

    log_weights: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        num_particles: int = 1000,
        neuron: str | Neuron | None = None,
        scale: float = 1.0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = count("in_features", in_features)
        self.out_features = count("out_features", out_features)
        self.num_particles = count("num_particles", num_particles)
        self.scale = positive("scale", scale)
        self.neuron = resolve_neuron(neuron, self.out_features)
        width = self.neuron.num_parameters(self.in_features, self.out_features)
        shape = (self.num_particles, count("the neuron's num_parameters", width))
        particles = torch.randn(shape, device=device, dtype=dtype).div_(math.sqrt(width))
        self.particles = nn.Parameter(particles)
        self.register_buffer("log_weights", particles.new_zeros(self.num_particles))
        self._initial_particle = particles[0].clone()

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `[batch, in_features]` to `[batch, out_features]`."""
        if inputs.ndim == 0 or math.prod(inputs.shape[1:]) != self.in_features:
            raise ValueError(
                f"expected inputs of shape [batch, {self.in_features}], got {list(inputs.shape)}"
            )
        rows = inputs.reshape(-1, self.in_features).to(self.particles.dtype)
        length = max(1, EVALUATED_AT_ONCE // self.num_particles)
        # A compiled graph must hold for every batch size, and torch.func refuses checkpointing.
        transformed = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if transformed or len(rows) <= length:
            return self._outputs(rows, self.particles, self.log_weights)
        # The backward pass makes each chunk's features again, or autograd would keep them all.
        chunk = partial(checkpoint, self._outputs, use_reentrant=False, preserve_rng_state=False)
        return torch.cat(
            [chunk(part, self.particles, self.log_weights) for part in rows.split(length)]
        )

    def _outputs(self, rows: Tensor, particles: Tensor, log_weights: Tensor) -> Tensor:
        features = evaluate(self.neuron, particles, rows, self.out_features, self.scale)
        return features.combine(log_weights.softmax(0)).contiguous()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"num_particles={self.num_particles}, neuron={self.neuron!r}, scale={self.scale}"
        )


def is_trained(model: MeanFieldNet) -> bool:
    """Whether training or loading has changed the model since it was built."""
    initial = model._initial_particle
    if initial.is_meta or model.log_weights.any():
        return True
    return not torch.allclose(model.particles[0].to(initial), initial)


def with_particles(model: MeanFieldNet, particles: Tensor, log_weights: Tensor) -> MeanFieldNet:
    """A copy of the model that holds these in place of its own."""
    replaced = {id(model.particles): nn.Parameter(particles), id(model.log_weights): log_weights}
    result = copy.deepcopy(model, replaced)
    result.num_particles = len(particles)
    return result
