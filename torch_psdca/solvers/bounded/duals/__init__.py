"""Dual updates, the second stage of an epoch: the objects behind `PSDCA(dual_update=...)`."""

from torch_psdca.solvers.bounded.duals.coordinate import Coordinate
from torch_psdca.solvers.bounded.duals.newton import Newton

__all__ = ["Coordinate", "Newton"]
