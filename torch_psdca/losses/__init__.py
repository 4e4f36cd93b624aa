"""Losses ℓ_i and their convex conjugates ℓ*_i: the objects behind `PSDCA(loss=...)`."""

from torch_psdca.losses.base import Loss
from torch_psdca.losses.binary import Logistic
from torch_psdca.losses.criteria import LossChoice, resolve_loss
from torch_psdca.losses.regression import Squared

__all__ = ["Logistic", "Loss", "LossChoice", "Squared", "resolve_loss"]
