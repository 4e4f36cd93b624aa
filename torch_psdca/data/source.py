"""The user's rows, and the way from them to those that a solver sees."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from torch_psdca.core.precision import ROUNDING
from torch_psdca.data import loaders
from torch_psdca.data.arrays import checked_inputs, checked_labels
from torch_psdca.data.backbone import head_inputs
from torch_psdca.data.memory import Budget
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet, training_set
from torch_psdca.losses import LossChoice, RowLoss
from torch_psdca.losses.vetting import vet
from torch_psdca.network.model import MeanFieldNet, columns_of
from torch_psdca.network.neurons import kind_of
from torch_psdca.tables.columns import Columns
from torch_psdca.tables.tensors import Names, require_same_columns, warn_if_misaligned


@dataclass(frozen=True)
class Source:
    """`given` holds this rank's rows before any backbone or standardisation.

    Attributes:
        batches: The optimizer steps that make one pass over them.
        columns: Those of x, and `names` those of y.
    """

    model: MeanFieldNet
    given: TrainingSet
    loss: LossChoice
    backbone: nn.Module | None
    batches: int
    columns: Columns
    names: Names

    @staticmethod
    def read(
        budget: Budget,
        data: loaders.Data,
        loss: LossChoice,
        sample_weight: Any = None,
        backbone: nn.Module | None = None,
        draws: tuple[int, ...] = (),
        summed: Callable[[Tensor], Tensor] | None = None,
    ) -> "Source":
        """`draws` are their seeds. Ranks that share the rows have them `summed`."""
        model, columns = budget.model, columns_of(budget.model)
        if backbone is not None and not isinstance(backbone, nn.Module):
            raise TypeError(f"backbone must be a torch.nn.Module, got {type(backbone).__name__}")
        if backbone is not None and model in backbone.modules():
            raise ValueError("backbone contains the MeanFieldNet. Pass only the layers before it")
        columns = columns if columns.kinds and backbone is None else Columns()
        reader = loaders.Reader(
            columns=columns,
            stream_length=budget.plan,
            draw_seeds=draws,
            takes_keywords=backbone is not None,
            is_sharded=summed is not None,
        )
        return _source(reader, data, model, loss, sample_weight, backbone, summed)

    def other(self, data: loaders.Data, weights: Any = None) -> "Source":
        """Held-out rows of the same kind."""
        reader = loaders.Reader(columns=self.columns, takes_keywords=self.backbone is not None)
        other = _source(reader, data, self.model, self.loss, weights, self.backbone, None)
        require_same_columns(other.names, self.names, "the held-out y")
        return other

    @property
    def model_columns(self) -> Columns:
        """Those of the model's own inputs."""
        return (
            self.columns if self.backbone is None else columns_of(self.model)._replace(names=None)
        )

    def rows(self) -> TrainingSet:
        """As the model receives them now."""
        if self.backbone is None:
            return self.given
        return replace(self.given, inputs=head_inputs(self.backbone, self.given.inputs, self.model))

    def held_out(self, standard: Standard | None) -> TrainingSet:
        return self.rows() if standard is None else standard.apply(self.rows(), training=False)

    def checked(self, rows: TrainingSet, standard: Standard | None) -> TrainingSet:
        """These `rows`, standardised, once the loss and the targets are seen to suit the model."""
        solved, scale = (
            kind_of(self.model.neuron).has_output_weights,
            (standard or self.model).scale,
        )
        if standard is not None:
            standard.warn_of_losses(rows.loss)
            rows = standard.apply(rows)
        elif not solved:
            _warn_if_out_of_reach(rows.loss, scale)
        if rows.loss.base.users:
            vet(rows.loss, self.model.out_features, None if solved else scale)
        return rows


def _source(
    reader: loaders.Reader,
    data: loaders.Data,
    model: MeanFieldNet,
    loss: LossChoice,
    weights: Any,
    backbone: nn.Module | None,
    summed: Callable[[Tensor], Tensor] | None,
) -> Source:
    rows = reader.read(data)
    if isinstance(data, (tuple, list)):
        warn_if_misaligned(
            x=data[0] if hasattr(data[0], "iloc") else data[1], sample_weight=weights
        )
    labels = checked_labels(rows.y, len(rows.x), model.particles.dtype)
    inputs = checked_inputs(rows.x, model if backbone is None else None, rows.is_streamed)
    draws = max(1, len(reader.draw_seeds))
    given = training_set(inputs, labels, model, loss, weights, draws, summed)
    return Source(model, given, loss, backbone, rows.batches, rows.columns, rows.target_names)


def _warn_if_out_of_reach(loss: RowLoss, bound: float) -> None:
    if not loss.real:
        return
    largest = float(loss.targets.abs().max())
    if largest > bound * (1 + ROUNDING):
        warnings.warn(
            f"targets reach ±{largest:.4g}, but the model's outputs stay within ±scale = "
            f'±{bound:g}. Give MeanFieldNet scale="auto", or a larger one',
            stacklevel=2,
        )
