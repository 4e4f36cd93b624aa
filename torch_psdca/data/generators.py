"""Keeps a user's code from moving the global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def generators_restored(
    device: torch.device | None = None, seed: int | None = None
) -> Iterator[None]:
    """Loaders, samplers, transforms and layers all draw from them. With a `seed`, they repeat."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    if device is None or device.type == "cpu":
        forked = torch.random.fork_rng(devices=[])
    else:
        forked = torch.random.fork_rng(devices=[device], device_type=device.type)
    try:
        with forked:
            if seed is not None:
                seed_generators(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
