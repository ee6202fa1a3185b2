import pytest
import torch


@pytest.fixture(autouse=True)
def _poison_outputs():
    """In deterministic mode torch fills new tensors with NaN, so an element that a kernel skips cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
