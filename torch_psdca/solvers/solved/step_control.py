"""Sets the length of a Langevin step by the error that the last one made in the energy."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class StepControl:
    """A step is an angle: its length times a direction's frequency. Errors are in nats a particle.

    The prior is integrated exactly, so the angles can be wide.

    Attributes:
        error_a_direction: What a step is allowed for each, up to `most_error`. More adds bias.
        undo_above: A step with so many times that error is undone. Less wastes more steps.
        solve_margin: A solve may leave the allowed error over this. More takes more iterations.
        first_angle: Of a run's first step.
        most_turn: The most that a step turns any direction under the prior.
        least_change: With `most_change`, the range of the factor from one angle to the next.
    """

    error_a_direction: float = 0.015
    most_error: float = 0.3
    undo_above: float = 10.0
    solve_margin: float = 30.0
    first_angle: float = 0.4
    most_turn: float = 0.8
    least_change: float = 0.3
    most_change: float = 1.3

    def allowed_at_rest(self, directions: int, pace: float) -> float:
        """A leapfrog step's error grows as the fourth power of its length."""
        return min(self.error_a_direction * directions, self.most_error) * pace**4

    def next_angle(self, angle: Tensor, error: Tensor, allowed: Tensor) -> Tensor:
        change = (allowed / error.abs()).pow(0.25).clamp(self.least_change, self.most_change)
        return (angle * change).clamp(max=1)
