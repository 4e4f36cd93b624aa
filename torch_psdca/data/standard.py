"""Chooses the standardised problem of `scale="auto"` and the estimators, and brings rows to it."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_psdca.data import spread
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.model import MeanFieldNet
from torch_psdca.standardisation import Standardisation

REACH = 2.0  # The prior's deviation of w·x. More fits rougher functions, and smooth ones worse.
FARTHEST_INPUT = 30.0  # In spreads. A farther one would only shorten the steps.
# Bounds at a prior deviation of 1. Smaller ones learn features more strongly, in more epochs.
REAL_SCALE, BINARY_SCALE, CLASSES_SCALE = 6.0, 10.0, 5.0
TARGET_ROOM = 1.5  # Times the largest standardised target, at least.
GATE_ROOM = 1.3  # Times √K, since gates shrink the outputs and share the particles among them.
CONSTANT_STEPS = 40  # Each of at most 1, towards the best constant prediction.


class Standard(NamedTuple):
    """The maps, on the CPU, and the bound on the standardised outputs."""

    maps: Standardisation
    scale: float
    as_written: bool = True

    def stored(self) -> dict[str, Any]:
        buffers = {name: value.clone() for name, value in self.maps.state_dict().items()}
        return {"scale": self.scale, "as_written": self.as_written} | buffers

    @staticmethod
    def restored(stored: dict[str, Any]) -> "Standard":
        buffers = dict(stored)
        scale, as_written = float(buffers.pop("scale")), buffers.pop("as_written", False)
        sizes = (len(buffers[name]) for name in ("input_factor", "output_centre"))
        maps = Standardisation(next(sizes), next(sizes), buffers["deviation"].cpu())
        maps.load_state_dict(buffers)
        return Standard(maps, scale, as_written)

    @staticmethod
    def of(model: MeanFieldNet) -> "Standard | None":
        """A copy of the one that a model has been given, if any."""
        maps = model.standardisation
        if maps is None or not maps.deviation:
            return None
        return Standard(copy.deepcopy(maps).cpu(), model.scale)

    @staticmethod
    def measure(rows: TrainingSet, model: MeanFieldNet, learnt: bool = False) -> "Standard":
        """For a prior deviation of 1. Inputs are `learnt` if they come from a backbone."""
        outputs = model.out_features
        maps = Standardisation(
            model.in_features, outputs, torch.empty(0, dtype=model.particles.dtype, device="cpu")
        )
        maps.deviation.fill_(1)
        maps.set_inputs(*_learnt_inputs(rows) if learnt else _inputs(rows))
        scale = CLASSES_SCALE if rows.loss.base.coupled else BINARY_SCALE
        if rows.loss.real:
            centre, size, farthest = spread.measure(rows.loss.targets, rows.shares)
            maps.output_centre.copy_(centre)
            maps.output_spread.copy_(size)
            scale = max(REAL_SCALE, TARGET_ROOM * float((farthest / size).nan_to_num().max()))
        elif not rows.loss.base.on_labels:
            maps.output_centre.copy_(best_constant(rows, outputs))
        return Standard(maps, scale * _gate_room(outputs))

    def widened(self, deviation: float) -> "Standard":
        """For a wider prior, whose steeper neurons need a larger bound."""
        maps = copy.deepcopy(self.maps)
        maps.deviation.fill_(deviation)
        least = deviation * REAL_SCALE * _gate_room(len(maps.output_centre))
        return Standard(maps, max(self.scale, least) if deviation > 1 else self.scale)

    def following(self, rows: TrainingSet) -> "Standard":
        """For a backbone's new outputs."""
        maps = copy.deepcopy(self.maps)
        maps.set_inputs(*_learnt_inputs(rows))
        return self._replace(maps=maps)

    def apply(self, rows: TrainingSet, training: bool = True) -> TrainingSet:
        """Outliers among `training` rows are drawn in, to where they can be fitted."""
        maps, loss = self.maps, rows.loss
        inputs = maps.inputs(rows.inputs).to(maps.input_factor)
        if training:
            varied = max(1, int(maps.input_factor.count_nonzero()))
            limit = FARTHEST_INPUT * REACH / math.sqrt(varied)
            inputs.clamp_(-limit, limit)
        centre, size = maps.output_centre.double(), maps.output_spread.double()
        size = size.where(size > 0, 1)
        if loss.base.on_residuals or not (self.as_written or (size == 1).all()):
            own = (loss.targets - centre) / size
            loss = replace(loss, targets=own.clamp(-self.scale, self.scale) if training else own)
        elif not loss.base.on_labels:
            loss = replace(loss, base=loss.base.in_units(centre, size))
        return replace(rows, inputs=inputs, loss=loss)

    def warn_of_losses(self, rows: TrainingSet) -> None:
        """Say what the standardised problem cannot keep of these targets."""
        centre, size = self.maps.output_centre, self.maps.output_spread
        if not rows.loss.real:
            return
        if ((size > 0) & (size < 10 * torch.finfo(size.dtype).eps * centre.abs())).any():
            warnings.warn(
                f"the targets vary too little around {float(centre.abs().max()):.4g} for outputs "
                f"in {size.dtype}. Give MeanFieldNet dtype=torch.float64, or subtract the offset",
                stacklevel=2,
            )
        fitted, given = self.apply(rows), self.apply(rows, training=False)
        zeros = torch.zeros_like(rows.loss.targets)
        before, after = (part.loss.derivative(zeros) for part in (fitted, given))
        if len(changed := (~torch.isclose(before, after)).nonzero()):
            warnings.warn(
                f"the target of row {int(changed[0, 0])} (counted from 0) is an outlier beyond the "
                f"model's reach, so it counts as {self.scale:.3g} spreads from the centre. The "
                '"huber" loss suits outliers',
                stacklevel=2,
            )


def _gate_room(outputs: int) -> float:
    return GATE_ROOM * math.sqrt(outputs) if outputs > 1 else 1


def best_constant(rows: TrainingSet, outputs: int) -> Tensor:
    """`[K]`, by short Newton steps."""
    constant = rows.loss.targets.new_zeros(outputs)
    for _ in range(CONSTANT_STEPS):
        arguments = (constant.expand(len(rows.loss), -1),)
        step = rows.loss.derivative(*arguments).sum(0) / rows.loss.curvature(*arguments).sum(0)
        constant = constant - step.nan_to_num().clamp(-1, 1) / (2 if outputs > 1 else 1)
        if not step.abs().max() > 1e-4:
            break
    return constant


def _inputs(rows: TrainingSet) -> tuple[Tensor, Tensor]:
    """Scaled so that a prior deviation of 1 suits the weights, the bias and the gates alike."""
    centre, size, _ = spread.measure(rows.inputs, rows.shares)
    return centre, (REACH / (size * size.count_nonzero().sqrt())).where(size > 0, 0)


def _learnt_inputs(rows: TrainingSet) -> tuple[Tensor, Tensor]:
    """They share one spread. A unit that is nearly dead would wake at many times its own."""
    variance, centre = torch.var_mean(rows.inputs, 0, correction=0)
    factor = (REACH * variance.sum().rsqrt()).nan_to_num(posinf=1)
    return centre.double(), factor.expand(len(centre))
