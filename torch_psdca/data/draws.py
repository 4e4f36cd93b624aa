"""Which random numbers each draw of an augmented data set gets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_psdca.arguments import count
from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.data.fetching import Job

MOST_DRAWS = 10_000  # Each is a pass over the data set, and so many more rows to train on.


class Draws(NamedTuple):
    """One of the `seeds` for each.

    Attributes:
        rows_a_seed: So many rows are drawn in one batch, whatever the loader's batches and the
            memory limit are. Runs of format 4 have None, and draw them as those come.
    """

    seeds: tuple[int, ...]
    rows_a_seed: int | None = 32

    @staticmethod
    def of(draws: int, seed: int | None, rank: int) -> "Draws":
        """With no `seed` they are the same in every run, so that such a run resumes too."""
        draws = count("draws", draws)
        if draws > MOST_DRAWS:
            raise ValueError(
                f"draws={draws:,} is more than the {MOST_DRAWS:,} that a run may have. Each draw "
                "takes the time and memory of all the rows"
            )
        generator = stream(seed or 0, Purpose.DRAWS, rank, torch.device("cpu"))
        seeds = torch.randint(1, 2**62, (draws,), generator=generator, device="cpu")
        return Draws(tuple(seeds.tolist()))

    def jobs(self, batches: list[Sequence[Any]]) -> list[Job]:
        return [
            Job(batch, seed=seed + number)
            for seed in self.seeds
            for number, batch in enumerate(batches)
        ]
