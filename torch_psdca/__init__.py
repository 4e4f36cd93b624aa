"""Particle-SDCA for two-layer mean-field networks.

The public names are those here, and in the modules `samplers`, `sklearn`, `baselines`,
`objectives` and `diagnostics`. Every other module is internal.
"""

from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import Readout
from torch_psdca.optimizer import PSDCA
from torch_psdca.storage.moved import register_old_modules

__all__ = ["PSDCA", "MeanFieldNet", "Readout"]

register_old_modules()
