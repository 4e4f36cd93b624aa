"""Langevin samplers, for `PSDCA(sampler=...)` and, through `sample`, for any posterior."""

from torch_psdca.moves.mala import MALA
from torch_psdca.moves.stochastic import SAGALD, SGLD, SVRGLD
from torch_psdca.moves.ula import ULA
from torch_psdca.samplers.chains import sample

__all__ = ["MALA", "SAGALD", "SGLD", "SVRGLD", "ULA", "sample"]
