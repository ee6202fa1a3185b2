"""Projections on the FP8 tensor cores, by every route of `ops.linear` and its like."""

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from tests.ops.lora.test_dense_lora import adapters
from tests.ops.lora.test_dense_lora import operands as lora_operands
from tests.support.fp8 import fp8_weight, input_amid_codes, varied_input
from tests.support.interpreter import dot_in_order
from tests.support.rule import check_op, each_device, error, everywhere, on_gpu
from twinpass import ops
from twinpass.ops import fp8
from twinpass.ops.fp8.reference import round_to_fp8
from twinpass.ops.norm.reference import sum_parts


def test_the_twin_multiplies_the_rounded_input_with_the_dequantised_weight():
    weight = fp8_weight(24, 200, 128, "cpu")
    x = varied_input(5, 200, "cpu", torch.bfloat16)
    truth = round_to_fp8(x.double(), 128) @ weight.dequantize(torch.float64).T
    assert error(ops.linear(x, weight), truth) == pytest.approx(error(truth.bfloat16(), truth), rel=1e-2)
    assert error(ops.linear(x, weight.replace(rounds_input=False)), truth) > 1e-2


@everywhere
@pytest.mark.parametrize(
    ("rows", "weight_rows", "in_features", "group_size", "gated"),
    [
        (3, 70, 512, None, False),
        (70, 76, 272, 128, True),  # The last group is short.
        (5, 20, 131, None, True),  # The rows of codes are not aligned.
        (5, 20, 100, 40, False),
        (5, 20, 400, 200, False),  # A group is one step and part of another.
    ],
)
def test_projections_of_any_shape(device, dtype, rows, weight_rows, in_features, group_size, gated):
    weight = fp8_weight(weight_rows, in_features, group_size, device)

    def op(x, bias, backend):
        parts = ops.linear_parts(x[:5], weight, bias, backend=backend)
        y = ops.linear(x, weight, bias, gated=gated, activation="gelu_tanh", backend=backend)
        return y, parts.sum(0).to(x.dtype) if parts.ndim == 3 else parts

    check_op(
        op, [varied_input(rows, in_features, device, dtype), torch.randn(weight_rows).to(device, dtype)], grad=False
    )


@each_device
@pytest.mark.parametrize("scales_dtype", [torch.float16, torch.uint8])
def test_scales_of_any_dtype_in_a_view_of_a_weight(device, scales_dtype):
    weight = fp8_weight(48, 256, 128, device)
    scales = weight.scales.half() if scales_dtype == torch.float16 else (weight.scales.log2() + 127).to(scales_dtype)
    weight = weight.replace(scales=scales).map_rows(lambda tensor: tensor[::2])
    x = varied_input(8, 256, device, torch.float16)[::2]
    check_op(lambda x, backend: ops.linear(x, weight, backend=backend), [x], grad=False)


@everywhere
def test_gradients_pass_the_rounding(device, dtype):
    weight = fp8_weight(40, 144, 128, device)
    x = varied_input(6, 144, device, dtype)
    bias = torch.randn(40).to(device, dtype)
    check_op(lambda x, bias, backend: ops.linear(x, weight, bias, gated=True, backend=backend), [x, bias])
    (grad_x,) = torch.autograd.grad(ops.linear(x.requires_grad_(), weight, backend="triton").sum(), x)
    assert error(grad_x, weight.dequantize(torch.float64).sum(0).expand_as(x)) < 1e-2


@everywhere
@pytest.mark.parametrize(
    ("rows", "group_size", "has_adapters"), [(3, 144, False), (3, 48, False), (3, 128, True), (1, 144, True)]
)
def test_a_norm_and_then_a_projection(device, dtype, rows, group_size, has_adapters):
    weight = fp8_weight(40, 144, group_size, device)
    total = input_amid_codes(rows, 144, group_size, device, dtype)
    gain = (1.5 * torch.randn(144).sign()).to(device, dtype)
    _, _, a, b, slots = lora_operands(rows, 144, (20, 20), 16, 2, device, dtype)

    def op(x, residual, gain, a, b, backend):
        lora = adapters(a, b, slots, (20, 20)) if has_adapters else None
        return ops.norm_linear(x, residual, gain, 1e-6, weight, gated=True, lora=lora, backend=backend)

    check_op(op, [2 * total, -total, gain, a, b], grad=False)


@each_device
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_token_that_is_not_finite_stays_so_and_harms_no_other(device, backend, group_size):
    weight = fp8_weight(24, 256, group_size, device)
    x = varied_input(4, 256, device, torch.float16)
    x[0] = 0
    expected = ops.linear(x, weight, backend=backend)
    x[1, 200] = torch.nan
    x[2, 7] = -torch.inf
    y = ops.linear(x, weight, backend=backend)
    assert not y[1:3].isfinite().any()
    assert not y[0].any()
    assert torch.equal(y[3], expected[3])


@each_device
@pytest.mark.parametrize("backend", ["torch", "triton", "exact"])
def test_no_rows_or_no_outputs(device, backend):
    weight = fp8_weight(24, 256, 128, device)
    x = varied_input(3, 256, device, torch.float16)
    assert ops.linear_parts(x[:0], weight, backend=backend).shape[-2:] == (0, 24)
    assert ops.norm_linear(x[:0], x[:0], x[0], 1e-6, weight, gated=True, backend=backend)[0].shape == (0, 12)
    assert ops.linear(x, weight.rows(0, 0), backend=backend).shape == (3, 0)


@each_device
def test_autocast_rounds_the_input_to_its_dtype_first(device):
    weight = fp8_weight(24, 144, None, device)
    x = varied_input(3, 144, device, torch.float32)
    bias = torch.randn(24, device=device)
    with torch.autocast(device, torch.float16):
        y = ops.linear(x, weight, bias, backend="triton")
    assert torch.equal(y, ops.linear(x.half(), weight, bias.half(), backend="triton"))


@everywhere
@pytest.mark.parametrize("group_size", [None, 128])
def test_an_exact_rows_bits_are_the_same_in_every_batch_and_in_training(monkeypatch, device, dtype, group_size):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)
    weight = fp8_weight(40, 384, group_size, device)
    x = varied_input(20, 384, device, dtype)
    expected = ops.linear(x.clone().requires_grad_(), weight, backend="exact")
    for rows in (1, 3):
        assert torch.equal(ops.linear_parts(x[-rows:], weight, backend="exact"), expected[-rows:])


@on_gpu
@pytest.mark.parametrize("group_size", [None, 128])
def test_an_mlp_at_real_sizes(device, dtype, group_size):
    gate_up = fp8_weight(6144, 1024, group_size, device)
    down = fp8_weight(1024, 12288, group_size, device)

    def op(x, activations, backend):
        update = sum_parts(ops.linear_parts(activations, down, backend=backend), x)
        return ops.linear(x, gate_up, gated=True, backend=backend), update

    for rows in (7, 150, 2100):
        check_op(op, [varied_input(rows, width, device, dtype) for width in (1024, 12288)], grad=False)


def test_a_gpu_without_fp8_tensor_cores_gets_a_clear_error(monkeypatch):
    monkeypatch.setattr(fp8, "has_fp8_tensor_cores", lambda device: False)
    with pytest.raises(ValueError, match="cuda:0 has none"):
        fp8.expect_fp8_tensor_cores(torch.device("cuda:0"))
