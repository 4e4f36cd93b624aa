"""The user's rows, and the way from them to those that a solver sees."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_psdca.core.precision import ROUNDING
from torch_psdca.data import loaders
from torch_psdca.data.arrays import checked_inputs, checked_labels
from torch_psdca.data.backbone import head_inputs
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.draws import Draws
from torch_psdca.data.memory import Budget
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet, training_set
from torch_psdca.losses import Loss, LossChoice, RowLoss
from torch_psdca.losses.vetting import vet
from torch_psdca.network.model import MeanFieldNet, columns_of
from torch_psdca.tables.columns import Columns
from torch_psdca.tables.frames import Names
from torch_psdca.tables.tensors import require_aligned, require_same_columns


class _Redraw(NamedTuple):
    """`read` takes the user's augmented data set again, with other draws."""

    read: Callable[[Draws], "Source"] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Redraw, ()  # A data set need not pickle.


@dataclass(frozen=True, kw_only=True)
class Source:
    """`given` holds this rank's rows before any backbone or standardisation.

    Attributes:
        batches: The optimizer steps that make one pass over them.
        columns: Those of x, and `target_names` those of y.
        table: The user's own x, if `given` holds the codes of its cells. It is not copied.
        draws: Those that `given` holds, if the data set augments its rows.
    """

    model: MeanFieldNet
    given: TrainingSet
    loss: LossChoice
    backbone: nn.Module | None
    batches: int
    columns: Columns
    target_names: Names
    table: Any
    draws: Draws | None = None
    redraw: _Redraw = _Redraw()  # noqa: RUF009

    @staticmethod
    def read(
        budget: Budget,
        data: loaders.Data,
        loss: LossChoice,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        backbone: nn.Module | None = None,
        draws: Draws | None = None,
        summed: Callable[[Tensor], Tensor] | None = None,
    ) -> "Source":
        """Ranks that share out the rows give a way to have a tensor `summed` over them."""
        model = budget.model
        if backbone is not None and not isinstance(backbone, nn.Module):
            raise TypeError(f"backbone must be a torch.nn.Module, got {type(backbone).__name__}")
        if backbone is not None and model in backbone.modules():
            raise ValueError("backbone contains the MeanFieldNet. Pass only the layers before it")
        takes_table = backbone is None and columns_of(model).kinds
        reader = loaders.Reader(
            columns=columns_of(model) if takes_table else Columns(),
            stream_length=budget.stream_length,
            draws=draws,
            takes_keywords=backbone is not None,
            is_sharded=summed is not None,
        )
        source = _read(reader, data, model, loss, sample_weight, backbone, summed, groups)
        if draws is None:
            return source
        length = budget.planned_length(source.given.given_rows)  # An encoding will change it.

        def read_again(other_draws: Draws) -> Source:
            other = replace(reader, draws=other_draws, stream_length=lambda _: length)
            return _read(other, data, model, loss, sample_weight, backbone, summed, groups)

        return replace(source, redraw=_Redraw(read_again))

    def other(self, data: loaders.Data, sample_weight: Any = None) -> "Source":
        """Held-out rows of the same kind."""
        reader = loaders.Reader(
            columns=self.columns, takes_keywords=self.backbone is not None, is_held_out=True
        )
        try:
            other = _read(reader, data, self.model, self.loss, sample_weight, self.backbone)
        except ValueError as error:
            raise ValueError(f"the validation rows cannot be used: {error}") from error
        require_same_columns(other.target_names, self.target_names, "the held-out y")
        return other.smoothed_as(self.given.loss.base)

    def smoothed_as(self, base: Loss) -> "Source":
        """With this loss, if it is a quantile loss, whose smoothing depends on the rows."""
        if not base.levels:
            return self
        return replace(self, given=self.given.with_loss(base))

    def read_as(self, columns: Columns) -> "Source":
        """With the table's cells as a model with these `columns` reads them."""
        if self.table is None or columns.kinds is None or columns.meaning == self.columns.meaning:
            return self
        columns = columns.for_training_on(self.table)
        inputs = checked_inputs(Blocks.held([columns.codes(self.table, "x")]), self.model)
        if self.given.weights is not None:
            inputs = inputs.where(self.given.weights[:, 0] > 0)
        return replace(self, given=replace(self.given, inputs=inputs), columns=columns)

    def drawn_by(self, rows_a_seed: int | None) -> "Source":
        """With any draws made anew, if they were not made so many rows at a time."""
        if self.draws is None or self.draws.rows_a_seed == rows_a_seed or not self.redraw.read:
            return self
        again = self.redraw.read(self.draws._replace(rows_a_seed=rows_a_seed))
        given = replace(again.given, originals=self.given.originals, groups=self.given.groups)
        return replace(self, given=given, draws=again.draws)

    @property
    def is_frozen(self) -> bool:
        """Whether no layer before the model can be trained."""
        weights = () if self.backbone is None else self.backbone.parameters()
        return not any(weight.requires_grad for weight in weights)

    @property
    def model_columns(self) -> Columns:
        """Those of the model's own inputs."""
        if self.backbone is None:
            return self.columns
        return columns_of(self.model)._replace(names=None)

    def rows(self) -> TrainingSet:
        """As the model receives them now."""
        if self.backbone is None:
            return self.given
        return replace(self.given, inputs=head_inputs(self.backbone, self.given.inputs, self.model))

    def held_out(self, standard: Standard | None) -> TrainingSet:
        """Standardised for scoring, so with their outliers as they are."""
        return self.rows() if standard is None else standard.apply(self.rows(), training=False)

    def checked(
        self, rows: TrainingSet, standard: Standard | None, output_bound: float | None
    ) -> TrainingSet:
        """These `rows`, standardised, once the loss and the targets are seen to suit the model."""
        if standard is not None:
            rows = standard.apply(rows)
        elif output_bound is not None:
            _warn_if_out_of_reach(rows.loss, output_bound)
        if rows.loss.base.users:
            vet(rows.loss, self.model.out_features, output_bound)
        return rows


def _read(
    reader: loaders.Reader,
    data: loaders.Data,
    model: MeanFieldNet,
    loss: LossChoice,
    sample_weight: Any,
    backbone: nn.Module | None,
    summed: Callable[[Tensor], Tensor] | None = None,
    groups: Any = None,
) -> Source:
    rows = reader.read(data)
    if isinstance(data, (tuple, list)) and len(data) == 2:
        require_aligned(x=data[0], y=data[1], sample_weight=sample_weight, groups=groups)
    labels = checked_labels(rows.y, len(rows.x), model.particles.dtype)
    inputs = checked_inputs(rows.x, model if backbone is None else None, rows.is_streamed)
    draws = reader.draw_count
    return Source(
        model=model,
        given=training_set(inputs, labels, model, loss, sample_weight, draws, summed, groups),
        loss=loss,
        backbone=backbone,
        batches=rows.batches,
        columns=rows.columns,
        target_names=rows.target_names,
        table=rows.table,
        draws=reader.draws,
    )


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
