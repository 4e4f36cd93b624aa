"""Error bars, by the Laplace approximation around the optimum. `calibration.py` fills them in.

With C the particles' covariance of the features, the model's variance at a new row is
σ²·(C** − C*ᵀ(C + nλ2)⁻¹C*)/(nλ2). That is σ²·φᵀ(ΦᵀΦ + nλ2)⁻¹φ in the particles' centred features φ,
so it needs a matrix of particles × particles, and none of the rows. At a training row the same form
is its leverage, which gives the residual that the row would have had if it had been left out.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_psdca.core.precision import Precise
from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sizes import at_once
from torch_psdca.core.sparse import Inputs, beside, dense
from torch_psdca.data.backbone import called
from torch_psdca.deployment.horizon import Horizon
from torch_psdca.deployment.noise import NoiseShape
from torch_psdca.network.model import EVALUATED_AT_ONCE, MeanFieldNet, as_rows, dense_width
from torch_psdca.network.neurons import evaluate, kind_of
from torch_psdca.tables.tensors import as_tensor


class Predictive(Precise):
    """Maps inputs to the mean and the deviation of the target, each `[batch, out_features]`.

    Attributes:
        particles: A fair sample of the model's, whose features are φ.
        whitening: `[K, m, m]`. It takes φ to a vector whose square norm is the variance over σ².
        noise: The typical σ, `[K]`, in the targets' units. `shape` gives each row's factor on it.
        horizon: Widens the band past the last training dates. None if there are no dates.
    """

    horizon: Horizon | None
    particles: Tensor
    whitening: Tensor
    noise: Tensor

    def __init__(self, model: MeanFieldNet, backbone: nn.Module | None, particles: Tensor) -> None:
        super().__init__()
        self.backbone = backbone
        self.model = model
        count = len(particles)
        self.register_buffer("particles", particles)
        self.register_buffer("whitening", particles.new_zeros(model.out_features, count, count))
        self.register_buffer("noise", particles.new_ones(model.out_features))
        self.shape = self._even_noise()
        self.register_module("horizon", None)
        self.requires_grad_(False).eval()

    def forward(self, inputs: Any) -> tuple[Tensor, Tensor]:
        rows = self._raw_rows(inputs)
        if torch.compiler.is_compiling():  # A compiled graph must hold for every batch size.
            return self._of_rows(rows)
        width = dense_width(self.model, rows, self.model.standardisation)
        parts = rows.split(max(1, EVALUATED_AT_ONCE // max(width, 1)))
        centres, deviations = zip(*map(self._of_rows, parts), strict=True)
        return torch.cat(centres), torch.cat(deviations)

    def _of_rows(self, raw: Inputs) -> tuple[Tensor, Tensor]:
        mean, rows = self._prepared(raw)
        maps = self.model.standardisation
        standard_mean = mean if maps is None else maps.targets(mean).to(self.noise)
        with torch.autocast(rows.device.type, enabled=False):
            noise = self.noise * self.shape(beside(rows, standard_mean))
        return mean, noise * self.widening(raw, rows)

    def widening(self, raw: Inputs, rows: Inputs) -> Tensor:
        """The deviation over the noise's, for the same rows `raw` and standardised."""
        variance = 1 + self.variance(rows)
        if self.horizon is not None:
            variance = variance + self.horizon(dense(raw))
        return variance.sqrt()

    def _raw_rows(self, inputs: Any) -> Inputs:
        """As the model takes them."""
        if self.backbone is not None:
            given = inputs if isinstance(inputs, (Tensor, Mapping)) else as_tensor(inputs, "x")
            inputs = called(self.backbone, given, self.particles)
        return as_rows(self.model, inputs)

    def _prepared(self, raw: Inputs) -> tuple[Tensor, Inputs]:
        """The model's outputs, and its standardised inputs."""
        maps = self.model.standardisation
        rows = raw if maps is None else maps.inputs(raw)
        return self.model(raw), rows.to(self.particles)

    def variance(self, rows: Inputs) -> Tensor:
        """The model's, over σ², at standardised rows."""
        # A compiled graph must hold for every batch size.
        parts = [rows] if torch.compiler.is_compiling() else rows.split(self.rows_at_once)
        with torch.autocast(rows.device.type, enabled=False):
            squares = [(self.whitening @ self.features(part)).square().sum(1).T for part in parts]
        return torch.cat(squares)

    def features(self, rows: Inputs) -> Tensor:
        """φ, `[K, m, n]`."""
        model = self.model
        rows = rows.to(self.particles)
        neuron = kind_of(model.neuron)
        values = evaluate(neuron, self.particles, rows, model.out_features, model.scale).dense()
        return ((values - values.mean(0)) / math.sqrt(len(self.particles))).permute(2, 0, 1)

    @property
    def rows_at_once(self) -> int:
        return at_once(len(self.particles) * self.model.out_features)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "shape" not in self._modules:  # Format 3 had even noise.
            self.shape = self._even_noise()
        if "horizon" not in self._modules:  # Nor did format 4 widen past its dates.
            self.register_module("horizon", None)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if prefix + "shape.last" not in state:  # Format 3 had even noise.
            state.update(self._even_noise().state_dict(prefix=prefix + "shape."))
        if prefix + "horizon.last" not in state:
            self.horizon = None
        super()._load_from_state_dict(state, prefix, *others)

    def _even_noise(self) -> NoiseShape:
        model = self.model
        maps = model.standardisation
        inputs = model.in_features if maps is None else len(maps.input_factor)
        return NoiseShape(inputs + model.out_features, model.out_features, self.particles)


class LabelPredictive(Predictive):
    """Maps inputs to the probabilities and their deviations, each `[batch, classes]`.

    Several outputs are classes if they are `exclusive`, and else labels that are each on or off.
    """

    exclusive = False
    draws = 32  # Of the logits, for a probability's deviation. More make it more exact.

    def _of_rows(self, raw: Inputs) -> tuple[Tensor, Tensor]:
        logits, rows = self._prepared(raw)
        # Evenly spaced quantiles of a Gaussian, in another order for each output.
        shape = (self.draws, 1, logits.shape[1])
        ranks = torch.rand(shape, generator=fixed_stream(), device="cpu").argsort(0)
        normals = torch.special.ndtri((ranks + 0.5) / self.draws).to(logits)
        varied = logits + normals * self.noise * self.variance(rows).sqrt()
        return self._probabilities(logits), self._probabilities(varied).std(0)

    def _probabilities(self, logits: Tensor) -> Tensor:
        if logits.shape[-1] == 1:
            return nn.functional.pad(logits, (1, 0)).softmax(-1)
        return logits.softmax(-1) if self.exclusive else logits.sigmoid()
