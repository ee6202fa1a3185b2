import pytest
import torch
from torch import nn

from tests.support.rule import check_op, error, everywhere, on_gpu
from twinpass import ops


def operands(rows, outputs, width, bias, device, dtype):
    new = lambda *shape: torch.randn(shape, device=device, dtype=dtype)  # noqa: E731
    return new(rows, width), new(outputs, width) * width**-0.5, new(outputs) if bias else None


def fused(gated, parameter=False):
    def op(x, residual, scale, weight, bias, backend):
        weight = nn.Parameter(weight, requires_grad=False) if parameter else weight
        return ops.norm_linear(x, residual, scale, 0.1, weight, bias, gated=gated, backend=backend)

    return op


@everywhere
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("rows", "outputs", "width", "bias"),
    [
        (1, 74, 100, True),
        (1, 64, 256, False),
        (3, 74, 104, True),
        (33, 96, 512, False),
        (5, 32, 50, True),
        (300, 32, 48, False),
    ],
)
def test_linear(device, dtype, gated, rows, outputs, width, bias):
    tensors = operands(rows, outputs, width, bias, device, dtype)
    check_op(lambda *t, backend: ops.linear(*t, gated=gated, backend=backend), tensors, grad=False)


@everywhere
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("rows", "gated", "residual"),
    [(1, False, False), (1, True, True), (1, False, True), (9, True, True), (9, False, False)],
)
def test_norm_linear(device, dtype, grad, rows, gated, residual):
    x, weight, bias = operands(rows, 150, 72, True, device, dtype)
    tensors = [x, torch.randn_like(x) if residual else None, torch.randn_like(x[0]), weight, bias]
    check_op(fused(gated, parameter=not grad), tensors, grad)


@pytest.mark.parametrize("rows", [0, 1, 37])
def test_the_twin_on_onednn_with_strided_operands(rows, monkeypatch):
    monkeypatch.setattr(ops.matmul.reference, "ONEDNN_ROWS", range(1, 64))
    x, weight, bias = torch.randn(300, rows).T, torch.randn(300, 500).T, torch.randn(1000)[::2]
    with torch.no_grad():
        torch.testing.assert_close(ops.linear(x, weight, bias), x @ weight.T + bias, atol=1e-4, rtol=0)


def add_projection(x, weight, bias, stream, scale, backend):
    return ops.add_rms_norm(stream, ops.linear_parts(x, weight, bias, backend=backend), scale, 0.1, backend=backend)


@everywhere
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_parts_go_into_the_next_norm(device, dtype, rows):
    x, weight, bias = operands(rows, 72, 2056, True, device, dtype)
    assert (ops.linear_parts(x, weight, backend="triton").ndim == 3) == (rows > 1 and dtype != torch.float32)
    check_op(add_projection, [x, weight, bias, x[:, :72], torch.randn_like(bias)], grad=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("outputs", "width", "gated"),
    [
        (4096, 1024, False),
        (1024, 3072, False),
        (6144, 1024, True),
        (151936, 1024, False),
        (24576, 4096, True),
        (4096, 12288, False),
    ],
)
def test_real_shapes(dtype, outputs, width, gated):
    x, weight, _ = operands(256, outputs, width, False, "cuda", dtype)
    for rows in (1, 2, 17, 64, 100, 256):
        tensors = [x[:rows], torch.randn_like(x[:rows]), torch.randn_like(x[0]), weight, None]
        check_op(fused(gated, parameter=True), tensors, grad=False)
        if outputs <= 4096:
            stream = x.new_empty(rows, outputs).normal_()
            check_op(add_projection, [x[:rows], weight, None, stream, torch.randn_like(stream[0])], grad=False)


@on_gpu
def test_a_weight_made_by_the_kernel_before(device, dtype):
    x, gate, _ = operands(1, 8192, 4096, False, device, dtype)
    expected = ops.linear(x, ops.swiglu(gate, gate).clone())
    for _ in range(20):
        torch.full_like(gate, torch.nan)  # dirties the memory that the next result takes
        assert torch.equal(ops.linear(x, ops.swiglu(gate, gate)), expected)


@everywhere
@pytest.mark.parametrize(("rows", "gated", "grad"), [(1, True, False), (300, True, False), (300, False, True)])
def test_the_exact_back_end(device, dtype, rows, gated, grad):
    def op(*tensors, backend):
        return ops.linear(*tensors, gated=gated, backend="exact" if backend == "triton" else backend)

    check_op(op, [torch.randn(shape, device=device, dtype=dtype) for shape in ((rows, 72), (140, 72), (140,))], grad)


@on_gpu
@pytest.mark.parametrize(("outputs", "width", "gated"), [(6144, 1024, True), (1024, 3072, False), (16, 1000, False)])
def test_an_exact_row_has_the_same_bits_in_any_batch(device, dtype, outputs, width, gated):
    x, weight = (torch.randn(rows, width, device=device, dtype=dtype) / 4 for rows in (9000, outputs))
    whole = ops.linear(x, weight, gated=gated, backend="exact")
    assert error(whole, ops.linear(x, weight, gated=gated, backend="torch")) < 0.01
    for rows in (1, 7, 64, 200, 700):
        assert torch.equal(ops.linear(x[-rows:], weight, gated=gated, backend="exact"), whole[-rows:]), rows
    assert torch.equal(ops.linear(x.requires_grad_(), weight, gated=gated, backend="exact"), whole)
