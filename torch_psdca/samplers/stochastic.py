"""Langevin samplers on minibatches, from Zou, Xu and Gu (UAI 2018).

For a target exp(−f) with f = (1/n) Σ f_i, each takes θ′ = θ − η·v + √(2η)·ξ with its own estimate v
of ∇f. All are biased at a fixed step.
"""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from itertools import repeat

import torch
from torch import Tensor

from torch_psdca.arguments import count
from torch_psdca.samplers.estimators import Anchored, Estimator, Minibatch, Stored
from torch_psdca.samplers.finite_sum import FiniteSum, minibatches
from torch_psdca.samplers.langevin import Unadjusted


@dataclass(frozen=True)
class _OnMinibatches(Unadjusted):
    batch_size: int
    _: KW_ONLY
    shared_rows: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "batch_size", count("batch_size", self.batch_size))

    def _batches(
        self, target: FiniteSum, batch_size: int, positions: Tensor, generator: torch.Generator
    ) -> Iterator[Tensor]:
        if batch_size >= target.size:
            return repeat(torch.arange(target.size, device=positions.device))
        chains = () if self.shared_rows else (len(positions),)
        return minibatches(target.size, batch_size, chains, generator)


class SGLD(_OnMinibatches):
    """v is the mean of ∇f_i over `batch_size` rows, drawn without replacement.

    Each chain draws its own rows. `shared_rows=True` is much cheaper, but couples the chains: the
    noise of the rows does not average out over them.
    """

    name = "sgld"

    def _estimator(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Estimator:
        return Minibatch(target, self._batches(target, self.batch_size, positions, generator))


@dataclass(frozen=True, kw_only=True)
class SVRGLD(_OnMinibatches):
    """v is SGLD's, less the same rows' gradient at an anchor, plus the anchor's own gradient.

    Args:
        anchor_every: m, the steps between renewals of the anchor. ⌈B/b⌉ by default.
        anchor_size: B, the rows that the anchor's gradient comes from. By default all n. Fewer
            make this the paper's SVRG-LD+.
    """

    name = "svrgld"
    anchor_every: int | None = None
    anchor_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("anchor_every", "anchor_size"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, count(name, getattr(self, name)))

    def _estimator(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Estimator:
        size = min(self.anchor_size or target.size, target.size)
        is_exact = size == target.size
        anchors = repeat(None) if is_exact else self._batches(target, size, positions, generator)
        return Anchored(
            target,
            self._batches(target, self.batch_size, positions, generator),
            at_anchor=Minibatch(target, anchors),
            every=self.anchor_every or math.ceil(size / self.batch_size),
        )


class SAGALD(_OnMinibatches):
    """v is SGLD's, less those rows' stored gradients, plus the mean of all stored ones.

    It stores a gradient for every row and chain. For a built-in neuron in `PSDCA` that is one
    number, and one more for each gate.
    """

    name = "sagald"

    def _estimator(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Estimator:
        batches = self._batches(target, self.batch_size, positions, generator)
        return Stored(target, batches, positions)
