"""The projection kernels against their twins, and the batch invariance of the exact back end."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.rule import check_op, error, everywhere, on_gpu
from twinpass import ops
from twinpass.ops.norm.arguments import ResidualTransform, RowNorm


def operands(rows, weight_rows, in_features, has_bias, device, dtype):
    """Return a random x, weight and bias whose product has values of about one."""
    randn = partial(torch.randn, device=device, dtype=dtype)
    x = randn(rows, in_features)
    weight = randn(weight_rows, in_features) * in_features**-0.5
    bias = randn(weight_rows) if has_bias else None
    return x, weight, bias


def norm_linear_op(gated, as_parameter=False):
    """Return `norm_linear` in the form that `check_op` takes. A weight that is a parameter is read early."""

    def op(x, residual, norm_weight, weight, bias, backend):
        weight = nn.Parameter(weight, requires_grad=False) if as_parameter else weight
        return ops.norm_linear(x, residual, norm_weight, 0.1, weight, bias, gated=gated, backend=backend)

    return op


@everywhere
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("rows", "weight_rows", "in_features", "has_bias"),
    [
        (1, 74, 100, True),
        (1, 64, 256, False),
        (3, 74, 104, True),
        (33, 96, 512, False),
        (5, 32, 50, True),
        (300, 32, 48, False),
    ],
)
def test_linear(device, dtype, gated, rows, weight_rows, in_features, has_bias):
    tensors = operands(rows, weight_rows, in_features, has_bias, device, dtype)
    check_op(partial(ops.linear, gated=gated), tensors, grad=False)


@everywhere
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("rows", "gated", "has_residual"),
    [(1, False, False), (1, True, True), (1, False, True), (9, True, True), (9, False, False)],
)
def test_norm_linear(device, dtype, grad, rows, gated, has_residual):
    x, weight, bias = operands(rows, 150, 72, has_bias=True, device=device, dtype=dtype)
    residual = torch.randn_like(x) if has_residual else None
    norm_weight = torch.randn_like(x[0])
    tensors = [x, residual, norm_weight, weight, bias]
    check_op(norm_linear_op(gated, as_parameter=not grad), tensors, grad)


@pytest.mark.parametrize("rows", [0, 1, 37])
def test_the_twin_on_onednn_with_strided_operands(rows, monkeypatch):
    monkeypatch.setattr(ops.matmul.reference, "ONEDNN_ROWS", range(1, 64))
    x = torch.randn(300, rows).T
    weight = torch.randn(300, 500).T
    bias = torch.randn(1000)[::2]
    with torch.no_grad():
        torch.testing.assert_close(ops.linear(x, weight, bias), x @ weight.T + bias, atol=1e-4, rtol=0)


def add_projection(x, weight, bias, stream, norm_weight, backend):
    """Add a projection to the residual stream and normalise the sum, as a decoder layer does."""
    update = ops.linear_parts(x, weight, bias, backend=backend)
    return ops.add_rms_norm(stream, update, norm_weight, 0.1, backend=backend)


@everywhere
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_parts_go_into_the_next_norm(device, dtype, rows):
    x, weight, bias = operands(rows, 72, 2056, has_bias=True, device=device, dtype=dtype)
    assert (ops.linear_parts(x, weight, backend="triton").ndim == 3) == (rows > 1 and dtype != torch.float32)
    check_op(add_projection, [x, weight, bias, x[:, :72], torch.randn_like(bias)], grad=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("weight_rows", "in_features", "gated"),
    [
        (4096, 1024, False),
        (1024, 3072, False),
        (6144, 1024, True),
        (151936, 1024, False),
        (24576, 4096, True),
        (4096, 12288, False),
    ],
)
def test_real_shapes(dtype, weight_rows, in_features, gated):
    x, weight, _ = operands(256, weight_rows, in_features, has_bias=False, device="cuda", dtype=dtype)
    for rows in (1, 2, 17, 64, 100, 256):
        tensors = [x[:rows], torch.randn_like(x[:rows]), torch.randn_like(x[0]), weight, None]
        check_op(norm_linear_op(gated, as_parameter=True), tensors, grad=False)
        if weight_rows <= 4096:
            stream = x.new_empty(rows, weight_rows).normal_()
            check_op(add_projection, [x[:rows], weight, None, stream, torch.randn_like(stream[0])], grad=False)


@pytest.mark.gpu
def test_a_long_prompt_with_swiglu_fused():
    tensors = operands(2100, 6144, 1024, has_bias=False, device="cuda", dtype=torch.bfloat16)
    check_op(partial(ops.linear, gated=True), tensors, grad=False)


@on_gpu
def test_a_weight_made_by_the_kernel_before(device, dtype):
    x, gate, _ = operands(1, 8192, 4096, has_bias=False, device=device, dtype=dtype)
    expected = ops.linear(x, ops.swiglu(gate, gate).clone())
    for _ in range(20):
        torch.full_like(gate, torch.nan)  # This dirties the memory that the next result takes.
        assert torch.equal(ops.linear(x, ops.swiglu(gate, gate)), expected)


@everywhere
@pytest.mark.parametrize(("rows", "gated", "grad"), [(1, True, False), (300, True, False), (300, False, True)])
def test_the_exact_back_end(device, dtype, rows, gated, grad):
    def op(*tensors, backend):
        return ops.linear(*tensors, gated=gated, backend="exact" if backend == "triton" else backend)

    tensors = [torch.randn(shape, device=device, dtype=dtype) for shape in ((rows, 72), (140, 72), (140,))]
    check_op(op, tensors, grad)


@everywhere
@pytest.mark.parametrize("gated", [False, True])
def test_the_exact_back_end_with_descriptors_and_ragged_tiles(device, dtype, gated):
    def op(*tensors, backend):
        return ops.linear(*tensors, gated=gated, backend="exact" if backend == "triton" else backend)

    check_op(op, operands(300, 272, 136, has_bias=True, device=device, dtype=dtype), grad=False)


@on_gpu
@pytest.mark.parametrize(
    ("weight_rows", "in_features", "gated"),
    [(4096, 4096, False), (6144, 1024, True), (1024, 3072, False), (16, 1000, False)],
)
def test_an_exact_row_has_the_same_bits_in_any_batch(device, dtype, weight_rows, in_features, gated):
    x = torch.randn(9000, in_features, device=device, dtype=dtype) / 4
    weight = torch.randn(weight_rows, in_features, device=device, dtype=dtype) / 4
    bias = None if weight_rows == 4096 else torch.randn_like(weight[:, 0])
    whole = ops.linear(x, weight, bias, gated=gated, backend="exact")
    assert error(whole, ops.linear(x, weight, bias, gated=gated, backend="torch")) < 0.01
    for rows in (1, 7, 64, 200, 700):
        assert torch.equal(ops.linear(x[-rows:], weight, bias, gated=gated, backend="exact"), whole[-rows:]), rows
    assert torch.equal(ops.linear(x.requires_grad_(), weight, bias, gated=gated, backend="exact"), whole)


@everywhere
@pytest.mark.parametrize(
    ("rows", "weight_rows", "kernels"),
    [(1, 140, "triton"), (9, 140, "triton"), (300, 140, "exact"), (300, 272, "exact")],
)
def test_a_zero_centered_norm_and_a_gelu_gate_on_every_route(device, dtype, rows, weight_rows, kernels):
    def op(x, norm_weight, weight, backend):
        options = {"gated": True, "activation": "gelu_tanh", "zero_centered": True}
        return ops.norm_linear(x, x, norm_weight, 0.1, weight, **options, backend=backend.replace("triton", kernels))[0]

    x, weight, _ = operands(rows, weight_rows, 72, has_bias=False, device=device, dtype=dtype)
    tensors = [x, torch.randn_like(x[0]), weight]
    check_op(op, tensors, grad=False)
    x, norm_weight, weight = (tensor.double() for tensor in tensors)
    gate, up = F.linear(F.rms_norm(2 * x, (72,), 1 + norm_weight, 0.1), weight).chunk(2, 1)
    torch.testing.assert_close(op(x, norm_weight, weight, "torch"), F.gelu(gate, approximate="tanh") * up)


@pytest.mark.gpu
def test_a_gelu_gate_has_the_same_bits_in_any_batch_and_in_training():
    x, weight, _ = operands(2000, 20480, 2560, has_bias=False, device="cuda", dtype=torch.bfloat16)  # Gemma 3 4B's
    project = partial(ops.linear, weight=weight, gated=True, activation="gelu_tanh")
    whole = project(x, backend="exact")
    assert error(whole, project(x, backend="torch")) < 0.01
    for rows in (1, 150):
        assert torch.equal(project(x[-rows:], backend="exact"), whole[-rows:]), rows
    assert torch.equal(project(x.requires_grad_(), backend="exact"), whole)


@everywhere
@pytest.mark.parametrize(
    ("rows", "parts", "has_norm", "scale", "grad"),
    [(1, (), True, 1, False), (1, (), False, 0.3, False), (9, (2,), True, 0.3, False), (9, (), True, 0.3, True)],
)
def test_a_transformed_residual(device, dtype, rows, parts, has_norm, scale, grad):
    def op(x, residual, residual_weight, norm_weight, weight, backend):
        transform = ResidualTransform(RowNorm(residual_weight, 0.2, zero_centered=True) if has_norm else None, scale)
        return ops.norm_linear(x, residual, norm_weight, 0.1, weight, residual_transform=transform, backend=backend)

    x, weight, _ = operands(rows, 140, 72, has_bias=False, device=device, dtype=dtype)
    residual = 3 * torch.randn(*parts, rows, 72, device=device, dtype=dtype)
    tensors = [x, residual, torch.randn_like(x[0]), torch.randn_like(x[0]), weight]
    check_op(op, tensors, grad)
    x, residual, residual_weight, *_ = tensors = [tensor.double() for tensor in tensors]
    residual = residual.view(-1, rows, 72).sum(0)
    if has_norm:
        residual = F.rms_norm(residual, (72,), 1 + residual_weight, 0.2)
    torch.testing.assert_close(op(*tensors, "torch")[1], x + scale * residual)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [1152, 2560, 5376])  # Gemma 3's, at which a program takes more rows of the weight
def test_one_row_after_two_norms_and_through_a_head(hidden):
    def op(x, residual, norm_weight, gate_up, backend):
        transform = ResidualTransform(RowNorm(norm_weight, 1e-6, zero_centered=True))
        options = {"gated": True, "activation": "gelu_tanh", "zero_centered": True, "residual_transform": transform}
        return ops.norm_linear(x, residual, norm_weight, 1e-6, gate_up, **options, backend=backend)

    x, head, _ = operands(1, 65_538, hidden, has_bias=False, device="cuda", dtype=torch.bfloat16)
    check_op(op, [x, torch.randn_like(x), torch.randn_like(x[0]) / 4, head[:2054]], grad=False)
    check_op(ops.linear, [x, head], grad=False)
