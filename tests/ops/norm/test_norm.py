"""The norms' kernels against their twins, and the twins against torch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.rule import check_op, everywhere, on_gpu
from twinpass import ops
from twinpass.ops.norm import rms_norm_add

SHAPES = [(1, 48), (37, 100), (3, 5, 128), (3, 4096)]


@everywhere
@pytest.mark.parametrize("shape", SHAPES)
def test_rms_norm(device, dtype, shape):
    x = torch.randn(shape, device=device, dtype=dtype)
    weight = torch.randn(shape[-1], device=device, dtype=dtype)
    check_op(partial(ops.rms_norm, eps=0.1), [x, weight])


@everywhere
@pytest.mark.parametrize("shape", SHAPES)
def test_add_rms_norm(device, dtype, shape):
    x = torch.randn(shape, device=device, dtype=dtype)
    residual = torch.randn(shape, device=device, dtype=dtype)
    weight = torch.randn(shape[-1], device=device, dtype=dtype)
    check_op(partial(ops.add_rms_norm, eps=0.1), [x, residual, weight])


@everywhere
def test_a_frozen_weight_and_no_residual(device, dtype):
    x = torch.randn(37, 100, device=device, dtype=dtype)
    weight = torch.randn(100, device=device, dtype=dtype)
    check_op(partial(ops.add_rms_norm, residual=None, weight=weight, eps=0.1), [x])


@everywhere
def test_a_residual_in_parts(device, dtype):
    x = torch.randn(37, 100, device=device, dtype=dtype)
    parts = torch.randn(3, 37, 100, device=device, dtype=dtype)
    weight = torch.randn(100, device=device, dtype=dtype)
    check_op(partial(ops.add_rms_norm, eps=0.1), [x, parts, weight])


@everywhere
def test_strided_input_with_huge_channels(device, dtype):
    x = torch.randn(96, 7, device=device, dtype=dtype).T
    x[:, 3] *= 3000  # its square overflows fp16
    weight = torch.randn_like(x[0])
    check_op(partial(ops.rms_norm, eps=1e-6), [x, weight])


@everywhere
def test_no_rows(device, dtype):
    x = torch.empty(0, 8, device=device, dtype=dtype)
    weight = torch.ones(8, device=device, requires_grad=True)
    ops.rms_norm(x, weight, 1e-6, backend="triton").sum().backward()
    assert weight.grad.tolist() == [0] * 8


@on_gpu
def test_many_rows_and_a_row_alone_gives_the_same_bits(device, dtype):
    x = torch.randn(3000, 1024, device=device, dtype=dtype)
    residual = torch.randn(3000, 1024, device=device, dtype=dtype)
    weight = torch.randn(1024, device=device, dtype=dtype)
    check_op(partial(ops.add_rms_norm, eps=1e-6), [x, residual, weight])
    assert torch.equal(ops.rms_norm(x, weight, 1e-6)[777], ops.rms_norm(x[777], weight, 1e-6))


def test_twin_against_torch_and_finite_differences():
    x = torch.randn(3, 7, dtype=torch.float64, requires_grad=True)
    residual = torch.randn(3, 7, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(7, dtype=torch.float64, requires_grad=True)
    output, _ = ops.add_rms_norm(x, residual, weight, 0.1)
    torch.testing.assert_close(output, F.rms_norm(x + residual, (7,), weight, 0.1))
    assert torch.autograd.gradcheck(partial(ops.add_rms_norm, eps=0.1), (x, residual, weight))


@everywhere
@pytest.mark.parametrize("shape", [(37, 100), (3, 4096)])
def test_layer_norm(device, dtype, shape):
    x = torch.randn(shape, device=device, dtype=dtype) + 3
    residual = torch.randn(shape, device=device, dtype=dtype)
    weight = torch.randn(shape[-1], device=device, dtype=dtype)
    bias = torch.randn(shape[-1], device=device, dtype=dtype)
    check_op(partial(ops.add_layer_norm, eps=0.1), [x, residual, weight, bias])
    check_op(partial(ops.layer_norm, bias=None, eps=0.1), [x, weight])


@everywhere
def test_a_zero_centered_weight(device, dtype):
    x = torch.randn(37, 100, device=device, dtype=dtype)
    weight = torch.randn(100, device=device, dtype=dtype) / 100  # 16 bits would lose most of it in 1 + weight
    check_op(partial(ops.add_rms_norm, eps=0.1, zero_centered=True), [x, torch.randn_like(x), weight])
    for backend in ("torch", "triton"):
        normed = ops.rms_norm(x, weight, 0.1, zero_centered=True, backend=backend)
        assert torch.equal(normed, ops.rms_norm(x, 1 + weight.float(), 0.1, backend=backend))


@everywhere
@pytest.mark.parametrize(
    ("parts", "zero_centered", "grad"), [((), False, True), ((3,), True, True), ((3,), True, False)]
)
def test_a_norm_before_the_addition(device, dtype, parts, zero_centered, grad):
    x = torch.randn(37, 100, device=device, dtype=dtype)
    update = torch.randn(*parts, 37, 100, device=device, dtype=dtype)
    weight = torch.randn(100, device=device, dtype=dtype)
    check_op(partial(rms_norm_add, eps=0.1, zero_centered=zero_centered), [update, x, weight], grad)


def test_the_twin_of_a_norm_before_the_addition():
    x, update, weight = torch.randn(3, 100, dtype=torch.float64)
    expected = x + F.rms_norm(update, (100,), 1 + weight, 0.1)
    torch.testing.assert_close(rms_norm_add(update, x, weight, 0.1, zero_centered=True), expected)


@everywhere
def test_an_exact_transform_has_the_bits_of_training(device, dtype):
    x, residual = torch.randn(2, 9, 100, device=device, dtype=dtype)
    weight = torch.randn(100, device=device, dtype=dtype)
    transform = ops.ResidualTransform(ops.RowNorm(weight, 0.1, zero_centered=True), scale=0.22)
    run = partial(ops.add_rms_norm, weight=weight, eps=0.1, residual_transform=transform, backend="exact")
    assert all(map(torch.equal, run(x, residual), run(x, residual.clone().requires_grad_())))


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (ops.ResidualTransform(scale=torch.nan), "scale of a residual_transform must be a finite number"),
        (ops.ResidualTransform(ops.RowNorm(torch.ones(4), torch.ones(()))), "eps of a residual_transform"),
        (ops.ResidualTransform(ops.RowNorm(torch.ones(3), 0.1)), "the weight of the residual's norm must have shape"),
    ],
)
def test_bad_transforms(transform, cause):
    x = torch.ones(2, 4)
    with pytest.raises(ValueError, match=cause):
        ops.add_rms_norm(x, x, x[0], 0.1, residual_transform=transform)
