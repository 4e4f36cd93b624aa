"""A first standardisation of some rows, in which every column and output counts alike."""

import math

import torch
from torch import Tensor

from torch_psdca.data import spread
from torch_psdca.data.standard import REACH, Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.losses import RowLoss
from torch_psdca.network.standardisation import Standardisation, two_parts
from torch_psdca.tables.columns import MOST_LEVELS, ColumnKind
from torch_psdca.tables.encoding import Encoding

ROOM = 1.5  # Times the farthest value that is no outlier. Outliers are drawn in to there.
WIDE = 64  # Numbers in a row. From there they may be pixels or an embedding, and get no ramps.
FEWEST_RAMPS, MOST_RAMPS = 4, 48  # For a number: √rows of them. More see finer thresholds.
PERIODS = (86_400, 7 * 86_400, 31_556_952)  # A day, a week and a year, in seconds.
MOST_STEPS = 60  # Towards the best constant prediction. Each may double the last.


def measured(
    rows: TrainingSet, outputs: int, dtype: torch.dtype, kinds: tuple[str, ...] | None
) -> Standard:
    """With a prior deviation of 1 and an R of 1. Columns of these `kinds` are encoded."""
    inputs, shares, encoding = rows.inputs.whole(), rows.shares, None
    if kinds is not None:
        encoding = _encoding(inputs.double(), shares, kinds).to(dtype)
        inputs = encoding(inputs.double())
    maps = Standardisation(inputs.shape[1], outputs, torch.empty(0, dtype=dtype, device="cpu"))
    maps.encoding, bound = encoding, torch.tensor(math.inf, device="cpu")
    if encoding is None:
        centre, size, farthest, outliers = spread.of_inputs(inputs, shares)
        unit, bound, count = size, (ROOM * farthest).where(outliers, bound), size.count_nonzero()
    else:
        centre, groups = (shares * inputs).mean(0), encoding.groups()
        size = (shares * (inputs - centre).square()).mean(0).sqrt()
        totals = groups.bincount(size.square())
        # A group has a variance of 1, but for a rare flag or level, which must not be blown up.
        unit, count = totals.clamp(min=0.5).sqrt()[groups] * (size > 0), totals.count_nonzero()
    factor = (REACH / (unit * count.sqrt())).where(unit > 0, 0)
    standard = Standard(maps, 1.0).changed(
        input_centre=two_parts(centre),
        input_factor=factor,
        input_spread=factor * size,
        input_bound=bound,
        deviation=1,
    )
    if rows.loss.real:
        centre, size, farthest, outliers = spread.of_targets(rows.loss.targets, shares)
        bound = (ROOM * farthest / size).where(outliers, math.inf)
        standard = standard.changed(output_centre=centre, output_spread=size, target_bound=bound)
        if rows.loss.base.users:  # It may weigh the targets unevenly.
            shift = size * best_constant(standard.loss(rows.loss), outputs)
            standard = standard.changed(output_centre=centre + shift)
    elif not rows.loss.base.on_labels:
        standard = standard.changed(output_centre=best_constant(rows.loss, outputs))
    return standard


def best_constant(loss: RowLoss, outputs: int) -> Tensor:
    """`[K]`, by steps that double until the slope turns and then halve. They need no curvature."""
    constant, step = loss.targets.new_zeros(outputs), loss.targets.new_full((outputs,), 0.5)
    turned, last = torch.zeros_like(constant, dtype=torch.bool), torch.zeros_like(constant)
    for _ in range(MOST_STEPS):
        slope = loss.derivative(constant.expand(len(loss), -1)).sum(0).sign().nan_to_num()
        turned |= slope * last < 0
        step, last = step * torch.where(turned, 0.5, 2.0), slope
        constant = constant - step * slope
        if (step * slope.abs()).max() < 1e-3:
            break
    return constant


def _encoding(cells: Tensor, shares: Tensor, kinds: tuple[str, ...]) -> Encoding:
    def indices(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device="cpu")

    numbers = [(column, 0) for column, kind in enumerate(kinds) if kind != ColumnKind.TEXT]
    numbers += [
        (c, period) for c, kind in enumerate(kinds) if kind == ColumnKind.DATE for period in PERIODS
    ]
    column, period = (indices([pair[side] for pair in numbers]) for side in (0, 1))
    values = cells[:, column].where(period == 0, cells[:, column] % period.clamp(min=1))
    centre = size = cells.new_empty(0)
    if numbers:
        centre, size, *_ = spread.of_inputs(values, shares)
    factor = size.reciprocal().where(size > 0, 0)

    ramps, edges = [], []
    count = min(max(math.isqrt(len(cells)), FEWEST_RAMPS), MOST_RAMPS)
    quantiles = torch.linspace(0, 1, count + 1, dtype=torch.float64, device="cpu")
    for index, own in enumerate(((values - centre) * factor).T if len(numbers) < WIDE else ()):
        distinct = own[~own.isnan()].float().unique()
        if len(distinct) > count:
            distinct = own.nanquantile(quantiles, interpolation="nearest").float().unique()
        if len(distinct) > 2:
            ramps += [index] * (len(distinct) - 1)
            edges.append(distinct.unfold(0, 2, 1))
    start, stop = torch.cat([cells.new_empty(0, 2), *edges]).T

    levels: list[int] = []
    codes = []
    for index in (index for index, kind in enumerate(kinds) if kind == ColumnKind.TEXT):
        found, counts = cells[~cells[:, index].isnan(), index].unique(return_counts=True)
        order = counts.argsort(descending=True, stable=True)[:MOST_LEVELS]
        codes += found[order[counts[order] > 1]].long().tolist()  # One row teaches nothing.
        levels += [index] * (len(codes) - len(levels))
    return Encoding(
        number_column=column,
        period=period if period.any() else period[:0],
        centre=two_parts(centre),
        factor=factor,
        ramp_number=indices(ramps),
        ramp_start=start,
        ramp_slope=1 / (stop - start),
        flag_column=cells.isnan().any(0).nonzero()[:, 0],
        level_column=indices(levels),
        level_code=indices(codes),
    )
