import pytest
import torch

from tests.support.rule import check_op, everywhere
from twinpass import ops


@everywhere
@pytest.mark.parametrize("shape", [(1, 80), (5, 1031), (2, 3, 3072)])
def test_swiglu(device, dtype, shape):
    check_op(ops.swiglu, [3 * torch.randn(shape, device=device, dtype=dtype) for _ in range(2)])


@everywhere
def test_halves_of_one_tensor_with_extreme_gates(device, dtype):
    both = torch.randn(4, 2 * 72, device=device, dtype=dtype)
    both[0, :2] = torch.tensor([-200, 200])
    check_op(lambda x, backend: ops.swiglu(*x.chunk(2, 1), backend=backend), [both])


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    both = torch.randn(70_000, 2 * 16384, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(ops.swiglu(*both.chunk(2, 1))[-2:], ops.swiglu(*both[-2:].clone().chunk(2, 1)))


def test_twin_against_finite_differences():
    inputs = [torch.randn(3, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(ops.swiglu, inputs)


@everywhere
def test_squared_relu(device, dtype):
    check_op(ops.squared_relu, [torch.randn(100, 37, device=device, dtype=dtype).T])
    assert ops.squared_relu(torch.full((3,), torch.nan, device=device, dtype=dtype), backend="triton").isnan().all()
