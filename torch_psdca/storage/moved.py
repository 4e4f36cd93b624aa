"""Lets pickles find the classes that have moved since a release stored them."""

import sys

from torch_psdca.network import model, neurons, standardisation
from torch_psdca.tables import columns, encoding


def register_old_modules() -> None:
    """Up to format 4, these modules lay at the top of the package."""
    for module in (model, neurons, standardisation, columns, encoding):
        name = module.__name__.rpartition(".")[2]
        sys.modules[f"torch_psdca.{name}"] = module
