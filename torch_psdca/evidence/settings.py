"""The default λ1 and λ2, and with `scale="auto"` the standardised problem that they refer to."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.deadline import Deadline
from torch_psdca.core.rotation import leading_directions, rotated
from torch_psdca.core.sparse import SparseRows, with_ones
from torch_psdca.data.census import Census
from torch_psdca.data.memory import workplace
from torch_psdca.data.rarities import with_rarities
from torch_psdca.data.sample import (
    evenly_spaced,
    part_of,
    twice,
    with_copies_merged,
    without_negligible,
)
from torch_psdca.data.spread import ROOM
from torch_psdca.data.standard import REACH, Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.evidence.differences import Difference, differences
from torch_psdca.evidence.mackay import mackay
from torch_psdca.evidence.measuring import measured, spread_of_targets
from torch_psdca.evidence.moves import Extent, inputs_have_moved, targets_have_moved
from torch_psdca.evidence.relevance import Effort, Evidence
from torch_psdca.evidence.trends import is_outdated, with_ceilings
from torch_psdca.evidence.typical import typical_rows
from torch_psdca.losses import RowLoss
from torch_psdca.losses.quantile import Quantile
from torch_psdca.losses.regression import Huber
from torch_psdca.network.model import MeanFieldNet, columns_of, fixed_scale
from torch_psdca.solvers.automatic import (
    FEWEST_ROWS,
    TRIAL_PARTICLES,
    TRIAL_ROWS,
    EvidenceFit,
    TrialRows,
    gate_room,
)
from torch_psdca.solvers.family import Family
from torch_psdca.solvers.state import Start
from torch_psdca.tables.encoding import WIDE
from torch_psdca.tables.kinds import ColumnKind

# Where a λ is given, no evidence is asked. These are then nλ2/R², and R for each kind of target.
RIDGE = 1e-2  # Less fits more closely, in more epochs.
REAL_SCALE = 6.0
BINARY_SCALE = 10.0
CLASSES_SCALE = 5.0
# So many nats of evidence decide for a spread for each column, or against a warm start.
DECISIVE = 5.0
LEAST_NOISE = 0.01  # In spreads, for the width of a quantile loss. Less converges more slowly.
ROUGH_TRIAL_ROWS = 3000  # On many rows, the ridge is chosen on so many.


class Settings(NamedTuple):
    """What was chosen.

    Attributes:
        work: What choosing them took, in single-particle gradients on all rows.
        basis: The directions to train in, if the family's are known already.
        quantile: Such a loss, smoothed to suit the rows.
    """

    standard: Standard | None
    lambda1: float
    lambda2: float
    work: float = 0.0
    first_phase: Start = Start()
    basis: Tensor | None = None
    quantile: Quantile | None = None


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Chooses for a family's model, from a `sample` of its `total` rows.

    Attributes:
        from_backbone: Whether the inputs are a backbone's outputs, which training will change.
        originals: How many of the `total` are no copies or draws of others.
        levels: Those of a table, from all its rows.
        is_automatic: Whether no λ is given, so that the targets have a say in the settings.
    """

    family: Family
    sample: TrainingSet
    total: int
    originals: int
    levels: Census
    from_backbone: bool = False
    is_automatic: bool = False

    def settings(
        self, lambda1: float | None, lambda2: float | None, kept: Standard | None = None
    ) -> Settings:
        """A `kept` standardisation stays as it is, unless it no longer suits the rows."""
        model = self._model
        if model.standardisation is None:
            standard = None
            deviation = REACH / math.sqrt(model.in_features)
            lambdas = self._completed(lambda1, lambda2, model.scale, deviation)
        elif lambda1 is None and lambda2 is None:
            return self._merged._by_evidence(kept)
        else:
            standard = kept if kept and self._still_suits(kept, self._plain) else self._plain
            deviation = float(standard.maps.deviation)
            lambdas = self._completed(lambda1, lambda2, standard.scale, deviation)
        quantile = None
        if self.sample.loss.base.levels:
            quantile = self._smoothed(self._plain, self._trial_rows(self._plain))
        return Settings(standard, *lambdas, quantile=quantile)

    def before_evidence(self, kept: Standard | None) -> Settings:
        """Quick ones to stand in for automatic settings. Any encoding has its final size."""
        standard = kept or self._merged._plain
        deviation = float(standard.maps.deviation)
        return Settings(standard, *self._completed(None, None, standard.scale, deviation))

    def _completed(
        self, lambda1: float | None, lambda2: float | None, scale: float, deviation: float
    ) -> tuple[float, float]:
        """A λ that is not given keeps this deviation of the prior, or else the default ridge."""
        ratio = 2 * deviation**2
        if lambda2 is None and lambda1 is not None:
            lambda2 = ratio * lambda1
        elif lambda2 is None:
            # The factor gives a loss and its multiples, such as MSELoss, the same optimum.
            lambda2 = RIDGE * self.sample.loss.mean_factor * scale**2 / self.total
        return lambda1 or lambda2 / ratio, lambda2

    @cached_property
    def _plain(self) -> Standard:
        """With no evidence, and an R that suits the kind of target."""
        model = self._model
        kinds = columns_of(model).kinds
        dtype = model.particles.dtype
        standard = measured(
            self.sample, model.out_features, dtype, kinds, self.levels, self._differences()
        )
        scale = self._plain_scale() * gate_room(model.out_features)
        if self.from_backbone:
            standard = standard.for_backbone(self.sample.inputs.whole())
        elif not self.sample.inputs.is_sparse:
            standard.maps.typical = typical_rows(self.sample, kinds, self.levels).view(torch.int64)
        return standard._replace(scale=fixed_scale(model) or scale)

    def _differences(self) -> list[Difference]:
        sample = self.sample
        model = self._model
        is_free = self.is_automatic and fixed_scale(model) is None and not self.from_backbone
        if not is_free or sample.inputs.is_sparse:
            return []
        kinds = columns_of(model).kinds or (ColumnKind.NUMBER,) * model.in_features
        columns = [column for column, kind in enumerate(kinds) if kind != ColumnKind.TEXT]
        sample = part_of(sample, evenly_spaced(len(sample), TRIAL_ROWS))
        targets = sample.loss.base.observed(sample.loss.targets)
        return differences(sample.inputs.whole(), columns, sample.shares, targets)

    def _plain_scale(self) -> float:
        loss = self.sample.loss
        if not loss.real:
            return CLASSES_SCALE if loss.base.coupled else BINARY_SCALE
        found = spread_of_targets(self.sample)
        farthest = float((found.farthest / found.spread).nan_to_num().max())
        return max(REAL_SCALE, ROOM * farthest)

    def _by_evidence(self, kept: Standard | None) -> Settings:
        family = self.family
        has_fixed_scale = fixed_scale(self._model) is not None
        if kept and self._still_suits(kept, self._with_deviations(roughly=True)):
            standard = kept
        else:
            standard = self._with_deviations(roughly=False)
        is_fresh = standard is not kept
        rows = self._trial_rows(standard)
        quantile = self._smoothed(standard, rows)
        if quantile is not None:
            rows = rows._replace(sample=rows.sample.with_loss(quantile))
        loss = standard.changed(output_weight=1).loss(rows.sample.loss)
        fit = self._mackay(standard, rows, loss, self._model.out_features)
        work = 0.0
        if is_fresh and not has_fixed_scale:
            weighted = standard.changed(output_weight=fit.output_weights)
            standard, work = family.choose_scale(weighted, fit, rows)
        if is_fresh:
            standard = with_ceilings(standard, self.sample, columns_of(self._model).dates)
        ridge = family.ridge(fit) * float(standard.maps.easing)
        lambda2 = ridge * standard.scale**2 / self.originals
        return Settings(
            standard=standard,
            lambda1=lambda2 / (2 * float(standard.maps.deviation) ** 2),
            lambda2=lambda2,
            work=work * len(self.sample) / self.total,
            first_phase=Start() if has_fixed_scale else family.first_phase(standard, fit, rows),
            basis=family.directions_of_trial(rows),
            quantile=quantile,
        )

    def _with_deviations(self, roughly: bool) -> Standard:
        """With the prior's deviation for each group of inputs that the evidence favours.

        With a scale of the user's, every column counts alike.
        """
        if fixed_scale(self._model) is not None:
            return self._plain
        if len(self.sample) < FEWEST_ROWS or self.sample.inputs.is_sparse:
            return self._plain
        standard, groups = self._grouped()
        if not groups.any() and not self.from_backbone:
            standard = self._screened(standard)
        if self.family.trial_neuron().homogeneous and not groups.any():
            return standard  # One factor for all would change nothing.
        inputs = self._inputs(standard)
        steps = self._effort.steps // 3 if roughly else self._effort.steps
        factors = self._evidence.deviations(inputs, groups, steps, self._deadline_for_a_part())
        gain = self._evidence.gain(inputs, inputs, factors)
        return standard.stretched(factors) if gain > DECISIVE else standard

    def _screened(self, standard: Standard) -> Standard:
        """Too many inputs for a deviation each may still have a few that stand out."""
        if len(standard.maps.input_factor) < len(self.sample):
            return standard
        factors = self._evidence.screened(self._inputs(standard))
        return standard if factors is None else standard.stretched(factors)

    def _grouped(self) -> tuple[Standard, Tensor]:
        """The standardisation to start from, and each input's group. A group has one deviation."""
        standard = self._plain
        encoding = standard.maps.encoding
        width = len(standard.maps.input_factor)
        groups = torch.arange(width, device="cpu") if encoding is None else encoding.groups()
        one_group = torch.zeros_like(groups)
        if self.from_backbone:
            return standard, one_group
        has_differences = (encoding or standard.maps).differences is not None
        may_be_pixels = width >= WIDE and len(groups.unique()) == width and not has_differences
        if may_be_pixels:
            shared = self._with_one_spread(standard)
            if self._evidence.gain(self._inputs(shared), self._inputs(standard)) < DECISIVE:
                return shared, one_group
        if groups.max() >= len(self.sample):  # So many deviations would fit the noise.
            return standard, one_group
        return standard, groups

    def _with_one_spread(self, standard: Standard) -> Standard:
        """For all the numbers. Those that never varied still count for nothing."""
        maps = standard.maps
        if maps.encoding is None:
            shared = standard.sharing(self.sample.inputs.whole())
            factor = shared.maps.input_factor.where(maps.input_factor > 0, 0)
            return shared.changed(input_factor=factor)
        # The encoding has standardised each number by its own size, so this undoes that.
        flags = len(maps.input_factor) - len(maps.encoding.factor)
        sizes = torch.nn.functional.pad(1 / maps.encoding.factor, (0, flags)).nan_to_num(0, 0)
        keeps_total = (maps.input_spread.norm() / (sizes * maps.input_spread).norm()).nan_to_num(1)
        return standard.stretched(sizes * keeps_total)

    def _still_suits(self, kept: Standard, fresh: Standard) -> bool:
        return (
            not targets_have_moved(kept, fresh, self.sample.loss.base.on_labels)
            and not is_outdated(kept, self.sample)
            and self._suits_inputs(kept, fresh)
        )

    def _suits_inputs(self, kept: Standard, fresh: Standard) -> bool:
        """They do if fresh ones cannot explain the model's errors, or else if they are no worse.

        The errors come first because, on targets with little noise, chance favours either set of
        inputs by hundreds of nats.
        """
        rows = kept.changed(output_weight=1).apply(self.sample)
        on_targets = self._evidence_of(rows.loss)
        on_errors = self._evidence_of(rows.loss, rows.predicted(self._model))
        new = self._inputs(fresh)
        beats_a_constant = on_errors.mean_loss < on_targets.mean_loss
        errors_explained = on_errors.explained(new)
        if beats_a_constant and errors_explained < DECISIVE:
            return True
        old = self._inputs(kept)
        if inputs_have_moved(Extent.of(kept, old), Extent.of(fresh, new)):
            return False
        # The fresh one is fitted to these rows, which is worth half a nat a column. Both are judged
        # on random particles, whose noise is worth a nat for every 50 rows.
        margin = DECISIVE + self._model.in_features / 2 + min(len(rows), TRIAL_ROWS) / 50
        gain_on_targets = on_targets.explained(new) - on_targets.explained(old)
        gain_on_errors = errors_explained - on_errors.explained(old)
        return gain_on_targets < margin and gain_on_errors < margin

    def _deadline_for_a_part(self) -> Deadline:
        """Under a budget, most of what is left must go to training."""
        return self.family.options.deadline.for_share(0.25)

    def _mackay(
        self, standard: Standard, rows: TrialRows, loss: RowLoss, outputs: int
    ) -> EvidenceFit:
        group_ratio = 0.0
        if self.sample.groups is not None:
            self._evidence.fit_groups(self._inputs(standard))
            group_ratio = self._evidence.group_ratio
        return mackay(
            self.family.trial_neuron(),
            rows,
            loss.to(workplace(self._model)),
            outputs,
            self.family.most_dimensions(),
            self._deadline_for_a_part(),
            group_ratio,
        )

    def _smoothed(self, standard: Standard, rows: TrialRows) -> Quantile | None:
        """Any quantile loss, for the residuals of a first fit to the middle of the targets."""
        base = self.sample.loss.base
        if not isinstance(base, Quantile):
            return None
        loss = standard.loss(rows.sample.loss)
        middle = RowLoss(Huber(), base.observed(loss.targets), loss.factors)
        fit = self._mackay(standard, rows, middle, outputs=1)
        spread = float(standard.maps.output_spread[0]) or 1
        share_left = max(1 - fit.crowding * TRIAL_PARTICLES / len(loss), 0.5)  # Of a new residual.
        residuals = spread / share_left * (middle.targets - fit.predictions)[:, 0]
        return base.for_residuals(residuals, self.originals, LEAST_NOISE * spread)

    @cached_property
    def _merged(self) -> "Selection":
        """Where each row has a level of its own, only its repeats tell that level from noise."""
        rows = without_negligible(with_copies_merged(self.sample))
        if self.levels.has_a_row_a_level:
            return replace(self, sample=twice(rows), originals=2 * len(rows), is_automatic=True)
        return replace(self, sample=rows, is_automatic=True)

    def _trial_rows(self, standard: Standard) -> TrialRows:
        inputs = self._inputs(standard)
        basis = None
        if isinstance(inputs, SparseRows):
            inputs = with_ones(inputs)
        elif self.family.trial_neuron().closed_form:
            basis = leading_directions(inputs).to(inputs)
        sample = self.sample
        if self._has_many_rows:  # Training corrects a rough ridge.
            taken = with_rarities(sample, evenly_spaced(len(sample), ROUGH_TRIAL_ROWS), self.levels)
            sample = part_of(sample, taken)
            inputs = inputs[taken.to(inputs.device)]
        inputs = inputs if basis is None else rotated(inputs, basis)
        return TrialRows(
            sample=sample,
            inputs=inputs,
            basis=basis,
            total=self.originals,
            are_many=self._has_many_rows,
        )

    @cached_property
    def _evidence(self) -> Evidence:
        return self._evidence_of(self._plain.loss(self.sample.loss))

    def _evidence_of(self, loss: RowLoss, predictions: Tensor | None = None) -> Evidence:
        device = workplace(self._model).device
        neuron = self.family.trial_neuron()
        outputs = self._model.out_features
        groups = self.sample.groups
        evidence = Evidence(neuron, loss, outputs, device, self._effort, groups, predictions)
        if groups is not None:
            evidence.fit_groups(self._inputs(self._plain))
        return evidence

    @cached_property
    def _has_many_rows(self) -> bool:
        return self.family.has_many_rows(self.sample, self.total, self.originals)

    @cached_property
    def _effort(self) -> Effort:
        if self._has_many_rows:
            return Effort.for_many_rows(self.originals)
        return Effort.for_few_rows(self._model.in_features, self.sample.loss.base.coupled)

    def _inputs(self, standard: Standard) -> Any:
        return standard.apply(self.sample).inputs.whole().to(workplace(self._model))

    @property
    def _model(self) -> MeanFieldNet:
        return self.family.model
