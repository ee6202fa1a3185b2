"""Rounding an input to FP8: the twin against an oracle and the definition, and the kernels against the twin."""

import pytest
import torch

from tests.support.fp8 import skip_without_fp8, varied_input
from tests.support.rule import check_op, everywhere
from twinpass import ops
from twinpass.ops.fp8 import kernels_rounding, reference


def assert_same_bits(rounded, expected):
    assert torch.equal(rounded.codes.view(torch.uint8), expected.codes.view(torch.uint8))
    assert torch.equal(rounded.scales, expected.scales)


def test_each_value_goes_to_the_nearest_code():
    x = torch.randn(6, 300) * torch.randn(6, 300).mul(2).exp()
    levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().nan_to_num(0)
    rounded = reference.round_to_fp8(x, 128)
    for group, result in zip(x.double().split(128, 1), rounded.split(128, 1), strict=True):
        scale = group.abs().amax(1, keepdim=True) / 448
        nearest = levels[((group / scale)[..., None] - levels).abs().argmin(-1)]
        torch.testing.assert_close(result.double(), nearest * scale, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("strategy", "group_size"), [("token", None), ("group", 128)])
def test_the_twin_rounds_as_compressed_tensors_does(strategy, group_size):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    x = varied_input(6, 256, "cpu", torch.float32)[None]
    scheme = quantization.QuantizationArgs(type="float", strategy=strategy, group_size=group_size, dynamic=True)
    scale, zero_point = compute_dynamic_scales_and_zp(x, scheme, torch.nn.Identity())
    expected = fake_quantize(x, scale, zero_point, scheme)
    torch.testing.assert_close(reference.round_to_fp8(x, group_size or 256), expected, rtol=1e-6, atol=0)


def test_float64_gets_the_codes_of_the_models_dtype():
    x = varied_input(64, 512, "cpu", torch.bfloat16)  # Many of these lie exactly between two codes.
    assert_same_bits(reference.round_rows(x.double(), 128), reference.round_rows(x, 128))


@everywhere
@pytest.mark.parametrize(("features", "group_size"), [(300, 300), (300, 128), (200, 40)])
def test_the_kernel_has_the_twins_bits(device, dtype, features, group_size):
    skip_without_fp8(device)
    x = (torch.randn(19, features) * torch.randn(19, features).mul(3).exp()).clamp(-6e4, 6e4)
    x[0] = 0
    x[1] = torch.finfo(dtype).max * torch.rand(features)
    x[2] = torch.finfo(dtype).tiny * torch.randn(features)
    x[3] = torch.arange(features) % 29 * 16  # With a scale of 1, every other one lies between two codes.
    x = x.to(device, dtype)
    expected = reference.round_rows(x, group_size)
    assert expected.codes.float().isfinite().all()
    assert_same_bits(kernels_rounding.round_rows(x, group_size), expected)
    assert_same_bits(kernels_rounding.round_rows(x, group_size, by_group=True), expected)


@everywhere
@pytest.mark.parametrize(("group_size", "parts"), [(200, 0), (64, 2)])
def test_the_norm_rounds_what_it_would_have_returned(device, dtype, group_size, parts):
    skip_without_fp8(device)
    x = varied_input(3, 200, device, dtype)
    residual = torch.randn(parts, 3, 200, device=device) if parts else varied_input(3, 200, device, dtype)
    gain = varied_input(1, 200, device, dtype)[0]

    def op(x, residual, gain, backend):
        transform = ops.ResidualTransform(ops.RowNorm(gain, 1e-5, zero_centered=False), 0.5) if parts else None
        if backend == "torch":
            return ops.add_rms_norm(
                x, residual, gain, 1e-6, zero_centered=bool(parts), residual_transform=transform, backend=backend
            )
        norm = ops.RowNorm(gain, 1e-6, zero_centered=bool(parts))
        rounded, normed, total = kernels_rounding.norm_and_round(
            x, residual, norm, transform, group_size, keep_normed=True
        )
        assert_same_bits(rounded, reference.round_rows(normed, group_size))
        return normed, total

    check_op(op, [x, residual, gain], grad=False)
