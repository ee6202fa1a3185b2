"""The gated delta rule on whole sequences: the twin against three oracles, and the kernels against the twin."""

import inspect
import math
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from tests.support.gated_delta import delta_inputs, heads_for, random_states, recurrence
from tests.support.rule import check_op, error, everywhere, on_gpu
from twinpass.ops.gated_delta import delta_gates, gated_delta_rule
from twinpass.ops.gated_delta.layout import DeltaHeads

SMALL_HEADS = DeltaHeads(key_heads=2, value_heads=4, key_dim=12, value_dim=8)


def from_state(q, k, v, g, beta, initial_state, backend, **options):
    """Call `gated_delta_rule` with the initial state by position, so that `check_op` checks its gradient too."""
    options = {"qk_l2norm": True} | options
    return gated_delta_rule(q, k, v, g, beta, initial_state=initial_state, backend=backend, **options)


def check_rule(inputs, **options):
    """Hold `from_state` to the error rule.

    The final state is scaled down to an output's size. Its gradient would otherwise dwarf theirs, and the norms of the
    errors would see the last few tokens alone.
    """

    def op(*tensors, backend):
        output, final = from_state(*tensors, backend, **options)
        return output, final / final.shape[2]

    check_op(op, inputs)


def inputs_with_state(tokens, heads, *, sequences=1, **options):
    inputs = delta_inputs(tokens, heads, **options)
    return [*inputs, random_states(sequences, heads, like=inputs[3])]


def tokens_for(device):
    """Return a length that ends inside a chunk, after more than one block of the backward pass."""
    return 333 if device == "cuda" else 75


@pytest.mark.parametrize("decay", [0, 1e-4, 1, 30])
def test_the_twin_is_the_recurrence(decay):
    inputs = [tensor.requires_grad_() for tensor in inputs_with_state(75, SMALL_HEADS, decay=decay)]
    outputs = from_state(*inputs, backend="torch")
    expected = recurrence(*inputs)
    grad_outputs = [torch.randn_like(output) for output in expected]
    grads = torch.autograd.grad(outputs, inputs, grad_outputs)
    expected_grads = torch.autograd.grad(expected, inputs, grad_outputs)
    assert max(map(error, [*outputs, *grads], [*expected, *expected_grads])) < 1e-11


def test_the_twin_agrees_with_transformers():
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    q, k, v, g, beta, state = inputs_with_state(75, SMALL_HEADS, dtype=torch.float32)
    in_plain_torch = inspect.unwrap(torch_recurrent_gated_delta_rule)  # The wrapper would call fla.
    expected = in_plain_torch(
        q.repeat_interleave(2, 2),
        k.repeat_interleave(2, 2),
        v,
        g,
        beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    assert max(map(error, from_state(q, k, v, g, beta, state, "torch"), expected)) < 1e-5


@pytest.mark.filterwarnings("ignore:Triton is not supported")
def test_the_twin_agrees_with_fla_without_the_norm():
    naive = pytest.importorskip("fla.ops.gated_delta_rule.naive").naive_recurrent_gated_delta_rule
    q, k, v, g, beta, state = inputs_with_state(75, SMALL_HEADS, dtype=torch.float32)
    k = F.normalize(k, dim=-1)
    q_repeated, k_repeated = q.repeat_interleave(2, 2), k.repeat_interleave(2, 2)
    expected = naive(q_repeated, k_repeated, v, beta=beta, g=g, scale=0.7, initial_state=state, output_final_state=True)
    assert max(map(error, from_state(q, k, v, g, beta, state, "torch", scale=0.7, qk_l2norm=False), expected)) < 1e-5


def test_packed_sequences_do_not_meet():
    cu_seqlens = [0, 5, 5, 6, 46, 51]
    *inputs, initial = inputs_with_state(51, SMALL_HEADS, sequences=5)
    output, final = from_state(*inputs, initial, "torch", cu_seqlens=torch.tensor(cu_seqlens))
    assert torch.equal(final[1], initial[1])
    for sequence, (start, end) in enumerate(pairwise(cu_seqlens)):
        if start < end:
            alone, final_alone = recurrence(*(tensor[:, start:end] for tensor in inputs), initial[sequence, None])
            assert max(error(output[:, start:end], alone), error(final[sequence], final_alone[0])) < 1e-12


@everywhere
def test_kernels_on_packed_sequences_with_states(device, dtype):
    cu_seqlens = [0, 1, 1, 33, 33 + tokens_for(device)]
    inputs = inputs_with_state(cu_seqlens[-1], heads_for(device), sequences=4, device=device, dtype=dtype)
    check_rule(inputs, cu_seqlens=cu_seqlens)


@everywhere
def test_kernels_on_a_batch_of_odd_heads_without_norm_or_state(device, dtype):
    heads = DeltaHeads(key_heads=1, value_heads=3, key_dim=24, value_dim=20)
    q, k, v, g, beta = (x.unflatten(1, (2, -1))[0] for x in delta_inputs(2 * 35, heads, device=device, dtype=dtype))
    check_op(partial(gated_delta_rule, scale=0.7), [q, F.normalize(k, dim=-1), v, g, beta])


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [DeltaHeads(2, 2, 64, 64), DeltaHeads(1, 2, 256, 256)], ids=["64", "256"])
def test_kernels_on_other_head_sizes(heads):
    check_rule(inputs_with_state(200, heads, device="cuda", dtype=torch.bfloat16))


@everywhere
@pytest.mark.parametrize("decay", [0, 1, 21])
def test_kernels_at_any_decay(device, dtype, decay):
    check_rule(inputs_with_state(tokens_for(device), heads_for(device), decay=decay, device=device, dtype=dtype))


@everywhere
def test_a_token_that_erases_the_state_costs_later_ones_no_precision(device, dtype):
    inputs = inputs_with_state(tokens_for(device), heads_for(device), device=device, dtype=dtype)
    g = inputs[3]
    for token, log_decay in {3: -1e4, 31: -math.inf, 40: -6e4, 41: -80, 64: -math.inf}.items():
        g[:, token] = log_decay
    check_rule(inputs)


@everywhere
@pytest.mark.parametrize("distinct_keys", [1, 3])
def test_kernels_on_repeated_keys(device, dtype, distinct_keys):
    tokens = tokens_for(device)
    q, k, v, g, beta, state = inputs_with_state(tokens, heads_for(device), decay=1e-3, device=device, dtype=dtype)
    k = k[:, torch.arange(tokens) % distinct_keys]
    check_rule([q, k, v, g, 0.8 + 0.2 * beta, state])


@everywhere
def test_kernels_on_zero_keys_and_extreme_rates(device, dtype):
    q, k, v, g, beta, state = inputs_with_state(40, heads_for(device), device=device, dtype=dtype)
    k[:, 7] = 0
    beta[:, ::5] = 0
    beta[:, 1::5] = 1
    check_rule([q, k, v, g, beta, state])


@on_gpu
def test_gradients_have_the_same_bits_in_every_run(device, dtype):
    inputs = [x.requires_grad_() for x in inputs_with_state(2000, heads_for(device), device=device, dtype=dtype)]
    grad_outputs = [torch.randn_like(inputs[2]), torch.randn_like(inputs[5])]
    first, *others = (torch.autograd.grad(from_state(*inputs, "triton"), inputs, grad_outputs) for _ in range(5))
    assert all(all(map(torch.equal, first, other)) for other in others)


@everywhere
def test_gates(device, dtype):
    a, b = (torch.randn(37, 6, device=device, dtype=dtype) * 8).split(3, 1)  # views, as a stacked projection gives
    log_rate, bias = torch.randn(2, 3, device=device, dtype=dtype)
    check_op(delta_gates, [a, b, log_rate, bias])
    g, beta = delta_gates(a, b, log_rate, bias, backend="triton")
    expected_g = -log_rate.double().exp() * torch.logaddexp(a.double() + bias, a.new_zeros(()).double())
    torch.testing.assert_close(g.double(), expected_g, rtol=1e-5, atol=0)  # A tiny g is accurate too.
    torch.testing.assert_close(beta.double(), b.double().sigmoid(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.zeros(5, 2, 12)}, "q must be floats"),
        ({"k": torch.zeros(1, 5, 2, 8)}, "k "),
        ({"v": torch.zeros(1, 4, 5, 8)}, r"q and v must both be \[batch, tokens, heads, head size\]"),
        ({"v": torch.zeros(1, 5, 3, 8)}, "3 value heads must be a multiple of the 2 key heads"),
        ({"v": torch.zeros(1, 5, 4, 300)}, "head sizes go from 1 to 256"),
        ({"g": torch.zeros(1, 5, 2)}, "g "),
        ({"beta": torch.zeros(1, 5, 4, dtype=torch.long)}, "beta "),
        ({"initial_state": torch.zeros(1, 4, 8, 12)}, "initial_state "),
        ({"cu_seqlens": [0, 4]}, "cu_seqlens"),
        ({"scale": math.nan}, "scale must be a finite number"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = dict(zip(["q", "k", "v", "g", "beta"], delta_inputs(5, SMALL_HEADS, dtype=torch.float32), strict=True))
    with pytest.raises(ValueError, match=message):
        gated_delta_rule(**arguments | changes)
