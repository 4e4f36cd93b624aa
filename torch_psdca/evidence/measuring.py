"""A first standardisation of some rows, in which every column and output counts alike."""

import math

import torch
from torch import Tensor

from torch_psdca.core.sparse import SparseRows
from torch_psdca.data import spread
from torch_psdca.data.census import Census
from torch_psdca.data.standard import REACH, Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.evidence.differences import Difference, terms_of
from torch_psdca.evidence.encoding import encoding_for
from torch_psdca.losses import RowLoss
from torch_psdca.losses.regression import Huber
from torch_psdca.network.standardisation import BLUR, Standardisation, two_parts
from torch_psdca.tables.differences import with_differences

OUT_OF_SCALE = 4.0  # A sparse column is, if its entries are so many times the median column's.


def measured(
    rows: TrainingSet,
    outputs: int,
    dtype: torch.dtype,
    kinds: tuple[str, ...] | None,
    levels: Census,
    found: list[Difference],
) -> Standard:
    """With a prior deviation of 1 and an R of 1. Columns of these `kinds` are encoded.

    An encoding gains the differences that were `found`. Without one they replace their columns.
    """
    means = levels.means
    inputs = (rows.inputs if means is None else means.extended(rows)).whole()
    encoding = None
    if kinds is not None:
        encoding = encoding_for(inputs.double(), rows.shares, kinds, levels, found).to(dtype)
        inputs = encoding.inputs(inputs.double())
    maps = Standardisation(inputs.shape[1], outputs, torch.empty(0, dtype=dtype, device="cpu"))
    maps.encoding = encoding
    terms = terms_of(found, [difference.column for difference in found])
    if encoding is None and terms is not None:
        maps.differences = terms.to(dtype)
        inputs = with_differences(inputs.double(), inputs.double(), terms)
    means_by_fold = None if means is None else means.by_fold
    standard = Standard(maps, scale=1.0, means_by_fold=means_by_fold).changed(deviation=1)
    if isinstance(inputs, SparseRows):
        standard = _for_sparse_rows(standard, inputs, rows.shares)
    elif encoding is None:
        standard = _for_numbers(standard, inputs, rows.shares)
    else:
        standard = _for_groups(standard, inputs, rows.shares, encoding.groups())
    if rows.loss.real:
        return _for_real_targets(standard, rows, outputs)
    if rows.loss.base.on_labels:
        return standard
    return standard.changed(output_centre=best_constant(rows.loss, outputs))


def best_constant(
    loss: RowLoss, outputs: int, tolerance: float = 1e-3, most_steps: int = 60
) -> Tensor:
    """`[K]`, by steps that double until the slope turns and then halve. They need no curvature."""
    constant = loss.targets.new_zeros(outputs)
    step = torch.full_like(constant, 0.5)
    last_sign = torch.zeros_like(constant)
    has_turned = torch.zeros_like(constant, dtype=torch.bool)
    for _ in range(most_steps):
        sign = loss.derivative(constant.expand(len(loss), -1)).sum(0).sign().nan_to_num()
        has_turned |= sign * last_sign < 0
        last_sign = sign
        step = step * torch.where(has_turned, 0.5, 2.0)
        constant = constant - step * sign
        if (step * sign.abs()).max() < tolerance:
            break
    return constant


def spread_of_targets(rows: TrainingSet) -> spread.Spread:
    return spread.of_targets(rows.loss.targets, rows.shares, not rows.loss.base.quadratic)


def _for_numbers(standard: Standard, inputs: Tensor, shares: Tensor) -> Standard:
    found = spread.of_inputs(inputs, shares)
    factor = _factor(found.spread, varying=found.spread.count_nonzero())
    return standard.changed(
        input_centre=two_parts(found.centre),
        input_factor=factor,
        input_spread=factor * found.spread,
        input_bound=found.bound,
    )


def _for_sparse_rows(standard: Standard, inputs: SparseRows, shares: Tensor) -> Standard:
    """Columns share one factor and are not centred, but for those that are far out of scale.

    One of those is shrunk, as the count of a common word is. If it is mostly filled, as an income
    beside one-hot columns is, it is standardised as a number.
    """
    weights = shares[inputs.rows, 0] / len(inputs)
    filled = inputs.column_sums(weights * (inputs.values != 0))
    mean_squares = inputs.column_sums(weights * inputs.values.double().square())
    sizes = (mean_squares / filled).sqrt()
    largest_size = OUT_OF_SCALE * sizes.nanmedian()
    is_number = (sizes > largest_size) & (filled > 0.5)
    numbers = is_number.nonzero()[:, 0]

    factor = (largest_size / sizes).nan_to_num(1).clamp(max=1).masked_fill(is_number, 0)
    total = (factor.square() @ mean_squares).sqrt()
    groups = 2 if len(numbers) else 1  # The numbers together count as much as all the others.
    factor = (factor * REACH / (total * math.sqrt(groups))).nan_to_num(0, 0)
    input_spread = factor * mean_squares.sqrt()
    centre = torch.zeros_like(factor)
    bound = torch.full_like(factor, math.inf)
    if len(numbers):
        found = spread.of_inputs(inputs.dense_columns(numbers), shares)
        factor[numbers] = _factor(found.spread, varying=groups * found.spread.count_nonzero())
        input_spread[numbers] = factor[numbers] * found.spread
        centre[numbers] = found.centre
        bound[numbers] = found.bound
    return standard.changed(
        input_centre=two_parts(centre),
        input_factor=factor,
        input_spread=input_spread,
        input_bound=bound,
    )


def _for_groups(standard: Standard, inputs: Tensor, shares: Tensor, groups: Tensor) -> Standard:
    """Each group of encoded inputs, such as a column's levels, counts as one number would."""
    weights = (shares[:, 0] / len(shares)).to(inputs)
    offsets = inputs - inputs[0]  # So an input that never varies has a deviation of exactly 0.
    mean_offset = weights @ offsets
    centre = inputs[0].double() + mean_offset
    deviations = (weights @ offsets.sub_(mean_offset).square_()).sqrt().double()
    variances = groups.bincount(deviations.square())
    # A rare flag or level has little variance, and must not be blown up to a variance of 1.
    units = variances.clamp(min=0.5).sqrt()[groups].where(deviations > 0, 0)
    factor = _factor(units, varying=variances.count_nonzero())
    return standard.changed(
        input_centre=two_parts(centre), input_factor=factor, input_spread=factor * deviations
    )


def _factor(units: Tensor, varying: Tensor) -> Tensor:
    """It gives w·x a deviation of REACH, from so many `varying` inputs of these sizes."""
    return (REACH / (units * varying.sqrt())).where(units > 0, 0)


def _for_real_targets(standard: Standard, rows: TrainingSet, outputs: int) -> Standard:
    found = spread_of_targets(rows)
    targets = rows.loss.targets
    is_blurred = torch.finfo(torch.float32).eps * found.centre.abs() > BLUR * found.spread
    has_more_digits = (targets.float() != targets).any(0)
    needs_float64 = bool((is_blurred & has_more_digits & (found.spread > 0)).any())
    standard = standard.changed(output_spread=found.spread).centred_on(found.centre, needs_float64)
    if isinstance(rows.loss.base, Huber):  # Its pull on an outlier would never end.
        bound = (found.bound / found.spread).nan_to_num(math.inf, math.inf)
        standard = standard.changed(target_bound=bound)
    if rows.loss.base.users:  # It may weigh the targets unevenly.
        shift = found.spread * best_constant(standard.loss(rows.loss), outputs)
        standard = standard.centred_on(found.centre + shift, needs_float64)
    return standard
