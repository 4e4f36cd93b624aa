"""Langevin samplers, for `PSDCA(sampler=...)` and, through `sample`, for any posterior."""

from torch_psdca.samplers.chains import sample
from torch_psdca.samplers.mala import MALA
from torch_psdca.samplers.stochastic import SAGALD, SGLD, SVRGLD
from torch_psdca.samplers.ula import ULA

__all__ = ["MALA", "SAGALD", "SGLD", "SVRGLD", "ULA", "sample"]
