"""Makes a run's `Predictive`: the model's variance from its rows, and the noise from residuals."""

import copy
import math
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_psdca.core import weighted
from torch_psdca.core.precision import with_float64
from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sparse import Inputs, SparseRows, beside
from torch_psdca.core.weights import Weights
from torch_psdca.data import loaders, origins
from torch_psdca.data.sample import evenly_spaced, part_of, with_copies_merged
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.deployment.horizon import Horizon
from torch_psdca.deployment.predictive import LabelPredictive, Predictive
from torch_psdca.deployment.refits import refits
from torch_psdca.evidence.backtest import Backtest
from torch_psdca.losses import RowLoss
from torch_psdca.network.model import MeanFieldNet, columns_of, standard_outputs
from torch_psdca.solvers.base import COVERED
from torch_psdca.training.run import Hyperparameters, Run

FEWEST_ROWS = 10  # With fewer, not even the largest residual covers that share.
# Where held-out rows have given the size of the noise, so many rows give the band its shape.
SHAPING_ROWS = 2500
MANY_GROUPS = 250  # With fewer, those that were held out say too little, and all take turns.
STUDENT = 2.5  # Over the degrees of freedom, about what the square of a 95% quantile grows by.
# The variance rests on so many particles, over √K. More resolve more directions, in a module that
# grows with their square.
PARTICLES = 512
# A run measures its response: how far a prediction follows its own target as all particles move.
MOST_RESPONSE = 1.2  # A run that measures more is still drifting.
OVERLAP = 0.5  # The response counts this share of the leverage too.
UNSEEN = 1.25  # A factor on the rest of it, for fluctuations too slow for a window to see.
# The settings and the features were chosen on the same rows, and fit about as much again as so many
# parameters would, where the leverage is 1. That is nothing on a thousand rows, and much on fifty.
CHOSEN_PARAMETERS = 36.0
MOST_LEVERAGE = 0.999


class _Scored(NamedTuple):
    """Standardised rows, with the model's outputs on them and their targets."""

    inputs: Inputs
    outputs: Tensor
    targets: Tensor
    loss: RowLoss
    weights: Tensor
    groups: Tensor | None

    @staticmethod
    def of(raw: TrainingSet, run: Run, model: MeanFieldNet, were_trained_on: bool) -> "_Scored":
        standard = Standard.of(model)
        rows = raw
        if standard is not None:
            means_by_fold = run.standard and run.standard.means_by_fold
            blocks = standard._replace(means_by_fold=means_by_fold).inputs(raw, were_trained_on)
            rows = replace(raw, inputs=blocks, loss=standard.loss(raw.loss, training=False))
        inputs = rows.inputs.whole().to(model.particles)
        targets = raw.loss.targets
        if standard is not None and raw.loss.real:
            targets = standard.targets(targets)
        outputs = standard_outputs(model, inputs).cpu().double()
        return _Scored(
            inputs=inputs,
            outputs=outputs,
            targets=targets,
            loss=rows.loss,
            weights=raw.shares,
            groups=raw.groups,
        )


def predictive(
    run: Run, hyperparameters: Hyperparameters, validation: loaders.Data | None
) -> Predictive:
    given = run.source.given.loss
    if given.base.levels or not (given.real or given.base.on_labels):
        raise ValueError(
            "predictive is for labels, or for real targets with a loss that is least at the "
            "target. For counts and quantiles, the model's outputs give the distribution already"
        )
    model = copy.deepcopy(run.whole_model())
    particles = _fair_sample(model, run.family.integrated_parameters, hyperparameters)
    backbone = None if run.source.backbone is None else _copied(run.source.backbone)
    all_rows = run.source.rows()
    if run.standard is None and all_rows.groups is None:  # Other runs have sought the copies.
        all_rows = origins.with_origins(all_rows, run.ranks)
    assert all_rows.originals is not None
    sample = run.sample(all_rows)
    held_out_error = run.solver.held_out_error(run.state)
    if held_out_error is not None:
        sample = part_of(sample, evenly_spaced(len(sample), SHAPING_ROWS))
    if sample.groups is not None and len(sample.groups.unique()) < MANY_GROUPS:
        held_out_error = None
    merged = with_copies_merged(sample)
    rows = _Scored.of(merged, run, model, were_trained_on=True)
    # The Gram matrix of the sample stands for that of all rows, which is so many times larger.
    # More copies of a row tell nothing more.
    rows_per_sampled = origins.count(all_rows.originals, run.ranks) / len(merged)
    total = sum(run.ranks.row_holders(len(all_rows)))
    curvatures = rows.loss.curvature(rows.outputs)

    if given.real:
        result = Predictive(model, backbone, particles)
        # A loss that is flat at the target curves at the predictions, and Huber's the other way.
        curvatures = curvatures.maximum(rows.loss.curvature(rows.targets))
        units = curvatures.mean(0)
    else:
        result = LabelPredictive(model, backbone, particles)
        result.exclusive = given.base.coupled
        units = torch.full_like(curvatures[0], rows.loss.mean_factor)
    ridge = len(rows.inputs) * hyperparameters.lambda2
    result.whitening.copy_(_whitening(result, rows.inputs, curvatures, ridge))
    result.whitening.mul_((units / rows_per_sampled).sqrt().to(particles)[:, None, None])
    if not given.real:
        return result

    if validation is None or len(merged) >= FEWEST_ROWS:
        if validation is None and run.solver.has_hidden_leverage(run.state):
            _calibrate_on_refits(result, run, hyperparameters)
        elif held_out_error is not None:
            _calibrate_on_scaled_residuals(result, rows, held_out_error)
        else:
            leverage = (curvatures / units * result.variance(rows.inputs).cpu()).nan_to_num()
            # A prediction follows all of a row's copies, and all of its weight.
            copies = total / rows_per_sampled / weighted.effective_rows(merged.shares)
            response = min(copies * run.solver.response(run.state), MOST_RESPONSE)
            _calibrate_on_training_rows(result, rows, leverage, response)
            _widen_for_groups(result, rows, merged)
        _widen_for_later_dates(result, rows, merged, run)
    if validation is not None:
        held_out_rows = run.source.other(validation).rows()
        held_out = _Scored.of(held_out_rows, run, model, were_trained_on=False)
        raw = held_out_rows.inputs.whole().to(with_float64(particles.device))
        _calibrate(result, held_out, result.widening(raw, held_out.inputs).cpu(), trust=1)
    return result


def _optimism(leverage: Tensor, rows: _Scored, model: MeanFieldNet) -> Tensor:
    """So many times larger are the errors on new rows than on rows that are only left out."""
    count = weighted.effective_rows(rows.weights)
    deviations = min(model.in_features, count / 2)  # One is chosen for each column.
    return 1 + (CHOSEN_PARAMETERS + deviations) * weighted.mean(leverage, rows.weights) / count


def _widen_for_groups(result: Predictive, rows: _Scored, raw: TrainingSet) -> None:
    """So far the band is for new rows of the groups that the model knows."""
    if raw.groups is None:
        return
    excess = Backtest(rows.inputs, rows.targets, raw.shares).excess_of_groups(raw.origins)
    groups = len(raw.origins.unique())
    excess = excess * (1 + STUDENT / max(groups - 1, 1))
    factor = (1 + (excess / _mean_variance(result, rows)).nan_to_num(0, 0)).sqrt()
    result.noise.mul_(factor.to(result.noise))


def _widen_for_later_dates(result: Predictive, rows: _Scored, raw: TrainingSet, run: Run) -> None:
    maps = result.model.standardisation
    if maps is None or maps.encoding is None or not columns_of(result.model).dates:
        return
    encoding = maps.encoding
    last_dates = _last_dates(run)
    backtest = Backtest(rows.inputs, rows.targets, raw.shares)
    noise = _mean_variance(result, rows)
    cells = raw.inputs.whole()
    result.horizon = Horizon(len(last_dates), result.model.out_features, result.noise)
    for slot, (column, last) in enumerate(last_dates.items()):
        cuts = list(backtest.later(cells[:, column], encoding.time_of(column)))
        result.horizon.fit(slot, column, last, cuts, noise)


def _last_dates(run: Run) -> dict[int, float]:
    """Of each such column, on all rows of all ranks."""
    dates = run.source.model_columns.dates
    own = [cells[:, dates].nan_to_num(-math.inf).amax(0) for cells in run.source.rows().inputs]
    latest = torch.cat(run.ranks.row_holders(torch.stack(own))).amax(0)
    return dict(zip(dates, latest.tolist(), strict=True))


def _mean_variance(result: Predictive, rows: _Scored) -> Tensor:
    """That of the noise on these rows, standardised, `[K]`."""
    factors = result.shape(beside(rows.inputs, rows.outputs.to(result.noise)))
    maps = result.model.standardisation
    noise = result.noise if maps is None else result.noise / maps.output_spread
    return weighted.mean((noise * factors).square().cpu().double(), rows.weights)


def _fair_sample(model: MeanFieldNet, integrated: int, hyperparameters: Hyperparameters) -> Tensor:
    """Equally weighted particles, whose last `integrated` parameters have their full size."""
    generator = fixed_stream()
    count = min(int(PARTICLES / math.sqrt(model.out_features)), model.num_particles)
    log_weights = model.log_weights.cpu().double().log_softmax(0)
    # Shuffled, since rows may repeat the particles in turn.
    order = torch.randperm(len(log_weights), generator=generator, device="cpu")
    chosen = order[Weights(log_weights[order]).select(count, generator)]
    particles = model.particles.detach()[chosen]
    if integrated:  # They vary around their means, by the prior.
        prior_variance = hyperparameters.lambda2 / (2 * hyperparameters.lambda1)
        sizes = (particles[:, -integrated:].square() + prior_variance).sqrt()
        sizes[::2] *= -1
        particles[:, -integrated:] = sizes
    return particles


def _whitening(result: Predictive, inputs: Inputs, curvatures: Tensor, ridge: float) -> Tensor:
    """The inverse Cholesky factor of Φᵀ·ℓ″·Φ + ridge, for each output."""
    identity = torch.eye(len(result.particles), dtype=torch.float64, device="cpu")
    gram = ridge * identity.repeat(curvatures.shape[1], 1, 1)
    length = result.rows_at_once
    for rows, curvature in zip(inputs.split(length), curvatures.split(length), strict=True):
        features = result.features(rows).cpu().double() * curvature.T[:, None].sqrt()
        gram.baddbmm_(features, features.mT)
    gram += 1e-12 * gram.diagonal(dim1=1, dim2=2).diag_embed()  # Against rounding.
    factor = torch.linalg.cholesky(gram)
    whitening: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return whitening


def _calibrate_on_training_rows(
    result: Predictive, rows: _Scored, leverage: Tensor, response: float
) -> None:
    """Each residual is taken as it would be if its row had been left out."""
    widening = (1 - leverage).clamp(min=torch.finfo(rows.inputs.dtype).eps).sqrt()
    if response:  # The leverage misses most of what moving all the particles can fit.
        counted = OVERLAP * weighted.mean(leverage, rows.weights)
        widening = widening / (UNSEEN * (response - counted)).exp()
    _calibrate(
        result,
        rows,
        widening / _optimism(leverage, rows, result.model),
        trust=1 / (1 + response**2),
    )


def _calibrate_on_refits(result: Predictive, run: Run, hyperparameters: Hyperparameters) -> None:
    found = refits(run, run.problem(hyperparameters))
    tried = part_of(run.source.rows(), found.is_tried)
    rows = _Scored.of(tried, run, result.model, were_trained_on=True)
    rows = rows._replace(outputs=found.predictions)
    leverage = (rows.weights * result.variance(rows.inputs).cpu()).clamp(max=MOST_LEVERAGE)
    _calibrate(
        result, rows, (1 - leverage).rsqrt() / _optimism(leverage, rows, result.model), trust=1
    )


def _calibrate_on_scaled_residuals(
    result: Predictive, rows: _Scored, held_out_error: Tensor
) -> None:
    """Those of the training rows, made as large as the run found errors on held-out rows to be."""
    own_error = weighted.quantile((rows.outputs - rows.targets).abs(), rows.weights, COVERED)
    shrinkage = (own_error / held_out_error.cpu()).nan_to_num(1, posinf=1).clamp(min=1e-6)
    response = float(shrinkage.log().mean())
    widening = shrinkage * (1 + result.variance(rows.inputs).cpu()).sqrt()
    _calibrate(result, rows, widening, trust=1 / (1 + response**2))


def _calibrate(result: Predictive, rows: _Scored, widening: Tensor, trust: float) -> None:
    """Set the noise and its shape. `widening` is each residual's deviation over the noise's."""
    count = len(rows.inputs)
    if count < FEWEST_ROWS:
        raise ValueError(
            f"predictive needs at least {FEWEST_ROWS} rows to calibrate on, but got {count}"
        )
    sizes = (rows.outputs - rows.targets).abs() / widening
    described = beside(rows.inputs.to("cpu").to(torch.float64), rows.outputs)
    columns = _columns(result.model, described)
    scores = sizes / result.shape.fit(described, columns, sizes, rows.weights, trust, rows.groups)
    # The root mean square would be the likeliest σ, but heavy tails make its intervals too wide.
    # A new row falls under the k-th of n scores with a chance of k/(n + 1).
    share = COVERED * (1 + 1 / weighted.effective_rows(rows.weights))
    half_width = weighted.quantile(scores, rows.weights, share)
    noise = half_width / round(NormalDist().inv_cdf((1 + COVERED) / 2), 3)
    if result.model.standardisation is not None:
        noise = noise * result.model.standardisation.output_spread.cpu()
    result.noise.copy_(noise.clamp(min=torch.finfo(result.noise.dtype).tiny))


def _columns(model: MeanFieldNet, rows: Inputs) -> Tensor:
    """For each standardised input its column, and then one more for each output."""
    maps = model.standardisation
    if isinstance(rows, SparseRows):  # A rare column must not count as much as a common one.
        columns = torch.zeros(model.in_features, dtype=torch.int64, device="cpu")
    elif maps is None:
        columns = torch.arange(model.in_features, device="cpu")
    else:
        columns = maps.owners().cpu()
    outputs = model.in_features + torch.arange(model.out_features, device="cpu")
    return torch.cat([columns, outputs])


def _copied(backbone: nn.Module) -> nn.Module:
    """`weight_norm` leaves computed weights on a layer, which `deepcopy` refuses."""
    detached = {}
    for layer in backbone.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                detached[id(value)] = value.detach().clone()
    return copy.deepcopy(backbone, detached)
