"""From a source of rows to a run with its settings."""

import copy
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
from torch_psdca.network.model import columns_of, is_trained, resize
from torch_psdca.solvers.family import Family
from torch_psdca.solvers.state import Start
from torch_psdca.tables.columns import Columns
from torch_psdca.tables.tensors import require_same_columns
from torch_psdca.training.run import Run

# On many rows the columns are measured on about so many cells. More would outlast the training.
WIDE_SAMPLE = 2**21


class Chosen(NamedTuple):
    settings: Settings
    keeps_standard: bool


def choose(
    family: Family,
    rows: TrainingSet,
    *,
    lambda1: float | None,
    lambda2: float | None,
    kept: Standard | None = None,
    from_backbone: bool = False,
) -> Chosen:
    """The settings that are not given. The `kept` standardisation stays if it suits the rows."""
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
    selection = Selection(
        family=family,
        sample=rows,
        total=total,
        originals=originals,
        levels=levels,
        from_backbone=from_backbone,
    )

    def on_this_rank() -> Chosen:
        settings = selection.settings(lambda1, lambda2, kept)
        return Chosen(settings, keeps_standard=settings.standard is kept)

    chosen = family.ranks.on_first(on_this_rank)
    if chosen.settings.standard is not None:
        _make_room_for_encoding(family, chosen.settings.standard)
    return chosen


def start(
    family: Family,
    source: Source,
    *,
    lambda1: float | None,
    lambda2: float | None,
    seed: int,
    warm_start: bool,
) -> tuple[Run, Settings]:
    """A warm start whose standardisation no longer suits the rows starts afresh."""
    ranks = family.ranks
    columns = source.columns
    ranks.require_same({"the columns' names or kinds": (columns.names, columns.meaning)})
    source = replace(source, columns=Columns.joined(ranks.row_holders(columns)))
    if family.model.standardisation is not None or source.given.groups is not None:
        source = replace(source, given=origins.with_origins(source.given, ranks))
    rows = source.rows()
    kept = None
    if warm_start:
        require_same_columns(source.model_columns.names, columns_of(family.model).names, "x")
        kept = Standard.of(family.model)
        kept = kept and kept.with_means_of(rows, ranks)
    settings, keeps_standard = choose(
        family,
        rows,
        lambda1=lambda1,
        lambda2=lambda2,
        kept=kept,
        from_backbone=source.backbone is not None,
    )
    if settings.quantile is not None:
        source = source.smoothed_as(settings.quantile)
        rows = rows.with_loss(settings.quantile)
    starts_warm = warm_start and (kept is None or keeps_standard)
    run = Run(family, source, rows, settings.standard, seed=seed, starts_warm=starts_warm)
    run.assumptions.expects_fresh_start = warm_start
    run.basis = settings.basis
    run.state = replace(run.state, work=settings.work / ranks.total)
    if settings.first_phase != Start():  # It holds only for as long as these λ do.
        lambdas = settings.lambda1, settings.lambda2
        run.state = replace(run.state, phase_state=settings.first_phase, lambdas=lambdas)
    return run, settings


def _make_room_for_encoding(family: Family, standard: Standard) -> None:
    """Give an untrained model its final shape now, before autograd holds a graph of the old one."""
    model = family.model
    if standard.maps.encoding is None or is_trained(model):
        return
    resize(model, family.neuron.num_parameters(len(standard.maps.input_factor), model.out_features))
    model.standardisation = copy.deepcopy(standard.maps).to(model.particles.device)
    model.standardisation.deviation.zero_()  # It counts as filled only from the first step.
