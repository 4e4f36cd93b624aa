"""Particle-SDCA for two-layer mean-field networks.

The public names are those here, and in the modules `samplers`, `sklearn`, `baselines`,
`objectives` and `diagnostics`. Every other module is internal.
"""

from torch_psdca.model import MeanFieldNet
from torch_psdca.neurons import Readout
from torch_psdca.optimizer import PSDCA

__all__ = ["PSDCA", "MeanFieldNet", "Readout"]
