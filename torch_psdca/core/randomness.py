"""Private random streams.

Every epoch has a generator of its own, derived from the seed and the epoch's number. A run's
random state is therefore two integers: it needs no rollback after a failed step, and it means the
same on any device.
"""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from torch_psdca.arguments import count


class Purpose(IntEnum):
    """What a stream is for. Streams of different purposes are independent."""

    EPOCH = 0
    PRIOR_GAP = 1
    UNSEEN_DIRECTIONS = 2
    RANDOM_ITERATE = 3
    TRANSITION = 4
    MODE_SEARCH = 5
    CERTIFICATE = 6
    DUAL_VALUE = 7
    CHAINS = 8
    RANK = 9
    SECOND_RUN = 10
    DRAWS = 11


def resolve_seed(seed: int | None) -> int:
    """The user's seed, or one draw from the global generator."""
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return count("seed", seed, least=0)


def stream(seed: int, purpose: Purpose, epoch: int, device: torch.device) -> torch.Generator:
    sequence = np.random.SeedSequence(seed, spawn_key=(purpose, epoch))
    return torch.Generator(device).manual_seed(int(sequence.generate_state(1, np.uint64)[0]))


def fixed_stream(device: torch.device | str = "cpu") -> torch.Generator:
    """For draws that must not depend on the user's seed, such as those that choose settings."""
    return torch.Generator(device).manual_seed(0)


def branch(
    generator: torch.Generator, index: int, device: torch.device | None = None
) -> torch.Generator:
    """One of many independent streams that hang off `generator`, which it leaves as it is."""
    return stream(generator.initial_seed(), Purpose.RANK, index, device or generator.device)


def normal(shape: tuple[int, ...], like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=like.device)


def uniform(shape: tuple[int, ...], like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=like.dtype, device=like.device)
