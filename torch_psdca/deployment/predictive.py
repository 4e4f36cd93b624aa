"""Error bars, by the Laplace approximation around the optimum.

With C the particles' covariance of the features, the variance at a new row is
σ²·(1 + (C** − C*ᵀ(C + nλ2)⁻¹C*)/(nλ2)). That is σ²·(1 + φᵀ(ΦᵀΦ + nλ2)⁻¹φ) in the particles' centred
features φ, so it needs a matrix of particles × particles, and none of the rows.
"""

import copy
import math

import torch
from torch import Tensor, nn

from torch_psdca.core.weights import Weights
from torch_psdca.data import loaders
from torch_psdca.data.standard import Standard
from torch_psdca.model import MeanFieldNet
from torch_psdca.neurons import evaluate, kind_of
from torch_psdca.tensors import as_tensor
from torch_psdca.training.run import Run

FEWEST_ROWS = 20  # Held out. They fix the deviation to about a sixth.
PARTICLES = 512  # Over √K. More resolve more directions, in a module that grows with their square.
ROWS_AT_ONCE = 2048  # Fewer take less memory, in more operations.
COVERED, WIDTH = 0.9, 1.645  # A Gaussian's share within so many deviations.


class Predictive(nn.Module):
    """Maps inputs to the mean and the deviation of the target, each `[batch, out_features]`.

    Attributes:
        particles: A fair sample of the model's, whose features are φ.
        whitening: `[K, m, m]`. It takes φ to a vector whose square norm is the variance over σ².
        noise: σ, `[K]`, in the targets' units.
    """

    particles: Tensor
    whitening: Tensor
    noise: Tensor

    def __init__(self, model: MeanFieldNet, backbone: nn.Module | None, particles: Tensor) -> None:
        super().__init__()
        self.backbone, self.model = backbone, model
        self.register_buffer("particles", particles)
        self.register_buffer(
            "whitening", particles.new_zeros(model.out_features, *2 * [len(particles)])
        )
        self.register_buffer("noise", particles.new_ones(model.out_features))
        self.requires_grad_(False).eval()

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if self.backbone is not None:
            inputs = self.backbone(inputs)
        mean, maps = self.model(inputs), self.model.standardisation
        rows = (
            inputs if isinstance(inputs, Tensor) else as_tensor(inputs, "the input").to(mean.device)
        )
        rows = rows.reshape(-1, self.model.in_features)
        return mean, self.noise * self.widening(rows if maps is None else maps.inputs(rows))

    def widening(self, rows: Tensor) -> Tensor:
        """The deviation over σ, at standardised rows."""
        with torch.autocast(rows.device.type, enabled=False):
            parts = [rows] if torch.compiler.is_compiling() else rows.split(ROWS_AT_ONCE)
            squares = [(self.whitening @ self.features(part)).square().sum(1).T for part in parts]
        return (1 + torch.cat(squares)).sqrt()

    def features(self, rows: Tensor) -> Tensor:
        """φ, `[K, m, n]`."""
        model, particles = self.model, self.particles
        h = evaluate(
            kind_of(model.neuron), particles, rows.to(particles), model.out_features, model.scale
        ).dense()
        return ((h - h.mean(0)) / math.sqrt(len(particles))).permute(2, 0, 1)


def predictive(run: Run, lambda2: float, validation: loaders.Data) -> Predictive:
    held_out = run.source.other(validation)
    if (found := len(held_out.given.inputs)) < FEWEST_ROWS:
        raise ValueError(
            f"predictive needs at least {FEWEST_ROWS} held-out rows to calibrate on, but got "
            f"{found}"
        )
    result, standard = uncalibrated(run, lambda2), Standard.of(run.model)
    rows = held_out.held_out(standard)
    residuals = rows.predicted(result.model) - _targets(held_out.given.loss.targets, standard)
    scores = residuals.abs() / result.widening(rows.inputs.to(result.particles)).cpu()
    # The root mean square would be the likeliest σ, but heavy tails make its intervals too wide.
    noise = scores.quantile(COVERED, dim=0) / WIDTH
    noise = noise * (1 if standard is None else standard.maps.output_spread)
    result.noise.copy_(noise.clamp(min=torch.finfo(result.noise.dtype).tiny))
    return result


def uncalibrated(run: Run, lambda2: float) -> Predictive:
    """With a σ of 1."""
    model, outputs = copy.deepcopy(run.whole_model()), run.model.out_features
    if not run.source.given.loss.real:
        raise ValueError(
            "predictive is for real targets, with a loss on their residuals such as the squared "
            "loss. For labels or counts, the model's outputs give the distribution already"
        )
    count = min(int(PARTICLES / math.sqrt(outputs)), model.num_particles)
    weights = Weights(model.log_weights.cpu().double().log_softmax(0))
    # Shuffled, since rows may repeat the particles in turn.
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(weights), generator=generator, device="cpu")
    parents = order[Weights(weights.log[order]).select(count, generator)]
    result = Predictive(
        model, copy.deepcopy(run.source.backbone), model.particles.detach()[parents]
    )
    rows = run.source.held_out(Standard.of(model))
    curvatures = rows.loss.curvature(_targets(run.source.given.loss.targets, Standard.of(model)))
    gram = torch.eye(count, dtype=torch.float64, device="cpu").repeat(outputs, 1, 1)
    gram *= len(curvatures) * lambda2
    for inputs, part in zip(
        rows.inputs.split(ROWS_AT_ONCE), curvatures.split(ROWS_AT_ONCE), strict=True
    ):
        features = result.features(inputs).cpu().double() * part.T[:, None].sqrt()
        gram.baddbmm_(features, features.mT)
    scales = torch.diag_embed(curvatures.mean(0).sqrt()[:, None].expand(-1, count))
    result.whitening.copy_(
        torch.linalg.solve_triangular(torch.linalg.cholesky(gram), scales, upper=False)
    )
    return result


def _targets(given: Tensor, standard: Standard | None) -> Tensor:
    if standard is None:
        return given
    spread = standard.maps.output_spread
    return (given - standard.maps.output_centre) / spread.where(spread > 0, 1)
