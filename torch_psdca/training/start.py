"""From a source of rows to a run with its settings."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch_psdca.data import origins
from torch_psdca.data.census import census
from torch_psdca.data.rarities import with_rarities
from torch_psdca.data.sample import most_rows, of_all_ranks, part_of, sampled
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.evidence.settings import ROUGH_TRIAL_ROWS, Selection, Settings
from torch_psdca.network.description import resize
from torch_psdca.network.model import columns_of, is_trained
from torch_psdca.solvers.family import Family
from torch_psdca.solvers.state import Start
from torch_psdca.tables.columns import Columns
from torch_psdca.training.run import Run, require_trained_columns

# On many rows the columns are measured on about so many cells. More would outlast the training.
WIDE_SAMPLE = 2**21


class Started(NamedTuple):
    """If there is a way to `complete` it, its `settings` only stand in for the automatic ones.

    Those take time to choose, and a run that resumes needs none.
    """

    run: Run
    settings: Settings
    complete: Callable[[], "Started"] | None = None


def selection_for(family: Family, rows: TrainingSet, from_backbone: bool = False) -> Selection:
    model = family.model
    ranks = family.ranks
    total = sum(ranks.row_holders(len(rows)))
    originals = total if rows.originals is None else origins.count(rows.originals, ranks)
    kinds = () if from_backbone else columns_of(model).kinds or ()
    levels = census(rows, kinds, ranks, model.particles.dtype)
    if model.standardisation is not None or rows.loss.base.levels:  # Or only their number matters.
        most = most_rows(family.budget)
        if family.has_many_rows(rows, total, originals) and not rows.inputs.is_sparse:
            most = min(most, max(WIDE_SAMPLE // model.in_features, ROUGH_TRIAL_ROWS))
        taken = with_rarities(rows, sampled(rows, most, ranks), levels)
        rows = of_all_ranks(part_of(rows, taken), ranks)
    return Selection(
        family=family,
        sample=rows,
        total=total,
        originals=originals,
        levels=levels,
        from_backbone=from_backbone,
    )


def start(
    family: Family,
    source: Source,
    *,
    lambda1: float | None,
    lambda2: float | None,
    seed: int,
    warm_start: bool,
) -> Started:
    """A warm start whose standardisation no longer suits the rows starts afresh."""
    model = family.model
    ranks = family.ranks
    source = _with_all_ranks(family, source)
    rows = source.rows()
    was_trained = is_trained(model)
    kept = None
    if warm_start and was_trained:
        require_trained_columns(source, model)
        kept = Standard.of(model)
        kept = kept and kept.with_means_of(rows, ranks)
    is_automatic = model.standardisation is not None and lambda1 is None and lambda2 is None
    will_change = source.backbone is not None and not (is_automatic and source.is_frozen)
    selection = selection_for(family, rows, from_backbone=will_change)

    def choose() -> tuple[Settings, bool]:
        settings = selection.settings(lambda1, lambda2, kept)
        return settings, warm_start and (kept is None or settings.standard is kept)

    def new_run(settings: Settings) -> Run:
        make_room(family, settings.standard)
        return Run(family, source, rows, settings.standard, seed=seed, starts_warm=warm_start)

    if not is_automatic or ranks.size > 1:  # Ranks choose together, so one cannot do it later.
        settings, starts_warm = ranks.on_first(choose)
        return _settled(new_run(settings), rows, settings, starts_warm)
    provisional = selection.before_evidence(kept)
    run = new_run(provisional)

    def complete() -> Started:
        if warm_start and is_trained(model) != was_trained:  # It has been loaded since.
            reread = source.read_as(columns_of(model))
            anew = start(family, reread, lambda1=None, lambda2=None, seed=seed, warm_start=True)
            return anew if anew.complete is None else anew.complete()
        return _settled(run, rows, *choose())

    return Started(run, provisional, complete)


def make_room(family: Family, standard: Standard | None) -> None:
    """Give an untrained model its final shape now, before autograd or a wrapper holds the old."""
    model = family.model
    if standard is None or is_trained(model):
        return
    resize(model, family.neuron.num_parameters(len(standard.maps.input_factor), model.out_features))
    maps = copy.deepcopy(standard.maps)
    maps.deviation.zero_()  # It counts as filled only from the first step.
    encoding = maps.encoding
    if encoding is not None and encoding.ceiling is None and columns_of(model).dates:
        encoding.ceiling, encoding.recent = encoding.open_ceilings()
    model.standardisation = maps.to(model.particles.device)


def _with_all_ranks(family: Family, source: Source) -> Source:
    """With their levels, and with the rows' origins among theirs."""
    ranks = family.ranks
    columns = source.columns
    ranks.require_same({"the columns' names or kinds": (columns.names, columns.meaning)})
    source = replace(source, columns=Columns.joined(ranks.row_holders(columns)))
    if family.model.standardisation is None and source.given.groups is None:
        return source
    return replace(source, given=origins.with_origins(source.given, ranks))


def _settled(run: Run, rows: TrainingSet, settings: Settings, starts_warm: bool) -> Started:
    """The run, which has not begun, with these settings."""
    if settings.quantile is not None:
        run.source = run.source.smoothed_as(settings.quantile)
        rows = rows.with_loss(settings.quantile)
    run.standardise(rows, settings.standard)
    run.starts_warm = starts_warm
    run.basis = settings.basis if run.source.backbone is None else None
    state = replace(run.state, work=settings.work / run.ranks.total)
    if settings.first_phase != Start():  # It holds only for as long as these λ do.
        lambdas = settings.lambda1, settings.lambda2
        state = replace(state, phase_state=settings.first_phase, lambdas=lambdas)
    run.state = state
    return Started(run, settings)
