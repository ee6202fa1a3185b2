"""WKV-7: the twin against the recurrence as it is defined, and the kernels against the twin."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from tests.support.rule import assert_rule, check_op, each_device, error, everywhere, on_gpu
from tests.support.rwkv import STRONGEST_LOG_DECAY, recurrence, wkv_inputs
from twinpass import ops
from twinpass.ops.wkv7 import sizes


def wkv7_from_state(r, log_w, k, v, a, b, initial_state, backend, cu_seqlens=None):
    """Call `wkv7` with the initial state by position, so that `check_op` checks its gradient too."""
    return ops.wkv7(r, log_w, k, v, a, b, initial_state=initial_state, cu_seqlens=cu_seqlens, backend=backend)


def random_states(sequences, inputs):
    """Return fp32 states `[sequences, H, N, N]` for inputs `[..., H, N]`."""
    *_, heads, dim = inputs[0].shape
    return torch.randn(sequences, heads, dim, dim, device=inputs[0].device)


def heads_and_dim(device):
    """Return two heads of a real size on a GPU, and one small head for the interpreter."""
    return (2, 64) if device == "cuda" else (1, 16)


@pytest.mark.parametrize("decay", [1e-4, 1, 30, 1000])
def test_the_twin_is_the_recurrence(decay):
    r, log_w, k, v, a, b = wkv_inputs(2, 75, 2, 16, dtype=torch.float64)
    inputs = [r, log_w * decay, k, v, a, b]
    inputs = [tensor.requires_grad_() for tensor in (*inputs, random_states(2, inputs).double())]
    outputs = wkv7_from_state(*inputs, backend="torch")
    expected = recurrence(*inputs)
    grad_outputs = [torch.randn_like(output) for output in expected]
    grads = torch.autograd.grad(outputs, inputs, grad_outputs)
    expected_grads = torch.autograd.grad(expected, inputs, grad_outputs)
    assert max(map(error, [*outputs, *grads], [*expected, *expected_grads])) < 1e-11


def test_packed_sequences_do_not_meet():
    cu_seqlens = [0, 5, 5, 6, 46, 51]
    inputs = wkv_inputs(1, 51, 2, 16, dtype=torch.float64)
    initial = random_states(5, inputs).double()
    y, final = ops.wkv7(*inputs, initial_state=initial, cu_seqlens=torch.tensor(cu_seqlens))
    assert torch.equal(final[1], initial[1])
    for sequence, (start, end) in enumerate(pairwise(cu_seqlens)):
        if start < end:
            y_alone, final_alone = recurrence(*(tensor[:, start:end] for tensor in inputs), initial[sequence, None])
            assert max(error(y[:, start:end], y_alone), error(final[sequence], final_alone[0])) < 1e-12


@everywhere
@pytest.mark.parametrize("dim", [16, 32, 64, 128])
def test_kernels_on_packed_sequences_with_states(device, dtype, dim):
    cu_seqlens = [0, 1, 1, 70, 87] if dim in (16, 64) or device == "cuda" else [0, 19]
    heads = 2 if dim == 16 or device == "cuda" else 1
    inputs = wkv_inputs(1, cu_seqlens[-1], heads, dim, device=device, dtype=dtype)
    check_op(partial(wkv7_from_state, cu_seqlens=cu_seqlens), [*inputs, random_states(len(cu_seqlens) - 1, inputs)])


@everywhere
def test_a_long_sequence_is_scanned_in_pieces(device, dtype, monkeypatch):
    monkeypatch.setattr(sizes, "piece_length", lambda *_: 64)
    r, log_w, k, v, a, b = wkv_inputs(1, 275, *heads_and_dim(device), device=device, dtype=dtype)
    inputs = [r, log_w / 50, k, v, a, b]  # with more decay, the first pieces would not reach the last
    check_op(partial(wkv7_from_state, cu_seqlens=[0, 3, 275]), [*inputs, random_states(2, inputs)])


@everywhere
@pytest.mark.parametrize("kind", ["strongest", "weakest", "beyond RWKV's", "zero keys"])
def test_extremes(device, dtype, kind):
    r, log_w, k, v, a, b = wkv_inputs(1, 66, *heads_and_dim(device), device=device)
    if kind == "zero keys":
        is_kept = torch.arange(66, device=device) % 3 == 0
        k, a, b = (torch.where(is_kept[:, None, None], tensor, 0) for tensor in (k, a, b))
    elif kind == "beyond RWKV's":
        log_w = torch.where(torch.rand_like(r) < 0.1, -200, log_w / 10)
    else:
        log_w = torch.full_like(r, STRONGEST_LOG_DECAY if kind == "strongest" else -1e-6)
    inputs = [tensor.to(dtype) for tensor in (r, log_w, k, v, a, b)]
    check_op(wkv7_from_state, [*inputs, random_states(1, inputs)])


@everywhere
def test_one_key_repeated_under_weak_decay(device, dtype):
    heads = 2 if device == "cuda" else 1
    r, log_w, k, v, a, _ = wkv_inputs(1, 256, heads, 64, device=device)
    a = a[:, :1].expand_as(a)
    inputs = [tensor.to(dtype) for tensor in (r, torch.full_like(log_w, -0.002), k, v, a, -0.95 * a)]

    def y_alone(*inputs, backend):
        return ops.wkv7(*inputs, backend=backend)[0]

    check_op(y_alone, inputs, grad=device == "cuda")


@everywhere
def test_slots_are_continued_in_place(device, dtype):
    dim = 64 if device == "cuda" else 16
    inputs = [tensor[0] for tensor in wkv_inputs(1, 41, 2, dim, device=device, dtype=dtype)]
    slots = [4, 0, 2, 3]
    before = random_states(5, inputs)
    before[2:4] = torch.nan  # the slots of the fresh sequences, which must not be read

    def run(*inputs, backend):
        r = inputs[0]
        states = before.to(torch.promote_types(r.dtype, torch.float32), copy=True)
        batch = ops.StateBatch.build(r, counts=[1, 20, 1, 19], slots=slots, fresh=[False, False, True, True])
        return ops.wkv7_slots(*inputs, states, batch, backend=backend), states

    check_op(run, inputs, grad=False)
    y, after = run(*(tensor.double() for tensor in inputs), backend="torch")
    expected_y, expected_states = ops.wkv7(
        *(tensor[None].double() for tensor in inputs),
        initial_state=before[slots].nan_to_num(0),
        cu_seqlens=[0, 1, 21, 22, 41],
        backend="torch",
    )
    assert max(error(y, expected_y[0]), error(after[slots], expected_states)) < 1e-12
    assert torch.equal(after[1], before[1].double())


@each_device
def test_only_the_final_state_is_used_and_inputs_are_strided(device):
    r, *others = (tensor.transpose(1, 2) for tensor in wkv_inputs(2, 2, 5, 16, device=device))

    def final_state(log_w, k, v, a, b, backend):
        return ops.wkv7(r.to(log_w), log_w, k, v, a, b, backend=backend)[1]

    check_op(final_state, others)


@each_device
def test_no_tokens(device):
    inputs = wkv_inputs(2, 0, 2, 16, device=device)
    for backend in ("torch", "triton"):
        initial = random_states(2, inputs)
        y, final = ops.wkv7(*inputs, initial_state=initial, backend=backend)
        assert y.shape == inputs[0].shape
        assert torch.equal(final, initial)


@on_gpu
def test_65537_tokens(device, dtype):
    r, log_w, k, v, a, b = wkv_inputs(1, 65537, 2, 64, device=device, dtype=dtype)
    inputs = [r, log_w / 1000, k, v, a, b]
    check_op(partial(wkv7_from_state, cu_seqlens=[0, 65537]), [*inputs, random_states(1, inputs)])

    def last_rows(dtype, backend):
        y, _ = ops.wkv7(*(tensor.to(dtype) for tensor in inputs), backend=backend)
        return y[0, -3:]

    assert_rule(last_rows(dtype, "triton"), last_rows(dtype, "torch"), last_rows(torch.float64, "torch"), dtype)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31_and_a_log_w_in_fp32():
    r, log_w, k, v, a, b = wkv_inputs(1, 4096, 2, 64, device="cuda", dtype=torch.bfloat16)
    check_op(ops.wkv7, [r, log_w.float(), k, v, a, b])

    # Each input has over 2^31 elements, so the six share the memory of three.
    r, log_w = wkv_inputs(1, 4096, 64, 64, device="cuda", dtype=torch.bfloat16)[:2]
    r, log_w = (tensor.expand(130, -1, -1, -1).contiguous() for tensor in (r, log_w))
    y, _ = ops.wkv7(r, log_w, k=r, v=r, a=-log_w / 16, b=log_w)
    assert y[-1].isfinite().all()
    assert torch.equal(y[0], y[-1])


def test_bad_arguments_are_named():
    r, log_w, k, v, a, b = wkv_inputs(1, 6, 2, 16)
    for options, message in [
        ({"cu_seqlens": [0, 4, 3, 6]}, "without falling"),
        ({"cu_seqlens": [0, 5]}, "to the 6 tokens"),
        ({"cu_seqlens": torch.tensor([0.0, 6.0])}, "integers"),
        ({"initial_state": torch.zeros(2, 2, 16, 16)}, "initial_state must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.wkv7(r, log_w, k, v, a, b, **options)
    with pytest.raises(ValueError, match="head size 48"):
        ops.wkv7(*wkv_inputs(1, 6, 2, 48))
    with pytest.raises(ValueError, match="b must be"):
        ops.wkv7(r, log_w, k, v, a, b.half())
    with pytest.raises(ValueError, match="slot of its own"):
        ops.StateBatch.build(r[0], counts=[3, 3], slots=[1, 1], fresh=[True, True])
