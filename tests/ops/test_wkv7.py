from itertools import pairwise

import pytest
import torch

from tests.support.rule import assert_rule, check_op, each_device, error, everywhere, on_gpu
from tests.support.rwkv import recurrence, wkv_inputs
from twinpass import ops
from twinpass.ops.wkv7 import sizes


def with_state(ends=None):
    return lambda *x, backend: ops.wkv7(*x[:6], initial_state=x[6], cu_seqlens=ends, backend=backend)


def states(count, inputs):
    return torch.randn(count, *inputs[0].shape[2:], inputs[0].shape[3], device=inputs[0].device)


@pytest.mark.parametrize("decay", [1e-4, 1, 30, 1000])
def test_the_twin_is_the_recurrence(decay):
    inputs = wkv_inputs(2, 75, 2, 16, dtype=torch.float64)
    inputs[1] *= decay
    inputs = [x.requires_grad_() for x in (*inputs, states(2, inputs).double())]
    ours, theirs = with_state()(*inputs, backend="torch"), recurrence(*inputs)
    cotangents = [torch.randn_like(y) for y in theirs]
    ours, theirs = ([*ys, *torch.autograd.grad(ys, inputs, cotangents)] for ys in (ours, theirs))
    assert max(map(error, ours, theirs)) < 1e-11


def test_packed_sequences_do_not_meet():
    ends, inputs = [0, 5, 5, 6, 46, 51], wkv_inputs(1, 51, 2, 16, dtype=torch.float64)
    initial = states(5, inputs).double()
    y, final = ops.wkv7(*inputs, initial_state=initial, cu_seqlens=torch.tensor(ends))
    assert torch.equal(final[1], initial[1])
    for s, (start, end) in enumerate(pairwise(ends)):
        if start < end:
            alone = recurrence(*(x[:, start:end] for x in inputs), initial[s : s + 1])
            assert max(error(y[:, start:end], alone[0]), error(final[s], alone[1][0])) < 1e-12


@everywhere
@pytest.mark.parametrize("dim", [16, 32, 64, 128])
def test_kernels_on_packed_sequences_with_states(device, dtype, dim):
    ends = [0, 1, 1, 70, 87] if dim in (16, 64) or device == "cuda" else [0, 19]
    inputs = wkv_inputs(1, ends[-1], 1 + (dim == 16 or device == "cuda"), dim, device=device, dtype=dtype)
    check_op(with_state(ends), [*inputs, states(len(ends) - 1, inputs)])


@everywhere
def test_a_long_sequence_is_scanned_in_pieces(device, dtype, monkeypatch):
    monkeypatch.setattr(sizes, "span", lambda *_: 64)
    inputs = wkv_inputs(1, 275, 1 + (device == "cuda"), 64 if device == "cuda" else 16, device=device, dtype=dtype)
    inputs[1] /= 50  # or the first pieces would not reach the last
    check_op(with_state([0, 3, 275]), [*inputs, states(2, inputs)])


@everywhere
@pytest.mark.parametrize("kind", ["strongest", "weakest", "beyond RWKV's", "zero keys"])
def test_extremes(device, dtype, kind):
    r, log_w, k, v, a, b = wkv_inputs(1, 66, 1 + (device == "cuda"), 64 if device == "cuda" else 16, device=device)
    if kind == "zero keys":
        k, a, b = (x * (torch.arange(66, device=device) % 3 == 0)[:, None, None] for x in (k, a, b))
    elif kind == "beyond RWKV's":
        log_w = torch.where(torch.rand_like(r) < 0.1, -200, log_w / 10)
    else:
        log_w = torch.full_like(r, -0.606531 if kind == "strongest" else -1e-6)
    inputs = [x.to(dtype) for x in (r, log_w, k, v, a, b)]
    check_op(with_state(), [*inputs, states(1, inputs)])


@everywhere
def test_one_key_repeated_under_weak_decay(device, dtype):
    r, log_w, k, v, a, _ = wkv_inputs(1, 256, 1 + (device == "cuda"), 64, device=device)
    a = a[:, :1].expand_as(a)
    inputs = [x.to(dtype) for x in (r, torch.full_like(log_w, -0.002), k, v, a, -0.95 * a)]
    check_op(lambda *x, backend: ops.wkv7(*x, backend=backend)[0], inputs, device == "cuda")


@everywhere
def test_slots_are_continued_in_place(device, dtype):
    inputs = [x[0] for x in wkv_inputs(1, 41, 2, 64 if device == "cuda" else 16, device=device, dtype=dtype)]
    counts, slots, fresh = [1, 20, 1, 19], [4, 0, 2, 3], [False, False, True, True]
    before = torch.randn(5, 2, *inputs[0].shape[2:] * 2, device=device)
    before[2:4] = torch.nan

    def run(*x, backend):
        own = before.to(torch.promote_types(x[0].dtype, torch.float32), copy=True)
        return ops.wkv7_slots(*x, own, ops.StateBatch.build(x[0], counts, slots, fresh), backend=backend), own

    check_op(run, inputs, False)
    y, after = run(*(x.double() for x in inputs), backend="torch")
    whole = with_state([0, 1, 21, 22, 41])(
        *(x[None].double() for x in inputs), before[slots].nan_to_num(0), backend="torch"
    )
    assert max(error(y, whole[0][0]), error(after[slots], whole[1])) < 1e-12
    assert torch.equal(after[1], before[1].double())


@each_device
def test_only_the_final_state_is_used_and_inputs_are_strided(device):
    inputs = [x.transpose(1, 2) for x in wkv_inputs(2, 2, 5, 16, device=device)]
    check_op(lambda *x, backend: ops.wkv7(inputs[0].to(x[0]), *x, backend=backend)[1], inputs[1:])


@each_device
def test_no_tokens(device):
    inputs = wkv_inputs(2, 0, 2, 16, device=device)
    for backend in ("torch", "triton"):
        y, final = ops.wkv7(*inputs, initial_state=(initial := states(2, inputs)), backend=backend)
        assert y.shape == inputs[0].shape
        assert torch.equal(final, initial)


@on_gpu
def test_65537_tokens(device, dtype):
    inputs = wkv_inputs(1, 65537, 2, 64, device=device, dtype=dtype)
    inputs[1] /= 1000
    check_op(with_state([0, 65537]), [*inputs, states(1, inputs)])
    ys = [ops.wkv7(*(x.to(own) for x in inputs), backend=backend)[0][0, -3:] for own, backend in
          ((dtype, "triton"), (dtype, "torch"), (torch.float64, "torch"))]  # fmt: skip
    assert_rule(*ys, dtype)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31_and_a_log_w_in_fp32():
    part = wkv_inputs(1, 4096, 2, 64, device="cuda", dtype=torch.bfloat16)
    part[1] = part[1].float()
    check_op(lambda *x, backend: ops.wkv7(*x, backend=backend), part)
    del part
    inputs = [
        x.expand(130, -1, -1, -1).contiguous()
        for x in wkv_inputs(1, 4096, 64, 64, device="cuda", dtype=torch.bfloat16)[:2]
    ]
    r, log_w = inputs
    y = ops.wkv7(r, log_w, r, r, -log_w / 16, log_w)[0]
    assert y[-1].isfinite().all()
    assert torch.equal(y[0], y[-1])


def test_bad_arguments_are_named():
    inputs = wkv_inputs(1, 6, 2, 16)
    for changes, message in [
        ({"cu_seqlens": [0, 4, 3, 6]}, "without falling"),
        ({"cu_seqlens": [0, 5]}, "to the 6 tokens"),
        ({"cu_seqlens": torch.tensor([0.0, 6.0])}, "integers"),
        ({"initial_state": torch.zeros(2, 2, 16, 16)}, "initial_state must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.wkv7(*inputs, **changes)
    with pytest.raises(ValueError, match="head size 48"):
        ops.wkv7(*wkv_inputs(1, 6, 2, 48))
    with pytest.raises(ValueError, match="b must be"):
        ops.wkv7(*inputs[:5], inputs[5].half())
    with pytest.raises(ValueError, match="slot of its own"):
        ops.StateBatch.build(inputs[0][0], [3, 3], [1, 1], [True, True])
