"""The default λ1 and λ2, and with `scale="auto"` the standardised problem that they refer to."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.rotation import leading_directions, rotated
from torch_psdca.data.memory import workplace
from torch_psdca.data.sample import with_copies_merged
from torch_psdca.data.standard import REACH, Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.evidence import regularisation, relevance
from torch_psdca.evidence.encoding import WIDE
from torch_psdca.evidence.measuring import measured
from torch_psdca.evidence.regularisation import Fit
from torch_psdca.network.model import MeanFieldNet, columns_of
from torch_psdca.network.neurons import Kind, Readout, kind_of
from torch_psdca.solvers.automatic import ROOM, TRIAL_ROWS
from torch_psdca.solvers.bounded.tuning import Tuning
from torch_psdca.solvers.solved.hidden import Hidden

RIDGE = 1e-2  # nλ2/R², where no evidence is asked. Less fits more closely, in more epochs.
REAL_SCALE, BINARY_SCALE, CLASSES_SCALE = 6.0, 10.0, 5.0  # R, where a λ is given.
GATE_ROOM = 1.3  # Times √K, since gates shrink the outputs and share the particles among them.
# Bounded neurons cannot grow to make up for their prior. So their R is only so many amplitudes,
# which learns features strongly, and the prior widens where real targets use up random features.
BOUNDED, WIDER = 2.8, 2.0
NOISIEST, NOISIEST_LOGIT = 0.4, 3.2  # Their R over √M, at most. More adds Monte Carlo noise.
HELD_OUT = 0.2  # The least share of the rows.
FEWEST_ROWS = 20  # To choose deviations on, or to hold out. Fewer say too little.
DECISIVE = 5.0  # In nats: the evidence that sets aside a spread for each column, or a warm start.


class Settings(NamedTuple):
    """`work` is in single-particle gradients on all rows."""

    standard: Standard | None
    lambda1: float
    lambda2: float
    work: float = 0.0


@dataclass(frozen=True)
class Selection:
    """Chooses from a `sample` of the model's `total` rows. A backbone's outputs are `learnt`.

    With a `scale` of the user's, every column counts alike.
    """

    model: MeanFieldNet
    sample: TrainingSet
    total: int
    particles: int
    learnt: bool = False
    scale: float | None = None

    def settings(
        self, lambda1: float | None, lambda2: float | None, kept: Standard | None = None
    ) -> Settings:
        """A `kept` standardisation stays as it is, unless it no longer suits the rows."""
        model, factors = self.model, self.sample.loss.factors
        standard, scale, deviation = None, model.scale, REACH / math.sqrt(model.in_features)
        if model.standardisation is not None:
            if lambda1 is None and lambda2 is None:
                return self._merged().chosen(kept)
            standard = self.plain
            standard = kept if kept and self._suits(kept, standard) else standard
            scale, deviation = standard.scale, float(standard.maps.deviation)
        # So that a loss and its multiples, such as MSELoss, have the same optimum.
        ridge, ratio = RIDGE * (1 if factors is None else float(factors.mean())), 2 * deviation**2
        lambda2 = lambda2 or (ratio * lambda1 if lambda1 else ridge * scale**2 / self.total)
        return Settings(standard, lambda1 or lambda2 / ratio, lambda2)

    @cached_property
    def plain(self) -> Standard:
        """With no evidence, and an R that suits the kind of target."""
        model, loss = self.model, self.sample.loss
        standard = measured(
            self.sample, model.out_features, model.particles.dtype, columns_of(model).kinds
        )
        scale = CLASSES_SCALE if loss.base.coupled else BINARY_SCALE
        if loss.real:
            bound, targets = standard.maps.target_bound, standard.targets(loss.targets).abs()
            scale = max(REAL_SCALE, ROOM * float(targets.where(targets < bound, 0).max()))
        standard = standard.sharing(self.sample.inputs.whole()) if self.learnt else standard
        return standard._replace(scale=self.scale or scale * self._gate_room())

    def chosen(self, kept: Standard | None) -> Settings:
        standard = self.plain if self.scale else self._with_deviations(kept is not None)
        standard = kept if kept and self._suits(kept, standard) else standard
        neuron, hidden = kind_of(self.model.neuron), self._hidden(standard)
        loss = standard.changed(output_weight=1).loss(self.sample.loss).to(self._like)
        # Re-weighting is all that fits a user's bounded neuron.
        most = (
            math.inf
            if neuron.has_output_weights or neuron.closed_form
            else self.particles / Tuning.plenty
        )
        fit, work = regularisation.mackay(hidden, loss, most), 0.0
        ridge = fit.ridge if neuron.has_output_weights else min(fit.ridge, fit.most_ridge)
        if standard is not kept and not self.scale:
            standard = standard.changed(output_weight=fit.weights)
            if neuron.has_output_weights:
                standard, work = self._cooled(standard, hidden, fit)
            else:
                standard = self._bounded(standard, fit, ridge)
        lambda2 = ridge * float(standard.maps.easing) * standard.scale**2 / self.total
        lambda1 = lambda2 / (2 * float(standard.maps.deviation) ** 2)
        return Settings(standard, lambda1, lambda2, work * len(loss) / self.total)

    def _cooled(self, standard: Standard, hidden: Hidden, fit: Fit) -> tuple[Standard, float]:
        loss = standard.loss(self.sample.loss).to(self._like)
        temperature, easing, work, held = regularisation.TEMPERATURE, 1.0, 0.0, self._held()
        if held.sum() >= FEWEST_ROWS:
            held = held.to(self._like.device)
            temperature, easing, work = regularisation.cooled(hidden, loss, held, fit)
        scale = fit.amplitude * math.sqrt(temperature / easing)
        return standard.changed(easing=easing)._replace(scale=scale), work

    def _bounded(self, standard: Standard, fit: Fit, ridge: float) -> Standard:
        """R is such a neuron's bound too, and sets its noise. Smaller inputs make up a `ridge`."""
        widening = WIDER ** min(2 * fit.crowding, 1) ** 2 if self.sample.loss.real else 1
        noisiest = NOISIEST_LOGIT if self.sample.loss.base.on_labels else NOISIEST * widening
        scale = min(BOUNDED * fit.amplitude, noisiest * self._gate_room() * self.particles**0.5)
        scale = max(scale, ROOM * fit.largest * self._gate_room())
        standard = standard.stretched(math.sqrt(ridge / fit.ridge))
        return standard.changed(deviation=widening)._replace(scale=scale)

    def _with_deviations(self, roughly: bool) -> Standard:
        standard, evidence = self.plain, self._evidence
        if len(self.sample) < FEWEST_ROWS:
            return standard
        maps, inputs = standard.maps, self._inputs(standard)
        groups = (
            torch.arange(inputs.shape[1], device="cpu")
            if maps.encoding is None
            else maps.encoding.groups()
        )
        rows = self.sample.inputs.whole()
        rows = rows if maps.encoding is None else maps.encoding(rows)
        if not self.learnt and rows.shape[1] >= WIDE and len(groups.unique()) == len(groups):
            shared = self._shared(standard, rows)
            if evidence.gain(self._inputs(shared), inputs) < DECISIVE:
                standard, inputs, groups = shared, self._inputs(shared), torch.zeros_like(groups)
        if self.learnt or groups.max() >= len(rows):  # So many deviations would fit the noise.
            groups = torch.zeros_like(groups)
        steps = relevance.Evidence.steps // (
            3 if roughly or (self._neuron().closed_form and not groups.any()) else 1
        )
        factors = evidence.deviations(inputs, groups, self.model.in_features, steps)
        gain = evidence.gain(inputs, inputs * factors.to(inputs))
        return standard.stretched(factors) if gain > DECISIVE else standard

    def _shared(self, standard: Standard, rows: Tensor) -> Standard:
        """With one spread for all the numbers, which an encoding has standardised apart."""
        if (encoding := standard.maps.encoding) is None:
            shared = standard.sharing(rows)
            return shared.changed(
                input_factor=shared.maps.input_factor * (standard.maps.input_factor > 0)
            )
        sizes = torch.nn.functional.pad(
            1 / encoding.factor, (0, rows.shape[1] - len(encoding.factor))
        ).nan_to_num(0, 0)
        spreads = standard.maps.input_spread
        return standard.stretched(sizes * (spreads.norm() / (sizes * spreads).norm()).nan_to_num(1))

    def _suits(self, kept: Standard, fresh: Standard) -> bool:
        old, new = kept.maps, fresh.maps
        ratios = (old.output_spread / new.output_spread).nan_to_num(1)
        moved = (old.output_centre - new.output_centre).abs() > new.output_spread.maximum(
            old.output_spread
        )
        if moved.any() or (ratios.log2().abs() > 1).any():
            return False
        if (
            self.sample.loss.base.on_labels
            and not (old.output_centre == 0).all() & (old.output_spread == 1).all()
        ):
            return False
        evidence, inputs = self._evidence, [self._inputs(s) for s in (kept, fresh)]
        # The fresh one is fitted to these rows, and both are judged on random particles.
        margin = DECISIVE + (self.model.in_features + min(len(inputs[0]), TRIAL_ROWS) / 25) / 2
        return evidence.gain(*inputs) < margin

    def _merged(self) -> "Selection":
        rows = with_copies_merged(self.sample)
        total = round(self.total * len(rows) / len(self.sample))
        return self if rows is self.sample else replace(self, sample=rows, total=total)

    def _held(self) -> Tensor:
        """All but as many as a trial's few particles suit. A row's draws stay together."""
        origins = self.sample.origins
        if origins is None:
            origins = torch.arange(len(self.sample.loss), device="cpu")
        count, generator = int(origins.max()) + 1, torch.Generator().manual_seed(0)
        order = torch.randperm(count, generator=generator, device="cpu")
        return order[origins] >= count * min(1 - HELD_OUT, TRIAL_ROWS / len(origins))

    def _hidden(self, standard: Standard) -> Hidden:
        neuron, inputs, basis = self._neuron(), self._inputs(standard), None
        if neuron.closed_form:
            basis = leading_directions(inputs).to(inputs)
            inputs = rotated(inputs, basis)
        return Hidden(neuron, [inputs], inputs[:0], basis, self.model.out_features, 1.0, True)

    def _neuron(self) -> Kind:
        neuron = kind_of(self.model.neuron)
        return (
            neuron
            if neuron.has_output_weights
            else Readout(_FirstOutput(neuron, self.model.out_features))
        )

    @cached_property
    def _evidence(self) -> relevance.Evidence:
        loss = self.plain.loss(self.sample.loss)
        return relevance.Evidence(self._neuron(), loss, self.model.out_features, self._like.device)

    def _inputs(self, standard: Standard) -> Tensor:
        return standard.apply(self.sample).inputs.whole().to(self._like)

    def _gate_room(self) -> float:
        outputs = self.model.out_features
        return GATE_ROOM * math.sqrt(outputs) if outputs > 1 else 1

    @property
    def _like(self) -> Tensor:
        return workplace(self.model)


class _FirstOutput(NamedTuple):
    neuron: Kind
    outputs: int

    def num_parameters(self, in_features: int, out_features: int) -> int:
        return self.neuron.num_parameters(in_features, self.outputs)

    def __call__(self, particles: Tensor, inputs: Tensor, /) -> Tensor:
        activations, gates = self.neuron.factors(particles, inputs, self.outputs)
        return activations[:, :, 0] * gates[:, :1]
