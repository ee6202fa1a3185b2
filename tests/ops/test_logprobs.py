from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.rule import assert_rule, check_op, each_device, error, everywhere
from twinpass import ops
from twinpass.ops.logprobs import pieces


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


@everywhere
def test_temperatures_and_several_ids(device, dtype):
    logits, ids = 3 * torch.randn(4, 300, device=device, dtype=dtype), torch.randint(300, (4, 130), device=device)
    temperature = torch.tensor([0.3, 1, 0, 2], device=device)
    check_op(partial(ops.logprobs, ids=ids[:, 0], temperature=temperature), [logits])
    check_op(partial(ops.logprobs, ids=ids, temperature=temperature), [logits], False)
    expected = (logits.double() / torch.tensor([0.3, 1, 1, 2], device=device)[:, None]).log_softmax(1).gather(1, ids)
    assert error(ops.logprobs(logits, ids, temperature, backend="torch"), expected) < 1e-6


@everywhere
@pytest.mark.parametrize("divisor", [1, 6])
def test_the_fused_head_and_loss(device, dtype, divisor, monkeypatch):
    monkeypatch.setattr(pieces, "LOGITS_AT_ONCE", 3 * 200)
    hidden, weight = torch.randn(30, 32, device=device, dtype=dtype), torch.randn(200, 32, device=device, dtype=dtype)
    ids = torch.randint(200, (30,), device=device)

    def gradients(dtype, loss):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (hidden, weight)]
        value = loss(*leaves)
        return value, *torch.autograd.grad(3 * value, leaves)

    fast, plain = (
        gradients(dtype, partial(ops.head_loss, ids=ids, divisor=divisor, backend=b)) for b in ("triton", "torch")
    )
    truth = gradients(torch.float64, lambda x, w: F.cross_entropy(x @ w.T / divisor, ids))
    assert max(error(fast[0], truth[0]), error(plain[0], truth[0])) < 2 * torch.finfo(dtype).eps
    for each in list(zip(fast, plain, truth, strict=True))[1:]:
        assert_rule(*each, dtype)
        assert error(*each[1:]) < 30 * torch.finfo(dtype).eps
