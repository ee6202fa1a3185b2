import pytest
import torch
import torch.nn.functional as F

from tests.support.rule import check_op, each_device, error, everywhere
from twinpass import ops


@everywhere
@pytest.mark.parametrize("vocabulary", [3, 9001])
def test_logprobs(device, dtype, vocabulary):
    logits = (4 * torch.randn(7, vocabulary, device=device) + 30).to(dtype)
    check_op(ops.logprobs, [logits, torch.randint(vocabulary, (7,), device=device)])


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_masked_logits_against_cross_entropy(device, backend):
    logits, ids = torch.randn(3, 5000, device=device), torch.tensor([4999, 4500, 4096], device=device)
    logits[:, :4096] = -torch.inf
    assert error(ops.logprobs(logits, ids, backend=backend), -F.cross_entropy(logits, ids, reduction="none")) < 1e-6
