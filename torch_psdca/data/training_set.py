"""The rows that a run trains on, with the loss and the weights that go with them."""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sizes import at_once
from torch_psdca.core.sparse import Inputs, SparseRows
from torch_psdca.data.arrays import group_keys, sample_weights
from torch_psdca.data.blocks import Blocks, tensors_of
from torch_psdca.data.memory import workplace
from torch_psdca.losses import Loss, LossChoice, RowLoss
from torch_psdca.losses.criteria import terms
from torch_psdca.losses.quantile import Quantile
from torch_psdca.network.model import MeanFieldNet, standard_outputs


@dataclass(frozen=True, kw_only=True)
class TrainingSet:
    """This rank's `inputs`, on the CPU, and the `loss` with their targets.

    Rows of weight 0 are left out. The others' weights are part of `loss`, and so of the duals.

    Attributes:
        weights: Those of all the user's rows, `[rows, 1]`, with a mean of 1 over the kept ones.
            None if they are equal.
        labels: y as it was given, `[n, columns]`, for a loss on labels.
        weight_unit: What a weight of 1 is in the user's units.
        originals: A number for each row, which its copies or draws share. None if none was sought.
        groups: The same for the user's groups, or None.
    """

    inputs: Blocks
    loss: RowLoss
    weights: Tensor | None = None
    labels: Tensor | None = None
    weight_unit: float = 1.0
    originals: Tensor | None = None
    groups: Tensor | None = None

    def __len__(self) -> int:
        return len(self.loss)

    @cached_property
    def digest(self) -> str:
        """Identifies the rows and their order, whichever dtype they came in."""
        inputs = chain.from_iterable(map(tensors_of, self.inputs))
        return digest(values.float() for values in chain(inputs, [self._targets_and_factors]))

    def fingerprint(self, with_inputs: bool) -> Tensor:
        """A sum over the rows, so it identifies them in any order and on any number of ranks."""
        hashes = row_hashes(self._targets_and_factors)
        if with_inputs:
            hashes = hashes + 3 * self.inputs.map(row_hashes).whole()
        return _sum_of_rows(hashes)

    def exact_fingerprint(self, columns: list[int] | None, with_targets: bool) -> Tensor:
        """The same, with digits that float32 drops. With no list of `columns`, no inputs count."""
        hashes = row_hashes(self.loss.targets, torch.float64 if with_targets else torch.float32)
        if columns is not None:
            hashes = hashes + 3 * self.inputs.map(partial(_hashes_with_digits, columns)).whole()
        return _sum_of_rows(hashes)

    @property
    def shares(self) -> Tensor:
        """The kept rows' weights, `[n, 1]`, with a mean of 1."""
        return self.weighted(self.loss.targets.new_ones(self.given_rows, 1))

    def with_loss(self, base: Loss) -> "TrainingSet":
        return replace(self, loss=replace(self.loss, base=base))

    @property
    def origins(self) -> Tensor:
        """Rows that share one are not independent."""
        if self.groups is not None:
            return self.groups
        return torch.arange(len(self), device="cpu") if self.originals is None else self.originals

    @property
    def given_rows(self) -> int:
        return len(self.loss if self.weights is None else self.weights)

    def own_rows(self, rows: Tensor) -> Tensor:
        """The user's row numbers as ours, without those that were left out."""
        if self.weights is None:
            return rows
        kept = self.weights[:, 0] > 0
        own_numbers = kept.cumsum(0) - 1
        rows = rows.cpu()
        return own_numbers[rows[kept[rows]]]

    def weighted(self, values: Tensor) -> Tensor:
        """From a value for each of the user's rows, such as ℓ′(f), to the weighted loss's."""
        if self.weights is None:
            return values
        weights = self.weights.to(values.device)
        return (values * weights)[weights[:, 0] > 0]

    def unweighted(self, values: Tensor) -> Tensor:
        """The way back. A row that was left out gets 0."""
        if self.weights is None:
            return values
        weights = self.weights.to(values.device)
        kept = weights[:, 0] > 0
        result = values.new_zeros(len(kept), values.shape[1])
        return result.index_put_((kept,), values / weights[kept])

    def mean_loss(self, predictions: Tensor) -> float:
        return float(self.loss.value(predictions).mean())

    def predicted(self, model: MeanFieldNet) -> Tensor:
        """The model's standardised outputs on these standardised rows, in float64 on the CPU."""
        parts = [standard_outputs(model, part.to(model.particles)).cpu() for part in self.inputs]
        return torch.cat(parts).double()

    def accuracy(self, predictions: Tensor) -> float | None:
        """The share of right labels, without the rows that the loss ignores."""
        labels = self.labels
        if labels is None:
            return None
        if not self.loss.base.coupled:
            return float(((predictions > 0) == (labels > 0.5)).double().mean())
        classes = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
        right = predictions.argmax(1) == classes
        if self.loss.factors is not None:
            right = right[self.loss.factors[:, 0] > 0]
        return float(right.double().mean())

    @property
    def _targets_and_factors(self) -> Tensor:
        targets = self.loss.targets.reshape(len(self), -1)
        return targets if self.loss.factors is None else torch.cat([targets, self.loss.factors], 1)


def _sum_of_rows(hashes: Tensor) -> Tensor:
    """A hash is linear in the row's bits. Without this product, rows could swap their cells."""
    return (hashes * (hashes >> 29)).sum()


def _hashes_with_digits(columns: list[int], block: Inputs) -> Tensor:
    if not columns:
        return row_hashes(block)
    places = torch.tensor(columns, device="cpu")
    cells = block.dense_columns(places) if isinstance(block, SparseRows) else block[:, places]
    return row_hashes(block) + 5 * row_hashes(cells, torch.float64)


def digest(tensors: Iterable[Tensor]) -> str:
    result = hashlib.sha256()
    for values in tensors:
        result.update(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return result.hexdigest()


def row_hashes(rows: Inputs, dtype: torch.dtype = torch.float32) -> Tensor:
    """An int64 for each row, from its bits in this dtype. Checkpoints depend on the formula."""
    shape = (math.prod(rows.shape[1:]), dtype.itemsize // torch.int32.itemsize)
    factors = torch.randint(2**62, shape, generator=fixed_stream(), device="cpu")

    def bits(numbers: Tensor) -> Tensor:
        numbers = numbers.to(dtype).nan_to_num(1e-30)  # A NaN can have many patterns of bits.
        return numbers.contiguous().view(torch.int32).long()

    if isinstance(rows, SparseRows):  # A zero adds nothing, so the dense rows have these hashes.
        by_entry = (bits(rows.values[:, None]) * factors[rows.columns]).sum(1)
        return by_entry.new_zeros(len(rows)).index_add_(0, rows.rows, by_entry)
    parts = rows.reshape(len(rows), -1).split(at_once(8 * factors.numel()))  # They fit the cache.
    return torch.cat([bits(part).mul_(factors.flatten()).sum(1) for part in parts])


def training_set(
    inputs: Blocks,
    labels: Tensor,
    model: MeanFieldNet,
    choice: LossChoice,
    sample_weight: Any = None,
    draws: int = 1,
    summed: Callable[[Tensor], Tensor] | None = None,
    groups: Any = None,
) -> TrainingSet:
    """From checked rows. `summed` adds up a tensor over the ranks that share them."""
    summed = summed or torch.clone
    rows_a_draw = len(labels) // draws
    if sample_weight is None:
        weights = labels.new_ones(len(labels))
    else:
        weights = sample_weights(sample_weight, rows_a_draw).repeat(draws)
    kept = weights > 0
    kept_weights = weights[kept]
    found = terms(choice, labels[kept], model.out_features, partial(workplace, model))

    # Our loss is the plain mean over the rows of their factors times ℓ.
    counted = kept_weights if found.counts is None else kept_weights * found.counts
    own_sums = torch.stack([torch.ones_like(kept_weights), kept_weights, counted]).sum(1)
    count, total_weight, total_counted = summed(own_sums)
    divisor = 1 if found.counts is None else total_counted
    factors = (kept_weights / (divisor / count))[:, None]
    if found.factors is not None:
        factors = factors * found.factors
    if not (factors.isfinite().all() and summed(factors.sum())):
        raise ValueError("the loss ignores every row, or gives them all a weight of 0")
    has_factors = summed((factors != 1).sum()) > 0
    loss = found.loss
    if isinstance(loss, Quantile):
        targets = labels[kept, 0]
        mean = summed(kept_weights @ targets) / total_weight
        deviation = summed(kept_weights @ (targets - mean).abs()) / total_weight
        loss = loss.for_spread(float(deviation))
    return TrainingSet(
        inputs=inputs if kept.all() else inputs.where(kept),
        loss=RowLoss(loss, found.targets, factors if has_factors else None),
        weights=None if sample_weight is None else (weights / (total_weight / count))[:, None],
        labels=labels[kept] if found.loss.on_labels else None,
        weight_unit=float(total_weight / count),
        originals=kept.nonzero()[:, 0] % rows_a_draw if draws > 1 else None,
        groups=None if groups is None else group_keys(groups, rows_a_draw).repeat(draws)[kept],
    )
