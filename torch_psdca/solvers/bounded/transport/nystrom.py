"""An approximate inverse of I + K, from a few rows of the kernel K."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.records import WorkingByRow
from torch_psdca.solvers.bounded.transport.tangent import TangentKernel

BLOCK = 64  # So many rows are added at once. Fewer stop nearer the least rank, in more operations.
RESOLVED = 2.0  # Eigenvalues up to this may be left out. Less takes a higher rank.
JITTER = 1e-4  # This share of a row's own entry is added to it, so that near repeats factorise.


class Nystrom(NamedTuple):
    """(ρ·I + FᵀF)⁻¹ = (I − QᵀQ)/ρ, where FᵀF approximates K and ρ covers the rest.

    `basis` is Q, `[rank, n]`, and `rest` is ρ, which is at least 1.
    """

    basis: WorkingByRow
    rest: float

    @staticmethod
    def of(factor: Tensor, rest: float) -> "Nystrom":
        gram = (factor @ factor.T).double()
        rounding = len(gram) * torch.finfo(factor.dtype).eps  # It could make the Gram indefinite.
        gram.diagonal().mul_(1 + rounding).add_(rest)
        root = torch.linalg.cholesky(gram).to(factor.dtype)
        basis = torch.linalg.solve_triangular(root, factor, upper=False)
        return Nystrom(basis=basis.contiguous(), rest=rest)

    def solve(self, values: Tensor) -> Tensor:
        """`values` is `[n, K]`."""
        flat = values.T.to(self.basis.dtype)
        coordinates = flat @ self.basis.T
        return flat.addmm(coordinates, self.basis, beta=1 / self.rest, alpha=-1 / self.rest).T


def factorise(
    kernel: TangentKernel, most_rank: int, generator: torch.Generator
) -> tuple[Tensor, float]:
    """F, of up to `most_rank` rows, and an estimate of ‖K − FᵀF‖.

    This is randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber), in blocks: each draws rows
    by what the earlier ones left unexplained. A block's own norm measures what was left.
    """
    diagonal = kernel.diagonal().clamp_(min=torch.finfo(torch.float32).eps)
    unexplained = diagonal.clone()
    block_size = min(BLOCK, max(1, most_rank // 2))
    factor = diagonal.new_empty(most_rank, len(diagonal))
    rank = 0
    rest = math.inf
    while rank < most_rank and rest > RESOLVED:
        # The winners of a race with these rates are a draw without replacement.
        times = torch.empty_like(unexplained).exponential_(generator=generator)
        chosen = (unexplained / times).topk(min(block_size, most_rank - rank)).indices
        rows = kernel.rows(chosen).addmm_(factor[:rank, chosen].T, factor[:rank], alpha=-1)
        core = rows[:, chosen] + torch.diag(JITTER * diagonal[chosen])
        values, vectors = torch.linalg.eigh(core)
        whitening = vectors * values.clamp(min=JITTER * diagonal[chosen].min()).rsqrt()
        block = torch.mm(whitening.T, rows, out=factor[rank : rank + len(chosen)])
        unexplained.sub_(torch.linalg.vecdot(block, block, dim=0)).clamp_(min=0)
        rank += len(chosen)
        block_norm = torch.linalg.eigvalsh(block @ block.T)[-1]
        rest = float(torch.minimum(block_norm, unexplained.sum()))
    return factor[:rank], rest
