"""The user's rows, and the way from them to those that a solver sees."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from torch_psdca.data import loaders
from torch_psdca.data.backbone import BATCH, head_inputs
from torch_psdca.data.memory import Budget
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet, digest, training_set, warn_if_out_of_reach
from torch_psdca.losses import LossChoice
from torch_psdca.losses.vetting import vet
from torch_psdca.model import MeanFieldNet
from torch_psdca.tensors import Names, require_same_columns


@dataclass(frozen=True)
class Source:
    """`given` holds the rows before any backbone or standardisation.

    Attributes:
        batches: The optimizer steps that make one pass over them.
        columns: The names in x and in y, where those are data frames.
    """

    model: MeanFieldNet
    given: TrainingSet
    loss: LossChoice
    backbone: nn.Module | None
    batches: int
    columns: tuple[Names, Names]

    @staticmethod
    def read(
        budget: Budget,
        data: loaders.Data,
        loss: LossChoice,
        sample_weight: Any = None,
        backbone: nn.Module | None = None,
    ) -> "Source":
        model = budget.model
        if backbone is not None and not isinstance(backbone, nn.Module):
            raise TypeError(f"backbone must be a torch.nn.Module, got {type(backbone).__name__}")
        if backbone is not None and model in backbone.modules():
            raise ValueError("backbone contains the MeanFieldNet. Pass only the layers before it")
        x, y, batches, columns = loaders.read(data, budget.require_room)
        given = training_set(x, y, model, loss, sample_weight, raw=backbone is not None)
        return Source(model, given, loss, backbone, batches, columns)

    @property
    def input_names(self) -> Names:
        """Those of the model's own inputs."""
        return self.columns[0] if self.backbone is None else None

    def other(self, data: loaders.Data, weights: Any = None) -> "Source":
        """Held-out rows of the same kind."""
        x, y, _, columns = loaders.read(data, lambda rows: None)
        for name, found, trained in zip("xy", columns, self.columns, strict=True):
            require_same_columns(found, trained, f"the held-out {name}")
        given = training_set(x, y, self.model, self.loss, weights, raw=self.backbone is not None)
        return replace(self, given=given)

    def rows(self) -> TrainingSet:
        """As the model receives them now."""
        if self.backbone is None:
            return self.given
        return replace(self.given, inputs=head_inputs(self.backbone, self.given.inputs, self.model))

    def held_out(self, standard: Standard | None) -> TrainingSet:
        return self.rows() if standard is None else standard.apply(self.rows(), training=False)

    def fingerprint(self) -> str | None:
        """It changes when the backbone does, and costs less than all the rows."""
        if self.backbone is None:
            return None
        inputs = self.given.inputs
        return digest(head_inputs(self.backbone, inputs[:: 1 + len(inputs) // BATCH], self.model))

    def checked(self, rows: TrainingSet, standard: Standard | None) -> TrainingSet:
        """These `rows`, standardised, once the loss and the targets are seen to suit the model."""
        if standard is None:
            warn_if_out_of_reach(rows, self.model)
        else:
            standard.warn_of_losses(rows)
            rows = standard.apply(rows)
        scale = self.model.scale if standard is None else standard.scale
        if rows.loss.base.users:
            vet(rows.loss, self.model.out_features, scale)
        return rows
