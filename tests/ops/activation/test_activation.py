"""The activations' kernels against their twins, and the twins against finite differences."""

import pytest
import torch

from tests.support.rule import check_op, everywhere
from twinpass import ops


@everywhere
@pytest.mark.parametrize("shape", [(1, 80), (5, 1031), (2, 3, 3072)])  # part of a tile, a ragged one, whole ones
def test_swiglu(device, dtype, shape):
    gate = 3 * torch.randn(shape, device=device, dtype=dtype)
    up = 3 * torch.randn(shape, device=device, dtype=dtype)
    check_op(ops.swiglu, [gate, up])


@everywhere
def test_halves_of_one_tensor_with_extreme_gates(device, dtype):
    gate_up = torch.randn(4, 2 * 72, device=device, dtype=dtype)
    gate_up[0, :2] = torch.tensor([-200, 200])  # exp(200) overflows fp32
    check_op(lambda x, backend: ops.swiglu(*x.chunk(2, 1), backend=backend), [gate_up])


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    gate_up = torch.randn(70_000, 2 * 16384, device="cuda", dtype=torch.bfloat16)
    last_rows = gate_up[-2:].clone()
    assert torch.equal(ops.swiglu(*gate_up.chunk(2, 1))[-2:], ops.swiglu(*last_rows.chunk(2, 1)))


def test_twin_against_finite_differences():
    gate = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    up = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(ops.swiglu, [gate, up])


@everywhere
def test_squared_relu(device, dtype):
    transposed = torch.randn(100, 37, device=device, dtype=dtype).T
    check_op(ops.squared_relu, [transposed])
    nans = torch.full((3,), torch.nan, device=device, dtype=dtype)
    assert ops.squared_relu(nans, backend="triton").isnan().all()
