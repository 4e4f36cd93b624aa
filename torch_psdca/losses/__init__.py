"""Losses ℓ_i and their convex conjugates ℓ*_i: the objects behind `PSDCA(loss=...)`."""

from torch_psdca.losses.base import Loss
from torch_psdca.losses.criteria import LossChoice, resolve_loss
from torch_psdca.losses.on_rows import RowLoss

__all__ = ["Loss", "LossChoice", "RowLoss", "resolve_loss"]
