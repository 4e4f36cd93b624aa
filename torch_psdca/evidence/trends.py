"""Whether a model follows a date's trend past the last training row, or stays where it was."""

import copy

from torch_psdca.data.sample import evenly_spaced, part_of
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.evidence.backtest import RECENT, Backtest, is_recent
from torch_psdca.evidence.measuring import best_constant
from torch_psdca.solvers.automatic import TRIAL_ROWS

MARGIN = 1e-4  # In spreads. Rounding must not take the last date itself beyond its ceiling.


def with_ceilings(standard: Standard, sample: TrainingSet, dates: list[int]) -> Standard:
    """For those of these columns that have no trend. It changes nothing on the `sample`."""
    encoding = standard.maps.encoding
    if encoding is None or not dates:
        return standard
    highest = encoding.numbers(encoding.extended(sample.inputs.whole())).amax(0)
    raw = part_of(sample, evenly_spaced(len(sample), TRIAL_ROWS))
    rows = standard.apply(raw)
    constant = best_constant(rows.loss, len(standard.maps.intercept))
    slopes = rows.loss.base.derivative(constant.expand(len(rows), -1), rows.loss.targets)
    backtest = Backtest(rows.inputs.whole(), slopes, rows.shares)
    cells = raw.inputs.whole()
    encoded = encoding(cells)

    held = copy.deepcopy(encoding)
    held.ceiling, held.recent = encoding.open_ceilings()
    for column in dates:
        time = encoding.time_of(column)
        if not backtest.has_trend(cells[:, column], time):
            means = encoded[is_recent(cells[:, column])].mean(0)
            held.ceiling[time.number] = highest[time.number] + MARGIN
            held.recent[time.number] = means[time.number]
            held.recent[time.ramps] = means[time.ramps]
    return standard._replace(maps=copy.deepcopy(standard.maps, {id(encoding): held}))


def is_outdated(standard: Standard, sample: TrainingSet) -> bool:
    """Whether more than the recent rows lie beyond its ceilings, where all look alike."""
    encoding = standard.maps.encoding
    if encoding is None or encoding.ceiling is None:
        return False
    is_later = encoding.numbers(encoding.extended(sample.inputs.whole())) > encoding.ceiling
    return bool(is_later.any(1).double().mean() > RECENT)
