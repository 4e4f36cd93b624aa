"""An approximate inverse of I + K, from a few rows of the kernel K."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.solvers.bounded.transport.tangent import TangentKernel

BLOCK = 64  # Rows added at once. Fewer stop nearer the least rank, in more operations.
RESOLVED = 2.0  # An eigenvalue that may be left out. Less takes a higher rank.
JITTER = 1e-4  # Of a row's own entry. It lets rows that nearly repeat be factorised.


class Nystrom(NamedTuple):
    """(ρ·I + FᵀF)⁻¹ = (I − QᵀQ)/ρ, where FᵀF approximates K and ρ covers the rest.

    `basis` is Q, `[rank, n]`, and `rest` is ρ, which is at least 1.
    """

    basis: Tensor
    rest: float

    def solve(self, values: Tensor) -> Tensor:
        """`values` is `[n, K]`."""
        flat = values.T.to(self.basis.dtype)
        return flat.addmm(
            flat @ self.basis.T, self.basis, beta=1 / self.rest, alpha=-1 / self.rest
        ).T


def factorise(kernel: TangentKernel, most: int, generator: torch.Generator) -> tuple[Tensor, float]:
    """F, of up to `most` rows, and an estimate of ‖K − FᵀF‖.

    This is randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber), in blocks: each draws rows
    by what the earlier ones left unexplained. A block's own norm measures what was left.
    """
    diagonal = kernel.diagonal().clamp_(min=torch.finfo(torch.float32).eps)
    left, size = diagonal.clone(), min(BLOCK, max(1, most // 2))
    factor, rank, norm = diagonal.new_empty(most, len(diagonal)), 0, float("inf")
    while rank < most and norm > RESOLVED:
        race = torch.empty_like(left).exponential_(generator=generator)
        chosen = (left / race).topk(min(size, most - rank)).indices
        rows = kernel.rows(chosen).addmm_(factor[:rank, chosen].T, factor[:rank], alpha=-1)
        core = rows[:, chosen] + torch.diag(JITTER * diagonal[chosen])
        values, vectors = torch.linalg.eigh(core)
        whitening = vectors * values.clamp(min=JITTER * diagonal[chosen].min()).rsqrt()
        block = torch.mm(whitening.T, rows, out=factor[rank : rank + len(chosen)])
        left.sub_(torch.linalg.vecdot(block, block, dim=0)).clamp_(min=0)
        rank += len(chosen)
        norm = float(torch.minimum(torch.linalg.eigvalsh(block @ block.T)[-1], left.sum()))
    return factor[:rank], norm


def inverted(factor: Tensor, rest: float) -> Nystrom:
    gram = (factor @ factor.T).double()
    # The second term outweighs the product's rounding, which could make it indefinite.
    gram.diagonal().mul_(1 + len(gram) * torch.finfo(factor.dtype).eps).add_(rest)
    root = torch.linalg.cholesky(gram).to(factor.dtype)
    return Nystrom(torch.linalg.solve_triangular(root, factor, upper=False).contiguous(), rest)
