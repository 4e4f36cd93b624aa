"""Two rules for sizes: how much to work on at once, and a size that follows another."""

import math
from typing import NamedTuple

# A temporary array holds about this many numbers. Fewer take less memory, in more operations.
NUMBERS_AT_ONCE = 2**20


def at_once(numbers_each: int) -> int:
    """How many items to work on at once, if each takes so many numbers."""
    return max(1, NUMBERS_AT_ONCE // max(1, numbers_each))


def divided_up(total: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return (total + divisor - 1) // divisor


class Proportional(NamedTuple):
    """`factor` times some size, but from `least` to `most`."""

    factor: float
    least: float = 0
    most: float = math.inf

    def of(self, size: float) -> float:
        return min(max(self.factor * size, self.least), self.most)

    def count(self, size: float) -> int:
        """Rounded down."""
        return int(self.of(size))
