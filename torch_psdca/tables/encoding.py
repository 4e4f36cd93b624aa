"""Turns a table's cells into a neuron's inputs. It is all tensor operations, so it exports."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_psdca.tables.differences import with_differences
from torch_psdca.tables.kinds import ColumnKind
from torch_psdca.tables.levels import LevelMeans
from torch_psdca.tables.vocabulary import MOST_LEVELS

WIDE = 64  # A row of so many numbers may be pixels or an embedding, and gets no ramps.
MOST_RAMPS = 48  # For a number. More see finer thresholds.
PERIODS = (86_400, 7 * 86_400, 31_556_952)  # A day, a week and a year, in seconds.

# Those that every encoding has. Any of them may be empty.
INDICES = ("number_column", "period", "ramp_number", "flag_column", "level_column", "level_code")
FLOATS = ("factor", "ramp_start", "ramp_slope")


class Time(NamedTuple):
    """The inputs that rise with a date, and whether they are held beyond its last training row."""

    number: int
    ramps: Tensor
    is_held: bool


class Encoding(nn.Module):
    """The inputs are C numbers, then ramps on them, then flags of missing cells, then levels.

    A number is a column itself, a date's place in a day, a week or a year, a difference between
    columns, or a level's mean target. A missing one counts as its centre. A ramp rises from 0 to 1
    between two quantiles, and lets a neuron see a threshold, as a tree does (Gorishniy, Rubachev
    and Babenko, 2022).

    Attributes:
        means: Those of the columns with many levels, or None. They extend the cells, at the end.
        differences: The terms of those among the numbers, or None.
        number_column: `[C]`, among the extended cells. Its `period` is 0 for the column itself.
        centre: `[2, C]`, to be summed. Two parts hold an offset too large for one float32.
        ceiling: `[C]`, in standardised units, or None. A date with no trend has its last one here.
        recent: Beyond that, the date and its ramps are held at these, their means on the last rows.
        ramp_number: For each ramp, with its `ramp_start` and `ramp_slope` in standardised units.
        level_column: For each level, with the hash of its text in `level_code`.
    """

    number_column: Tensor
    period: Tensor
    centre: Tensor
    factor: Tensor
    ramp_number: Tensor
    ramp_start: Tensor
    ramp_slope: Tensor
    flag_column: Tensor
    level_column: Tensor
    level_code: Tensor
    if TYPE_CHECKING:  # TorchScript would take these for the values' types, and refuse them.
        means: LevelMeans | None
        differences: Tensor | None
        ceiling: Tensor | None
        recent: Tensor | None

    def __init__(self, like: Tensor, means: LevelMeans | None = None, **buffers: Tensor) -> None:
        """A buffer that is left out is empty, and `like` this one."""
        super().__init__()
        self.means = means
        self._register_optional()
        empty = {name: like.new_empty(0, dtype=torch.int64) for name in INDICES}
        empty |= {name: like.new_empty(0) for name in FLOATS} | {"centre": like.new_empty(2, 0)}
        for name, values in (empty | buffers).items():
            # Tools take empty tensors for copies of one another, and keep only one.
            self.register_buffer(name, values.clone(), persistent=values.numel() > 0)

    def extended(self, cells: Tensor) -> Tensor:
        if self.means is None:
            return cells
        return torch.cat([cells, self.means(cells).to(cells.dtype)], 1)

    def numbers(self, cells: Tensor) -> Tensor:
        """Of extended cells, standardised."""
        values = cells.index_select(1, self.number_column)
        differences = self.differences
        if differences is not None:
            values = with_differences(values, cells, differences)
        if len(self.period):
            values = values.where(self.period == 0, values % self.period.clamp(min=1))
        values = ((values - self.centre[0] - self.centre[1]) * self.factor).to(self.factor.dtype)
        return values.masked_fill(values.isnan(), 0)

    def forward(self, cells: Tensor) -> Tensor:
        if cells.dtype != torch.float64 and (len(self.level_code) > 0 or self.means is not None):
            raise ValueError("the codes of texts need float64. Pass what model.to_tensor gives")
        return self.inputs(self.extended(cells if cells.is_floating_point() else cells.double()))

    def inputs(self, cells: Tensor) -> Tensor:
        """Of extended cells."""
        values = self.numbers(cells)
        parts = [damped(values)]
        if len(self.ramp_number):
            places = self.ramp_number.expand(values.shape[0], -1)
            rises = values.gather(1, places).sub_(self.ramp_start).mul_(self.ramp_slope)
            parts.append(rises.clamp_(0, 1))
        ceiling = self.ceiling
        recent = self.recent
        if ceiling is not None and recent is not None:
            is_later = values > ceiling
            is_held = torch.cat([is_later, is_later[:, self.ramp_number]], 1)
            parts = [torch.where(is_held, recent, torch.cat(parts, 1))]
        if len(self.flag_column):
            parts.append(cells[:, self.flag_column].isnan().to(values.dtype))
        if len(self.level_column):
            codes = cells.gather(1, self.level_column.expand(cells.shape[0], -1))
            parts.append((codes == self.level_code).to(values.dtype))
        return torch.cat(parts, 1)

    def columns(self) -> Tensor:
        """The table's column for each input."""
        numbers = self.number_column
        if self.means is not None:
            of_means = self.means.columns()
            numbers = torch.cat([numbers[: -len(of_means)], of_means])
        return torch.cat([numbers, numbers[self.ramp_number], self.flag_column, self.level_column])

    def open_ceilings(self) -> tuple[Tensor, Tensor]:
        """A `ceiling` and a `recent` that hold no date."""
        ceiling = torch.full_like(self.factor, torch.inf)
        recent = self.factor.new_zeros(len(self.factor) + len(self.ramp_number))
        return ceiling, recent

    def time_of(self, column: int) -> "Time":
        number = int((self.number_column == column).nonzero()[0])
        ramps = len(self.number_column) + (self.ramp_number == number).nonzero()[:, 0].cpu()
        is_held = self.ceiling is not None and bool(self.ceiling[number].isfinite())
        return Time(number=number, ramps=ramps, is_held=is_held)

    def groups(self) -> Tensor:
        """A label for each input. A number's ramps share one, and so do a column's levels."""
        count = len(self.number_column)
        numbers = torch.arange(count, device=self.factor.device)
        # Neighbours get the same label only if they are of one group. Then all are counted anew.
        ramps = count + self.ramp_number
        flags = 2 * (count + self.flag_column)
        levels = 2 * (count + self.level_column) + 1
        labels = torch.cat([numbers, ramps, flags, levels])
        rising: Tensor = labels.unique_consecutive(return_inverse=True)[1]
        return rising

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "ceiling" not in self._buffers:  # Format 4 had none, no means and no differences.
            self.means = None
            self._register_optional()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for name, values in self._buffers.items():
            if values is not None and not values.numel():  # Format 4 stored those too.
                state.pop(prefix + name, None)
                self._non_persistent_buffers_set.add(name)
        super()._load_from_state_dict(state, prefix, *others)

    def _register_optional(self) -> None:
        self.register_buffer("ceiling", None)
        self.register_buffer("recent", None)
        self.register_buffer("differences", None)


def most_inputs(kinds: tuple[str, ...]) -> int:
    """About the most that columns of these kinds become."""
    texts = kinds.count(ColumnKind.TEXT)
    numbers = len(kinds) - texts + len(PERIODS) * kinds.count(ColumnKind.DATE)
    ramps = MOST_RAMPS * numbers if numbers < WIDE else 0
    return numbers + ramps + MOST_LEVELS * texts


def damped(values: Tensor, linear_within: float = 3.0) -> Tensor:
    """Beyond so many spreads a number counts by its logarithm, which tames heavy tails."""
    near = values.clamp(-linear_within, linear_within)
    return near + values.sign() * (values - near).abs().log1p()
