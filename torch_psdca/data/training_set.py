"""The rows that a run trains on, with the loss and the weights that go with them."""

import hashlib
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from torch_psdca.data.arrays import sample_weights
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.memory import workplace
from torch_psdca.losses import Loss, LossChoice, RowLoss
from torch_psdca.losses.criteria import terms
from torch_psdca.network.model import MeanFieldNet, standard_outputs

FEWEST_DISTINCT = 50  # Rows. Among fewer, repeats are taken for real.


@dataclass(frozen=True)
class TrainingSet:
    """This rank's `inputs`, on the CPU, and the `loss` with their targets.

    Rows of weight 0 are left out. The others' weights are part of `loss`, and so of the duals.

    Attributes:
        weights: Those of all the user's rows, `[rows, 1]`, with a mean of 1 over the kept ones.
            None if they are equal.
        labels: y as it was given, `[n, columns]`, for a loss on labels.
        origins: The data set's row that each is a draw of, if there are several draws.
    """

    inputs: Blocks
    loss: RowLoss
    weights: Tensor | None = None
    labels: Tensor | None = None
    origins: Tensor | None = None

    def __len__(self) -> int:
        return len(self.loss)

    @cached_property
    def digest(self) -> str:
        """Identifies the rows and their order, whichever dtype they came in."""
        parts = (part.values() if isinstance(part, dict) else [part] for part in self.inputs)
        return digest(v.float() for part in chain(parts, [[self._outputs]]) for v in part)

    def fingerprint(self, inputs: bool) -> Tensor:
        """A sum over the rows, so it identifies them in any order and on any number of ranks."""
        hashes = _hashes(self._outputs)
        if inputs:
            hashes = hashes + 3 * torch.cat([_hashes(part) for part in self.inputs])
        return (hashes * (hashes >> 29)).sum()

    @property
    def shares(self) -> Tensor:
        """The kept rows' weights, `[n, 1]`, with a mean of 1."""
        return self.weighted(self.loss.targets.new_ones(self.given_rows, 1))

    @property
    def given_rows(self) -> int:
        return len(self.loss if self.weights is None else self.weights)

    def sample(self, count: int) -> "TrainingSet":
        """Up to `count` of the rows, in memory. It depends on no seed."""
        generator = torch.Generator().manual_seed(0)
        taken = torch.randperm(len(self), generator=generator, device="cpu") < count
        inputs = self.inputs if count >= len(self) else self.inputs.where(taken)
        origins = None if self.origins is None else self.origins[taken]
        shares = self.shares[taken] / self.shares[taken].mean()
        return TrainingSet(Blocks.held([inputs.whole()]), self.loss[taken], shares, None, origins)

    def merged(self) -> "TrainingSet":
        """With the copies of a row as its weight. They would pass for a lack of noise."""
        inputs = self.inputs.whole()
        both = torch.stack([_hashes(v, torch.float64) for v in (inputs, self.loss.targets)], 1)
        places = both.unique(dim=0, return_inverse=True)[1]
        count, distinct = int(places.max()) + 1, len(both[:, 0].unique())
        # Rows whose inputs repeat with other targets are real repeats, and show the noise.
        if distinct < FEWEST_DISTINCT or 10 * (count - distinct) >= len(self) - count:
            return self
        rows = torch.arange(len(self), device="cpu")
        first = places.new_zeros(count).scatter_reduce(0, places, rows, "amin", include_self=False)
        first, order = first.sort()
        given = torch.ones_like(self.shares) if self.loss.factors is None else self.loss.factors
        factors, shares = (
            v.new_zeros(count, v.shape[1]).index_add(0, places, v)[order] * (count / len(self))
            for v in (given, self.shares)
        )
        loss = replace(self.loss[first], factors=factors)
        origins = None if self.origins is None else self.origins[first]
        return TrainingSet(Blocks.held([inputs[first]]), loss, shares, None, origins)

    @staticmethod
    def joined(base: Loss, samples: list[tuple[Any, ...]]) -> "TrainingSet":
        """From the inputs, targets, factors, weights and origins of several samples."""
        inputs, *others = zip(*samples, strict=True)
        targets, factors, weights, origins = (
            None if parts[0] is None else torch.cat(parts) for parts in others
        )
        assert targets is not None
        whole = Blocks.held([torch.cat([part.whole() for part in inputs])])
        return TrainingSet(whole, RowLoss(base, targets, factors), weights, None, origins)

    def own_rows(self, rows: Tensor) -> Tensor:
        """The user's row numbers as ours."""
        if self.weights is None:
            return rows
        kept, rows = self.weights[:, 0] > 0, rows.cpu()
        return kept.cumsum(0)[rows[kept[rows]]] - 1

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
        return values.new_zeros(len(kept), values.shape[1]).index_put_(
            (kept,), values / weights[kept]
        )

    def mean_loss(self, predictions: Tensor) -> float:
        return float(self.loss.value(predictions).mean())

    def predicted(self, model: MeanFieldNet) -> Tensor:
        """The model's standardised outputs on these standardised rows, in float64 on the CPU."""
        parts = (standard_outputs(model, part.to(model.particles)).cpu() for part in self.inputs)
        return torch.cat(list(parts)).double()

    def accuracy(self, predictions: Tensor) -> float | None:
        """The share of right labels, without the rows that the loss ignores."""
        if (labels := self.labels) is None:
            return None
        if not self.loss.base.coupled:
            return float(((predictions > 0) == (labels > 0.5)).double().mean())
        classes = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
        right = predictions.argmax(1) == classes
        counted = right if self.loss.factors is None else right[self.loss.factors[:, 0] > 0]
        return float(counted.double().mean())

    @property
    def _outputs(self) -> Tensor:
        columns = [self.loss.targets.reshape(len(self), -1), self.loss.factors]
        return torch.cat([part for part in columns if part is not None], 1)


def digest(tensors: Iterable[Tensor]) -> str:
    result = hashlib.sha256()
    for values in tensors:
        result.update(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return result.hexdigest()


def _hashes(rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    bits = rows.flatten(1).to(dtype).nan_to_num(1e-30).contiguous().view(torch.int32).long()
    generator = torch.Generator().manual_seed(0)
    return (bits * torch.randint(2**62, bits.shape[1:], generator=generator, device="cpu")).sum(1)


def training_set(
    inputs: Blocks,
    labels: Tensor,
    model: MeanFieldNet,
    choice: LossChoice,
    sample_weight: Any = None,
    draws: int = 1,
    summed: Callable[[Tensor], Tensor] | None = None,
) -> TrainingSet:
    """From checked rows. `summed` adds up a tensor over the ranks that share them."""
    summed = summed or torch.clone
    rows, weights = len(labels) // draws, labels.new_ones(len(labels))
    if sample_weight is not None:
        weights = sample_weights(sample_weight, rows).repeat(draws)
    kept = weights > 0
    found = terms(choice, labels[kept], model.out_features, partial(workplace, model))
    own = weights[kept]
    # The loss is the plain mean over the rows of their factors times ℓ.
    counted = own * (1 if found.counts is None else found.counts)
    count, total, counts = summed(torch.stack([torch.ones_like(own), own, counted]).sum(1))
    factors = (own / (1 / count if found.counts is None else counts / count))[:, None]
    factors = factors if found.factors is None else factors * found.factors
    if not (factors.isfinite().all() and summed(factors.sum())):
        raise ValueError("the loss ignores every row, or gives them all a weight of 0")
    plain = not summed((factors != 1).sum())
    return TrainingSet(
        inputs if kept.all() else inputs.where(kept),
        RowLoss(found.loss, found.targets, None if plain else factors),
        None if sample_weight is None else (weights / (total / count))[:, None],
        labels[kept] if found.loss.on_labels else None,
        (kept.nonzero()[:, 0] % rows) if draws > 1 else None,
    )


def warn_if_out_of_reach(loss: RowLoss, scale: float) -> None:
    largest = float(loss.targets.abs().max()) if loss.real else 0
    if largest > scale * (1 + 1e-6):
        warnings.warn(
            f"targets reach ±{largest:.4g}, but the model's outputs stay within ±scale = "
            f'±{scale:g}. Give MeanFieldNet scale="auto", or a larger one',
            stacklevel=2,
        )
