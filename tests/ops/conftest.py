import pytest
import torch


@pytest.fixture(autouse=True)
def _poison_outputs():
    """Make torch fill new tensors with NaN, as it does in deterministic mode, so that a skipped element cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
