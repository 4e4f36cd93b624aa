"""From a source of rows to a run with its settings."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch

from torch_psdca.arguments import count
from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.data.level_means import CrossFit, cross_fit, crowded_columns
from torch_psdca.data.origins import with_origins
from torch_psdca.data.sample import sample_of_all_ranks
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.evidence.settings import Selection, Settings
from torch_psdca.network.model import columns_of, is_trained, resize
from torch_psdca.solvers.family import Family
from torch_psdca.solvers.state import Start
from torch_psdca.tables.columns import Columns
from torch_psdca.tables.tensors import require_same_columns
from torch_psdca.training.run import Run


class Chosen(NamedTuple):
    settings: Settings
    keeps_standard: bool


def draw_seeds(draws: int | None, seed: int | None, rank: int) -> tuple[int, ...]:
    """With no `seed` they are the same in every run, so that such a run resumes too."""
    if draws is None:
        return ()
    generator = stream(seed or 0, Purpose.DRAWS, rank, torch.device("cpu"))
    shape = (count("draws", draws),)
    return tuple(torch.randint(1, 2**62, shape, generator=generator, device="cpu").tolist())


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
    total = sum(family.ranks.row_holders(len(rows)))
    levels = None
    if family.model.standardisation is not None:  # Otherwise only the number of rows matters.
        levels = None if from_backbone else _level_means(family, rows)
        rows = sample_of_all_ranks(rows, family.budget, family.ranks)
    selection = Selection(
        family=family, sample=rows, total=total, from_backbone=from_backbone, levels=levels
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
    if family.model.standardisation is not None:
        source = replace(source, given=with_origins(source.given, ranks))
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
    starts_warm = warm_start and (kept is None or keeps_standard)
    run = Run(family, source, rows, settings.standard, seed=seed, starts_warm=starts_warm)
    run.assumptions.expects_fresh_start = warm_start
    run.basis = settings.basis
    run.state = replace(run.state, work=settings.work / ranks.total)
    if settings.first_phase != Start():  # It holds only for as long as these λ do.
        lambdas = settings.lambda1, settings.lambda2
        run.state = replace(run.state, phase_state=settings.first_phase, lambdas=lambdas)
    return run, settings


def _level_means(family: Family, rows: TrainingSet) -> CrossFit | None:
    columns = crowded_columns(rows, columns_of(family.model).kinds or (), family.ranks)
    if not len(columns):
        return None
    return cross_fit(rows, columns, family.ranks, family.model.particles.dtype)


def _make_room_for_encoding(family: Family, standard: Standard) -> None:
    """Give an untrained model its final shape now, before autograd holds a graph of the old one."""
    model = family.model
    if standard.maps.encoding is None or is_trained(model):
        return
    resize(model, family.neuron.num_parameters(len(standard.maps.input_factor), model.out_features))
    model.standardisation = copy.deepcopy(standard.maps).to(model.particles.device)
    model.standardisation.deviation.zero_()  # It counts as filled only from the first step.
