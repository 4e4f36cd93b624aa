"""Error bars, by the Laplace approximation around the optimum.

With C the particles' covariance of the features, the model's variance at a new row is
σ²·(C** − C*ᵀ(C + nλ2)⁻¹C*)/(nλ2). That is σ²·φᵀ(ΦᵀΦ + nλ2)⁻¹φ in the particles' centred features φ,
so it needs a matrix of particles × particles, and none of the rows. At a training row the same form
is its leverage, which gives the residual that the row would have had if it had been left out.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_psdca.core.weights import Weights
from torch_psdca.data import loaders
from torch_psdca.data.backbone import called
from torch_psdca.data.sample import with_copies_merged
from torch_psdca.data.standard import Standard
from torch_psdca.deployment.noise import NoiseShape
from torch_psdca.network.model import MeanFieldNet, columns_of, standard_outputs
from torch_psdca.network.neurons import evaluate, kind_of
from torch_psdca.tables.tensors import as_tensor
from torch_psdca.training.run import Run

FEWEST_ROWS = 10  # With fewer, not even the largest residual covers 90%.
PARTICLES = 512  # Over √K. More resolve more directions, in a module that grows with their square.
ROWS_AT_ONCE = 2048  # Fewer take less memory, in more operations.
COVERED, WIDTH = 0.9, 1.645  # A Gaussian's share within so many deviations.
OVERLAP = 0.5  # The share of the leverage that the run's response counts too.
UNSEEN = 1.25  # A factor on that response, for fluctuations too slow for a window to see.
MOST_RESPONSE = 1.2  # A run that measures more is still drifting.
LOGITS = 32  # Drawn for a probability's deviation. More make it more exact.


class Predictive(nn.Module):
    """Maps inputs to the mean and the deviation of the target, each `[batch, out_features]`.

    Attributes:
        particles: A fair sample of the model's, whose features are φ.
        whitening: `[K, m, m]`. It takes φ to a vector whose square norm is the variance over σ².
        noise: The typical σ, `[K]`, in the targets' units. `shape` gives each row's factor on it.
    """

    particles: Tensor
    whitening: Tensor
    noise: Tensor

    def __init__(self, model: MeanFieldNet, backbone: nn.Module | None, particles: Tensor) -> None:
        super().__init__()
        self.backbone, self.model, count = backbone, model, len(particles)
        self.register_buffer("particles", particles)
        self.register_buffer("whitening", particles.new_zeros(model.out_features, count, count))
        self.register_buffer("noise", particles.new_ones(model.out_features))
        self.shape = self._even_noise()
        self.requires_grad_(False).eval()

    def forward(self, inputs: Any) -> tuple[Tensor, Tensor]:
        mean, rows = self.prepared(inputs)
        maps = self.model.standardisation
        outputs = mean if maps is None else (mean - maps.output_centre) / _unit(maps.output_spread)
        with torch.autocast(rows.device.type, enabled=False):
            noise = self.noise * self.shape(torch.cat([rows, outputs.to(rows)], 1))
        return mean, noise * (1 + self.variance(rows)).sqrt()

    def prepared(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """The model's outputs, and its standardised inputs."""
        model = self.model
        if self.backbone is not None:
            given = inputs if isinstance(inputs, (Tensor, Mapping)) else as_tensor(inputs, "x")
            inputs = called(self.backbone, given, self.particles)
        elif not isinstance(inputs, Tensor):
            inputs = columns_of(model).codes(inputs, "the input").to(self.particles.device)
        mean, rows, maps = model(inputs), inputs.flatten(1), model.standardisation
        return mean, (rows if maps is None else maps.inputs(rows)).to(self.particles)

    def variance(self, rows: Tensor) -> Tensor:
        """The model's, over σ², at standardised rows."""
        with torch.autocast(rows.device.type, enabled=False):
            parts = [rows] if torch.compiler.is_compiling() else rows.split(ROWS_AT_ONCE)
            squares = [(self.whitening @ self.features(part)).square().sum(1).T for part in parts]
        return torch.cat(squares)

    def features(self, rows: Tensor) -> Tensor:
        """φ, `[K, m, n]`."""
        model, particles = self.model, self.particles
        neuron, rows = kind_of(model.neuron), rows.to(particles)
        h = evaluate(neuron, particles, rows, model.out_features, model.scale).dense()
        return ((h - h.mean(0)) / math.sqrt(len(particles))).permute(2, 0, 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "shape" not in self._modules:  # Format 3 had even noise.
            self.shape = self._even_noise()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if prefix + "shape.last" not in state:
            state.update(self._even_noise().state_dict(prefix=prefix + "shape."))
        super()._load_from_state_dict(state, prefix, *others)

    def _even_noise(self) -> NoiseShape:
        model, maps = self.model, self.model.standardisation
        inputs = model.in_features if maps is None else len(maps.input_factor)
        return NoiseShape(inputs + model.out_features, model.out_features, self.particles)


class LabelPredictive(Predictive):
    """Maps inputs to the probabilities and their deviations, each `[batch, classes]`.

    Several outputs are classes if they are `exclusive`, and else labels that are each on or off.
    """

    exclusive = False

    def forward(self, inputs: Any) -> tuple[Tensor, Tensor]:
        logits, rows = self.prepared(inputs)
        generator, shape = torch.Generator().manual_seed(0), (LOGITS, 1, logits.shape[1])
        places = torch.rand(shape, generator=generator, device="cpu").argsort(0)
        draws = torch.special.ndtri((places + 0.5) / LOGITS).to(logits)
        varied = logits + draws * self.noise * self.variance(rows).sqrt()
        return self._probabilities(logits), self._probabilities(varied).std(0)

    def _probabilities(self, logits: Tensor) -> Tensor:
        if logits.shape[-1] == 1:
            return nn.functional.pad(logits, (1, 0)).softmax(-1)
        return logits.softmax(-1) if self.exclusive else logits.sigmoid()


def predictive(
    run: Run, lambdas: tuple[float, float], validation: loaders.Data | None
) -> Predictive:
    given, standard = run.source.given.loss, Standard.of(run.model)
    if not (given.real or given.base.on_labels):
        raise ValueError(
            "predictive is for labels, or for real targets with a loss that is least at the "
            "target. For counts, the model's outputs give the distribution already"
        )
    model, kind = copy.deepcopy(run.whole_model()), Predictive if given.real else LabelPredictive
    result = kind(model, _copied(run.source.backbone), _fair_sample(model, lambdas))
    sample = run.sample(run.source.rows())
    raw = with_copies_merged(sample)
    rows = raw if standard is None else standard.apply(raw, training=False)
    inputs = rows.inputs.whole().to(result.particles)
    outputs = standard_outputs(model, inputs).cpu().double()
    # The Gram matrix of some rows stands for that of all.
    times = sum(run.ranks.row_holders(len(given))) / len(sample)
    # A loss that is flat at the target curves at the predictions, and Huber's the other way round.
    curvatures = rows.loss.curvature(outputs)
    if given.real:
        curvatures = curvatures.maximum(rows.loss.curvature(_targets(raw.loss.targets, standard)))
    unit = curvatures.mean(0) if given.real else torch.ones_like(curvatures[0])
    if not given.real and rows.loss.factors is not None:
        unit = unit * rows.loss.factors.mean()
    result.whitening.copy_(_whitening(result, inputs, curvatures, len(raw) * lambdas[1]))
    result.whitening.mul_((unit / times).sqrt().to(inputs)[:, None, None])
    if isinstance(result, LabelPredictive):
        result.exclusive = given.base.coupled
        return result

    if validation is None:
        leverage = curvatures / unit * result.variance(inputs).cpu()
        widening = (1 - leverage.nan_to_num()).clamp(min=torch.finfo(inputs.dtype).eps).sqrt()
        # So few particles miss most of what moving them all can fit. The run has measured that.
        if response := min(run.state.info.response, MOST_RESPONSE):
            excess = response - OVERLAP * leverage.nan_to_num().mean(0)
            widening = widening / (UNSEEN * excess).exp()
    else:
        response = 0.0
        raw = run.source.other(validation).rows()
        rows = raw if standard is None else standard.apply(raw, training=False)
        inputs = rows.inputs.whole().to(inputs)
        outputs, widening = rows.predicted(model), (1 + result.variance(inputs).cpu()).sqrt()
    sizes = (outputs - _targets(raw.loss.targets, standard)).abs() / widening
    _calibrate(result, torch.cat([inputs.cpu().double(), outputs], 1), sizes, 1 / (1 + response**2))
    return result


def _fair_sample(model: MeanFieldNet, lambdas: tuple[float, float]) -> Tensor:
    outputs, generator = model.out_features, torch.Generator().manual_seed(0)
    count = min(int(PARTICLES / math.sqrt(outputs)), model.num_particles)
    logs = model.log_weights.cpu().double().log_softmax(0)
    # Shuffled, since rows may repeat the particles in turn.
    order = torch.randperm(len(logs), generator=generator, device="cpu")
    particles = model.particles.detach()[order[Weights(logs[order]).select(count, generator)]]
    if kind_of(
        model.neuron
    ).has_output_weights:  # Its output weights vary around their means, by the prior.
        sizes = (particles[:, -outputs:].square() + lambdas[1] / (2 * lambdas[0])).sqrt()
        sizes[::2] *= -1
        particles[:, -outputs:] = sizes
    return particles


def _whitening(result: Predictive, inputs: Tensor, curvatures: Tensor, heat: float) -> Tensor:
    identity = torch.eye(len(result.particles), dtype=torch.float64, device="cpu")
    gram = heat * identity.repeat(curvatures.shape[1], 1, 1)
    for rows, part in zip(inputs.split(ROWS_AT_ONCE), curvatures.split(ROWS_AT_ONCE), strict=True):
        features = result.features(rows).cpu().double() * part.T[:, None].sqrt()
        gram.baddbmm_(features, features.mT)
    gram += 1e-12 * gram.diagonal(dim1=1, dim2=2).diag_embed()
    whitening: Tensor = torch.linalg.solve_triangular(
        torch.linalg.cholesky(gram), identity, upper=False
    )
    return whitening


def _calibrate(result: Predictive, rows: Tensor, sizes: Tensor, trust: float) -> None:
    if (count := len(rows)) < FEWEST_ROWS:
        raise ValueError(
            f"predictive needs at least {FEWEST_ROWS} rows to calibrate on, but got {count}"
        )
    maps, groups = result.model.standardisation, torch.arange(rows.shape[1], device="cpu")
    if maps is not None and maps.encoding is not None:
        columns = maps.encoding.columns().cpu()
        groups = torch.cat([columns, groups[: sizes.shape[1]] + result.model.in_features])
    scores = sizes / result.shape.fit(rows, groups, sizes, trust)
    # The root mean square would be the likeliest σ, but heavy tails make its intervals too wide.
    # A new row falls under the k-th of n scores with a chance of k/(n + 1).
    noise = scores.quantile((COVERED * (count + 1) - 1) / (count - 1), dim=0) / WIDTH
    noise = noise * (1 if maps is None else maps.output_spread.cpu())
    result.noise.copy_(noise.clamp(min=torch.finfo(result.noise.dtype).tiny))


def _copied(backbone: nn.Module | None) -> nn.Module | None:
    """`weight_norm` leaves computed weights on a layer, which `deepcopy` refuses."""
    held = (v for layer in (backbone or nn.Module()).modules() for v in vars(layer).values())
    computed = {id(v): v.detach().clone() for v in held if isinstance(v, Tensor) and not v.is_leaf}
    return copy.deepcopy(backbone, computed)


def _targets(given: Tensor, standard: Standard | None) -> Tensor:
    return given if standard is None else standard.targets(given)


def _unit(spread: Tensor) -> Tensor:
    return spread.where(spread > 0, 1)
