"""The user's own held-out rows, for the length of a fit."""

from dataclasses import replace

from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.solvers.family import Family
from torch_psdca.solvers.problem import Problem
from torch_psdca.training.record import Record


class Validation:
    """They are taken again only when the run's rows are, which then gives it another problem."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._bound: Problem | None = None

    def joined(self, family: Family, bound: Problem, standard: Standard | None) -> Problem:
        """The `bound` problem with these rows."""
        if bound is not self._bound:
            self._rows: TrainingSet = self._source.held_out(standard)
            self._joined = family.with_validation(bound, self._rows)
            self._bound = bound
        return self._joined

    def scored(self, model: MeanFieldNet, record: Record) -> Record:
        """For a model of the problem that they last joined."""
        predictions = self._rows.predicted(model)
        return replace(
            record,
            validation_loss=self._rows.mean_loss(predictions),
            validation_accuracy=self._rows.accuracy(predictions),
        )
