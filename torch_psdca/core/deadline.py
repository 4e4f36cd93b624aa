"""The end of a budget of wall time."""

import math
from dataclasses import dataclass
from time import perf_counter

from torch_psdca.arguments import positive


@dataclass(frozen=True, order=True)
class Deadline:
    """By default there is none."""

    end: float = math.inf

    @staticmethod
    def after(max_seconds: float | None, spent: float = 0.0) -> "Deadline":
        """From now, for a user's budget of which so much is `spent` already."""
        if max_seconds is None:
            return Deadline()
        if isinstance(max_seconds, bool):
            raise ValueError(f"max_seconds must be a number of seconds, got {max_seconds}")
        return Deadline(perf_counter() + positive("max_seconds", max_seconds) - spent)

    @property
    def exists(self) -> bool:
        return math.isfinite(self.end)

    @property
    def seconds_left(self) -> float:
        return self.end - perf_counter()

    @property
    def has_passed(self) -> bool:
        return self.seconds_left < 0

    def for_share(self, share: float) -> "Deadline":
        """For a task that may take this share of the time that is left."""
        return Deadline(perf_counter() + share * self.seconds_left)
