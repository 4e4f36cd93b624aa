"""The standardised problem of `scale="auto"`, and the way from a user's rows to it."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.ranks import Ranks
from torch_psdca.core.sizes import at_once
from torch_psdca.core.sparse import Inputs, moments
from torch_psdca.data import spread
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.level_means import CrossFit, cross_fit
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.losses import RowLoss
from torch_psdca.losses.quantile import Quantile
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.standardisation import Standardisation, two_parts

REACH = 2.0  # The prior's deviation of w·x, before the evidence has had its say.


class Standard(NamedTuple):
    """The maps, on the CPU, and R.

    A user's loss gets raw predictions and targets `as_written`. Runs of format 3 gave it
    standardised ones. `means_by_fold` is that of a `CrossFit`, if the encoding has level means.
    """

    maps: Standardisation
    scale: float
    as_written: bool = True
    means_by_fold: Tensor | None = None

    @staticmethod
    def of(model: MeanFieldNet) -> "Standard | None":
        """A copy of the one that a model has been given, if any."""
        maps = model.standardisation
        if maps is None or not maps.is_filled:
            return None
        return Standard(copy.deepcopy(maps).cpu(), model.scale)

    def stored(self) -> dict[str, Any]:
        buffers = {name: value.clone() for name, value in self.maps.state_dict().items()}
        if self.means_by_fold is not None:
            buffers["means_by_fold"] = self.means_by_fold.clone()
        return {"scale": self.scale, "as_written": self.as_written} | buffers

    @staticmethod
    def restored(stored: dict[str, Any]) -> "Standard":
        buffers = {name: value.cpu() for name, value in stored.items() if isinstance(value, Tensor)}
        means_by_fold = buffers.pop("means_by_fold", None)
        maps = Standardisation.of(buffers)
        scale = float(stored["scale"])
        if "as_written" in stored:
            return Standard(maps, scale, stored["as_written"], means_by_fold)
        # Format 3 drew outliers in to 30 spreads, and those among the targets to R.
        varying = max(1, int(maps.input_factor.count_nonzero()))
        maps.input_bound.copy_(30 * REACH / math.sqrt(varying) / maps.input_factor)
        maps.target_bound.fill_(scale)
        return Standard(maps, scale, as_written=False)

    def changed(self, **buffers: Tensor | float) -> "Standard":
        """What stays is shared with this one."""
        staying = [values for name, values in self.maps.named_buffers() if name not in buffers]
        shared = {id(part): part for part in (*staying, *self.maps.children())}
        maps = copy.deepcopy(self.maps, shared)
        for name, values in buffers.items():
            getattr(maps, name).copy_(torch.as_tensor(values, device="cpu"))
        return self._replace(maps=maps)

    def centred_on(self, centre: Tensor, needs_float64: bool) -> "Standard":
        """For the outputs."""
        if not needs_float64:
            return self.changed(output_centre=centre)
        coarse, fine = two_parts(centre)
        standard = self.changed(output_centre=coarse)
        standard.maps.output_rest = fine.to(standard.maps.output_centre)
        return standard

    def stretched(self, factors: Tensor | float) -> "Standard":
        """With the prior of each input's weight so many times wider."""
        return self.changed(
            input_factor=self.maps.input_factor * factors,
            input_spread=self.maps.input_spread * factors,
        )

    def sharing(self, inputs: Tensor) -> "Standard":
        """With one spread for all these inputs. A rare one would be blown up by its own."""
        centre, variance = moments(inputs)
        factor = (self.maps.input_spread.norm() * variance.sum().rsqrt()).nan_to_num(1, posinf=1)
        spreads = factor * variance.sqrt() if variance.any() else self.maps.input_spread
        shared = self.changed(
            input_centre=two_parts(centre),
            input_factor=factor,
            input_spread=spreads,
            input_bound=math.inf,
        )
        shared.maps.differences = None
        return shared

    def for_backbone(self, outputs: Tensor) -> "Standard":
        """With one spread for all these, to which their outliers add nothing."""
        found = spread.of_inputs(outputs, outputs.new_ones(len(outputs), 1, dtype=torch.float64))
        is_outlier = (outputs - found.centre).abs() > found.bound
        shared = self.sharing(outputs.where(~is_outlier, found.centre.to(outputs)))
        return shared.changed(input_bound=found.bound)

    def with_means_of(self, rows: TrainingSet, ranks: Ranks) -> "Standard":
        """With any level means taken anew, from the `rows` that it is now to train on."""
        encoding = self.maps.encoding
        if encoding is None or encoding.means is None:
            return self
        found = cross_fit(rows, encoding.means.column, ranks, encoding.factor.dtype)
        maps = copy.deepcopy(self.maps, {id(encoding.means): found.means})
        return self._replace(maps=maps, means_by_fold=found.by_fold)

    def apply(self, rows: TrainingSet, training: bool = True) -> TrainingSet:
        """The targets of `training` rows are drawn in to any bound."""
        return replace(
            rows, inputs=self.inputs(rows, training), loss=self.loss(rows.loss, training)
        )

    def inputs(self, rows: TrainingSet, training: bool = True) -> Blocks:
        """The level means of `training` rows leave out their own folds."""
        encoding = self.maps.encoding
        if encoding is None:
            return rows.inputs.map(partial(_inputs, self.maps))
        if training and encoding.means is not None and self.means_by_fold is not None:
            cells = CrossFit(encoding.means, self.means_by_fold).extended(rows)
        else:
            cells = rows.inputs.map(encoding.extended)
        return _Encoded.of(cells, self.maps)

    def loss(self, loss: RowLoss, training: bool = True) -> RowLoss:
        """Of standardised predictions."""
        maps = self.maps
        spreads = maps.output_spread.double()
        is_format_3_with_real_targets = not self.as_written and (spreads != 1).any()
        if loss.base.on_residuals or is_format_3_with_real_targets:
            targets = self.targets(loss.targets)
            if training:
                bound = maps.target_bound.double()
                targets = targets.clamp(-bound, bound)
            loss = replace(loss, targets=targets)
            if isinstance(loss.base, Quantile):
                width = loss.base.width / (float(spreads[0]) or 1)
                loss = replace(loss, base=replace(loss.base, width=width))
        elif not loss.base.on_labels:
            base = loss.base.in_units(maps.exact_output_centre(), spreads.where(spreads > 0, 1))
            loss = replace(loss, base=base)
        weights = maps.output_weight.double()
        if (weights == 1).all():
            return loss
        are_alike = (weights == weights[0]).all()
        return loss.times(weights[:1] if are_alike else weights)

    def targets(self, raw: Tensor) -> Tensor:
        return self.maps.targets(raw)


@dataclass(frozen=True)
class _Encoded(Blocks):
    """Standardised inputs whose product with a matrix comes straight from their `cells`."""

    cells: Blocks
    maps: Standardisation

    @staticmethod
    def of(cells: Blocks, maps: Standardisation) -> "_Encoded":
        assert maps.encoding is not None, "only a table has cells"
        few_rows = cells.split(at_once(len(maps.input_factor)))  # A cell becomes many inputs.
        inputs = few_rows.map(maps.encoding.inputs).map(maps.standardised)
        return _Encoded(inputs.lengths, inputs.read, cells=cells, maps=maps)

    @property
    def is_sparse(self) -> bool:
        return False

    def where(self, kept: Tensor) -> Blocks:
        return _Encoded.of(self.cells.where(kept), self.maps)

    def split(self, most: int) -> Blocks:
        return _Encoded.of(self.cells.split(most), self.maps)

    def times(self, matrix: Tensor) -> Blocks:
        products = self.cells.map(self.maps.lookups(matrix.cpu()))
        return products.map(methodcaller("to", matrix.device))


def _inputs(maps: Standardisation, rows: Inputs) -> Inputs:
    return maps.inputs(rows).to(maps.input_factor)
