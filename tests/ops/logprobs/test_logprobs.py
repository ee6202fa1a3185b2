"""`ops.logprobs` and `ops.head_loss` against their twins and torch's cross-entropy."""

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
    ids = torch.randint(vocabulary, (7,), device=device)
    check_op(ops.logprobs, [logits, ids])


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_masked_logits_against_cross_entropy(device, backend):
    logits = torch.randn(3, 5000, device=device)
    logits[:, :4096] = -torch.inf  # the whole of the kernel's first tile
    ids = torch.tensor([4999, 4500, 4096], device=device)
    assert error(ops.logprobs(logits, ids, backend=backend), -F.cross_entropy(logits, ids, reduction="none")) < 1e-6


@everywhere
def test_entropy_comes_with_the_same_logprobs(device, dtype):
    logits = (4 * torch.randn(5, 9001, device=device) + torch.linspace(0, 9, 9001, device=device)).to(dtype)
    logits[0, :4096] = -torch.inf
    ids = torch.randint(4096, 9001, (5,), device=device)
    temperature = torch.tensor([0.5, 1, 0.1, 2, 1], device=device)
    check_op(partial(ops.logprobs_and_entropy, ids=ids, temperature=temperature), [logits])
    expected = torch.distributions.Categorical(logits=logits.double() / temperature[:, None]).entropy()
    for backend in ("triton", "torch"):
        logprobs, entropy = ops.logprobs_and_entropy(logits, ids, temperature, backend=backend)
        assert torch.equal(logprobs, ops.logprobs(logits, ids, temperature, backend=backend))
        assert error(entropy, expected) < 1e-5


@everywhere
def test_temperatures_and_several_ids(device, dtype):
    logits = 3 * torch.randn(4, 300, device=device, dtype=dtype)
    ids = torch.randint(300, (4, 130), device=device)
    temperature = torch.tensor([0.3, 1, 0, 2], device=device)
    check_op(partial(ops.logprobs, ids=ids[:, 0], temperature=temperature), [logits])
    check_op(partial(ops.logprobs, ids=ids, temperature=temperature), [logits], grad=False)
    effective_temperature = torch.tensor([0.3, 1, 1, 2], device=device)
    expected = (logits.double() / effective_temperature[:, None]).log_softmax(1).gather(1, ids)
    assert error(ops.logprobs(logits, ids, temperature, backend="torch"), expected) < 1e-6


@everywhere
@pytest.mark.parametrize("divisor", [1, 6])
def test_the_fused_head_and_loss(device, dtype, divisor, monkeypatch):
    monkeypatch.setattr(pieces, "LOGITS_AT_ONCE", 3 * 200)  # so that the 30 rows make several pieces
    hidden = torch.randn(30, 32, device=device, dtype=dtype)
    weight = torch.randn(200, 32, device=device, dtype=dtype)
    ids = torch.randint(200, (30,), device=device)
    ids[[2, 3, *range(24, 30)]] = -100  # which fills the kernels' last piece

    def loss_and_gradients(dtype, loss_function):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (hidden, weight)]
        loss = loss_function(*leaves)
        return loss, torch.autograd.grad(3 * loss, leaves)

    def cross_entropy(hidden, weight):
        return F.cross_entropy(hidden @ weight.T / divisor, ids)

    head_loss = partial(ops.head_loss, ids=ids, divisor=divisor)
    kernel_loss, kernel_grads = loss_and_gradients(dtype, partial(head_loss, backend="triton"))
    twin_loss, twin_grads = loss_and_gradients(dtype, partial(head_loss, backend="torch"))
    true_loss, true_grads = loss_and_gradients(torch.float64, cross_entropy)
    assert max(error(kernel_loss, true_loss), error(twin_loss, true_loss)) < 2 * torch.finfo(dtype).eps
    for kernel_grad, twin_grad, true_grad in zip(kernel_grads, twin_grads, true_grads, strict=True):
        assert_rule(kernel_grad, twin_grad, true_grad, dtype)
        assert error(twin_grad, true_grad) < 30 * torch.finfo(dtype).eps


@everywhere
@pytest.mark.parametrize("divisor", [1.0, 2.5])
def test_head_loss_with_a_soft_cap(device, dtype, divisor):
    hidden = torch.randn(9, 16, device=device, dtype=dtype)
    weight = torch.randn(4200, 16, device=device, dtype=dtype)  # a whole tile of logits and a ragged one
    ids = torch.randint(4200, (9,), device=device)
    ids[2] = -100

    def head_loss(hidden, weight, backend):
        return ops.head_loss(hidden, weight, ids.to(hidden.device), divisor, softcap=3.0, backend=backend)

    check_op(head_loss, [hidden, weight])
    logits = hidden.double() @ weight.double().T / divisor
    expected = F.cross_entropy(3 * (logits / 3).tanh(), ids)
    torch.testing.assert_close(head_loss(hidden.double(), weight.double(), "torch"), expected)


@pytest.mark.gpu
def test_a_frozen_head_holds_one_copy_of_a_quarter_of_the_logits():
    hidden = torch.randn(2047, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(32_000, 64, device="cuda", dtype=torch.bfloat16) / 8
    ids = torch.randint(len(weight), (len(hidden),), device="cuda")
    ops.head_loss(hidden, weight, ids)  # which makes cuBLAS's workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = ops.head_loss(hidden, weight, ids)
    assert torch.cuda.max_memory_allocated() - before < 0.3 * len(hidden) * len(weight) * hidden.itemsize
    expected = F.cross_entropy(hidden.float() @ weight.float().T, ids)
    assert error(loss, expected) < 1e-3
    assert error(*(torch.autograd.grad(value, hidden)[0] for value in (loss, expected))) < 1e-2
