"""From a source of rows to a run with its settings."""

import copy
from dataclasses import replace

import torch

from torch_psdca.arguments import count
from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.ranks import Ranks
from torch_psdca.data.memory import Budget
from torch_psdca.data.sample import sample_of_all_ranks
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.evidence.settings import Selection, Settings
from torch_psdca.network.model import columns_of, is_trained, resize
from torch_psdca.network.neurons import Kind, kind_of
from torch_psdca.solvers.base import Solver
from torch_psdca.tables.columns import Columns
from torch_psdca.tables.tensors import require_same_columns
from torch_psdca.training.run import Run


def draw_seeds(neuron: Kind, draws: int | None, seed: int | None, rank: int) -> tuple[int, ...]:
    """With no `seed` they are the same in every run, so that such a run resumes too."""
    if draws is None:
        return ()
    if not neuron.has_output_weights:
        raise ValueError('draws needs solved output weights, as neuron="relu" and Readout have')
    generator = stream(seed or 0, Purpose.DRAWS, rank, torch.device("cpu"))
    shape = (count("draws", draws),)
    return tuple(torch.randint(1, 2**62, shape, generator=generator, device="cpu").tolist())


def chosen(
    budget: Budget,
    ranks: Ranks,
    rows: TrainingSet,
    lambdas: tuple[float | None, float | None],
    kept: Standard | None = None,
    learnt: bool = False,
) -> tuple[Settings, bool]:
    """The settings, and whether they have the `kept` standardisation."""
    model = budget.model
    if model.standardisation is None:  # Its defaults need only the number of rows.
        sample, total = rows, sum(ranks.row_holders(len(rows)))
    else:
        sample, total = sample_of_all_ranks(rows, budget, ranks), sum(ranks.row_holders(len(rows)))

    def choose() -> tuple[Settings, bool]:
        settings = Selection(model, sample, total, ranks.total, learnt).settings(*lambdas, kept)
        return settings, settings.standard is kept

    settings, same = ranks.on_first(choose)
    maps = settings.standard and settings.standard.maps
    if maps and maps.encoding and not is_trained(model):
        # Now, since a graph that autograd holds would not survive a later change of shape.
        resize(
            model, kind_of(model.neuron).num_parameters(len(maps.input_factor), model.out_features)
        )
        model.standardisation = copy.deepcopy(maps).to(model.particles.device)
        model.standardisation.deviation.zero_()
    return settings, same


def started(
    budget: Budget,
    source: Source,
    solver: Solver,
    lambda1: float | None,
    lambda2: float | None,
    warm: bool,
) -> tuple[Run, float, float]:
    """A `warm` start whose standardisation no longer suits the rows starts afresh."""
    solver.ranks.require_same({"the columns' names or kinds": source.columns._replace(levels=())})
    source = replace(source, columns=Columns.joined(solver.ranks.row_holders(source.columns)))
    rows, kept = source.rows(), Standard.of(budget.model) if warm else None
    learnt = source.backbone is not None
    if warm:
        require_same_columns(source.model_columns.names, columns_of(budget.model).names, "x")
    settings, same = chosen(budget, solver.ranks, rows, (lambda1, lambda2), kept, learnt)
    run = Run(budget, source, rows, settings.standard, solver, warm and (kept is None or same))
    run.assumptions.afresh = warm
    run.state = replace(run.state, work=settings.work / solver.ranks.total)
    return run, settings.lambda1, settings.lambda2
