"""The activations' kernels against their twins, and the twins against finite differences."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.rule import check_op, each_device, everywhere
from twinpass import ops
from twinpass.ops.activation import gated_activation, soft_cap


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


@everywhere
def test_a_gelu_gate(device, dtype):
    gate = 3 * torch.randn(5, 1031, device=device, dtype=dtype)
    up = torch.randn(5, 1031, device=device, dtype=dtype)
    geglu = partial(gated_activation, activation="gelu_tanh")
    check_op(geglu, [gate, up])
    assert torch.equal(
        geglu(gate.double(), up.double(), backend="torch"), F.gelu(gate.double(), approximate="tanh") * up
    )
    gate[0, :4] = torch.tensor([-60_000, -200, 200, 60_000])  # Their cubes overflow exp, and fp16.
    check_op(geglu, [gate / 8, up / 8])


@everywhere
def test_soft_cap(device, dtype):
    check_op(partial(soft_cap, cap=3), [4 * torch.randn(1031, 3, device=device, dtype=dtype).T])


@each_device
def test_the_soft_cap_is_precise_at_every_magnitude(device):
    magnitudes = torch.logspace(-20, 20, 4001, device=device)
    x = torch.cat([magnitudes, -magnitudes, magnitudes.new_tensor([0, torch.inf, -torch.inf, torch.nan])])
    expected = 30 * (x.double() / 30).tanh()
    torch.testing.assert_close(soft_cap(x, 30, backend="triton").double(), expected, rtol=1e-6, atol=0, equal_nan=True)


def test_bad_arguments():
    x = torch.ones(2, 2)
    with pytest.raises(ValueError, match="activation must be one of silu, gelu_tanh, not 'gelu'"):
        ops.linear(x, x, gated=True, activation="gelu")
    with pytest.raises(ValueError, match="a soft cap must be a positive finite number, not 0"):
        soft_cap(x, 0)
    with pytest.raises(ValueError, match=r"x must be floats, not torch\.int64"):
        soft_cap(x.long(), 3)
