import gc

import pytest
import torch


def pytest_collection_finish():
    """Spares every later garbage collection a walk through all the imported libraries."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed_global_generator():
    torch.manual_seed(0)
