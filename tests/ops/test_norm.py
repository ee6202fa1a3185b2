import pytest
import torch
import torch.nn.functional as F

from tests.support.rule import check_op, everywhere, on_gpu
from twinpass import ops

SHAPES = [(1, 48), (37, 100), (3, 5, 128), (3, 4096)]


@everywhere
@pytest.mark.parametrize("shape", SHAPES)
def test_rms_norm(device, dtype, shape):
    x, weight = (torch.randn(s, device=device, dtype=dtype) for s in (shape, shape[-1]))
    check_op(lambda x, w, backend: ops.rms_norm(x, w, 0.1, backend=backend), [x, weight])


@everywhere
@pytest.mark.parametrize("shape", SHAPES)
def test_add_rms_norm(device, dtype, shape):
    x, residual, weight = (torch.randn(s, device=device, dtype=dtype) for s in (shape, shape, shape[-1]))
    check_op(lambda x, r, w, backend: ops.add_rms_norm(x, r, w, 0.1, backend=backend), [x, residual, weight])


@everywhere
def test_a_residual_in_parts(device, dtype):
    x, parts, weight = (torch.randn(s, device=device, dtype=dtype) for s in ((37, 100), (3, 37, 100), 100))
    check_op(lambda x, r, w, backend: ops.add_rms_norm(x, r, w, 0.1, backend=backend), [x, parts, weight])


@everywhere
def test_strided_input_with_huge_channels(device, dtype):
    x = torch.randn(96, 7, device=device, dtype=dtype).T
    x[:, 3] *= 3000  # its square overflows fp16
    check_op(lambda x, w, backend: ops.rms_norm(x, w, 1e-6, backend=backend), [x, torch.randn_like(x[0])])


@everywhere
def test_no_rows(device, dtype):
    x, weight = torch.empty(0, 8, device=device, dtype=dtype), torch.ones(8, device=device, requires_grad=True)
    ops.rms_norm(x, weight, 1e-6, backend="triton").sum().backward()
    assert weight.grad.tolist() == [0] * 8


@on_gpu
def test_many_rows_and_a_row_alone_gives_the_same_bits(device, dtype):
    x, residual, weight = (torch.randn(s, device=device, dtype=dtype) for s in ((3000, 1024), (3000, 1024), 1024))
    check_op(lambda x, r, w, backend: ops.add_rms_norm(x, r, w, 1e-6, backend=backend), [x, residual, weight])
    assert torch.equal(ops.rms_norm(x, weight, 1e-6)[777], ops.rms_norm(x[777], weight, 1e-6))


def test_twin_against_torch_and_finite_differences():
    x, residual, weight = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((3, 7), (3, 7), 7))
    torch.testing.assert_close(
        ops.add_rms_norm(x, residual, weight, 0.1)[0], F.rms_norm(x + residual, (7,), weight, 0.1)
    )
    assert torch.autograd.gradcheck(lambda *inputs: ops.add_rms_norm(*inputs, 0.1), (x, residual, weight))


@everywhere
@pytest.mark.parametrize("shape", SHAPES[1::2])
def test_layer_norm(device, dtype, shape):
    x, residual, *vectors = (torch.randn(s, device=device, dtype=dtype) for s in (shape, shape, shape[-1], shape[-1]))
    check_op(lambda *x, backend: ops.add_layer_norm(*x, 0.1, backend=backend), [x + 3, residual, *vectors])
    check_op(lambda x, w, backend: ops.layer_norm(x, w, None, 0.1, backend=backend), [x + 3, vectors[0]])
