"""The kernels that decode a weight inside its product, against float64 and against the exact back end's bits."""

from functools import partial

import pytest
import torch
from triton.runtime import interpreter

from tests.support.interpreter import dot_in_order
from tests.support.random_codes import KINDS, Kind, random_weight
from tests.support.rule import check_op, each_device, error, everywhere
from twinpass import ops
from twinpass.ops.matmul.sizes import FewRowsTiles
from twinpass.ops.norm.arguments import ResidualTransform, RowNorm
from twinpass.ops.quantized import kernels_few_rows, kernels_one_row, products
from twinpass.ops.quantized.sizes import OneRowTiles

INT4 = Kind("int4")
AWQ = Kind("int4", has_zeros=True)
FP8 = Kind("fp8", torch.float32)


def check_linear(weight, rows, gated=False):
    """Assert the error rule for a projection with a bias."""
    randn = partial(torch.randn, device=weight.device, dtype=weight.dtype)

    def op(x, bias, backend):
        return ops.linear(x, weight, bias, gated=gated, backend=backend)

    check_op(op, [randn(rows, weight.in_features), randn(len(weight))], grad=False)


@everywhere
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_one_row(device, dtype, kind):
    weight = random_weight(kind, (14, 336), 64, device, dtype)
    assert products.suits_one_row(weight)
    check_linear(weight, rows=1)


@each_device
@pytest.mark.parametrize("gated", [False, True])
def test_one_row_in_several_steps_and_pieces(device, gated):
    weight = random_weight(AWQ, (22, 2100), 2100, device, torch.half)
    tiles = OneRowTiles(block_n=4, block_k=1024, warps=1, steps=4, prefetch_steps=2)

    def op(x, bias, backend):
        if backend == "triton":
            return kernels_one_row.one_row(x, weight, bias, gated, tiles)[0]
        return ops.linear(x, weight, bias, gated=gated, backend=backend)

    check_op(op, [torch.randn(shape, device=device).half() for shape in ((1, 2100), 22)], grad=False)


@everywhere
@pytest.mark.parametrize("rows", [1, 3])
def test_norms_meet_each_feature_once_whatever_the_input_order(device, dtype, rows):
    input_order = torch.cat([torch.randperm(120), torch.arange(40)]).to(device, torch.int32)
    weight = random_weight(AWQ, (12, 160), 32, device, dtype, in_features=120, input_order=input_order)

    def op(x, residual, norm_weight, backend):
        transform = ResidualTransform(RowNorm(norm_weight, 0.1, zero_centered=True), scale=0.5)
        return ops.norm_linear(
            x, residual, norm_weight, 0.1, weight,
            gated=True, activation="gelu_tanh", zero_centered=True, residual_transform=transform, backend=backend,
        )  # fmt: skip

    shapes = ((rows, 120), (rows, 120), 120)
    check_op(op, [torch.randn(shape, device=device, dtype=dtype) for shape in shapes], grad=False)


@everywhere
@pytest.mark.parametrize("group_size", [128, 336])
def test_one_row_rounds_its_input_as_the_twin_does(device, dtype, group_size):
    weight = random_weight(FP8, (14, 336), group_size, device, dtype, rounds_input=True)
    assert products.suits_one_row(weight)
    check_linear(weight, rows=1)


@each_device
@pytest.mark.parametrize("magnitude", [1e-6, 1.0, 30.0])
def test_one_row_is_precise_beside_an_outlier(device, magnitude):
    weight = random_weight(INT4, (32, 1024), 128, device, torch.half)
    x = torch.randn(1, 1024, device=device) * magnitude
    x[0, 5] = 2000 * magnitude
    check_op(lambda x, backend: ops.linear(x, weight, backend=backend), [x.half()], grad=False)


@each_device
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.0])
def test_one_row_of_no_ordinary_numbers(device, value):
    weight = random_weight(INT4, (8, 128), 64, device, torch.half)
    x = torch.zeros(1, 128, device=device, dtype=torch.half)
    x[0, 70] = value
    y = ops.linear(x, weight, backend="triton")
    assert (y == 0).all() if value == 0 else y.isnan().all()


@each_device
@pytest.mark.parametrize(("kind", "columns", "group_size"), [(INT4, 200, 24), (Kind("int8"), 200, 200)], ids=str)
def test_one_row_of_a_weight_without_whole_runs(device, kind, columns, group_size):
    weight = random_weight(kind, (14, columns), group_size, device, torch.half)
    assert not products.suits_one_row(weight)
    check_linear(weight, rows=1)


@everywhere
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_few_rows(device, dtype, kind):
    check_linear(random_weight(kind, (74, 200), 64, device, dtype), rows=5, gated=kind.has_zeros)


@each_device
def test_split_k_parts_sum_to_the_product(device):
    weight = random_weight(AWQ, (70, 648), 96, device, torch.half)
    x, bias = (torch.randn(shape, device=device).half() for shape in ((19, 648), 70))
    tiles = FewRowsTiles(block_m=16, block_n=64, block_k=128, warps=4, stages=3, prefetch_k=256, split_k=4)
    parts = kernels_few_rows.few_rows(x, weight, bias, False, tiles)
    assert parts.shape == (3, 19, 70)
    assert error(parts.sum(0), x.double() @ weight.dequantize().double().T + bias) < 1e-5


@pytest.fixture
def _sums_in_order(monkeypatch):
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_in_order)


@each_device
@pytest.mark.usefixtures("_sums_in_order")
@pytest.mark.parametrize("kind", [AWQ, Kind("nf4", torch.float32), FP8], ids=str)
def test_exact_rows_have_the_bits_of_the_dequantised_weights_product(device, kind):
    weight = random_weight(kind, (24, 328), 64, device, torch.half)
    x, bias = (torch.randn(shape, device=device).half() for shape in ((600, 328), 24))
    expected = ops.linear(x, weight.dequantize(), bias, gated=True, backend="exact")
    for rows in (1, 20, 600):
        assert torch.equal(ops.linear(x[-rows:], weight, bias, gated=True, backend="exact"), expected[-rows:]), rows


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "group_size", "dtype"),
    [
        (INT4, 128, torch.bfloat16),
        (AWQ, 128, torch.half),
        (Kind("nf4"), 64, torch.bfloat16),
        (FP8, 4096, torch.bfloat16),
    ],
    ids=str,
)
def test_every_batch_of_a_real_shape_has_the_same_bits(kind, group_size, dtype):
    weight = random_weight(kind, (6144, 4096), group_size, "cuda", dtype)
    x = torch.randn(1024, 4096, device="cuda", dtype=dtype)
    expected = ops.linear(x, weight.dequantize(), backend="exact")
    for rows in (1, 50, 150, 1024):
        assert torch.equal(ops.linear_parts(x[-rows:], weight, backend="exact"), expected[-rows:]), rows


@each_device
def test_no_rows(device):
    weight = random_weight(INT4, (16, 128), 64, device, torch.half)
    assert ops.linear(torch.empty(0, 128, device=device, dtype=torch.half), weight, backend="triton").shape == (0, 16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "group_size"), [(Kind("nf4", torch.float32), 8), (Kind("int8", torch.float32, True), 32)]
)
def test_the_largest_tiles_of_a_ragged_weight_fit_the_chip(kind, group_size):
    check_linear(random_weight(kind, (17000, 208), group_size, "cuda", torch.bfloat16), rows=120)


@pytest.mark.gpu
def test_a_prompt_by_a_wide_weight_has_the_bits_of_one_row():
    weight = random_weight(INT4, (17408, 1024), 128, "cuda", torch.bfloat16)
    x = torch.randn(2000, 1024, device="cuda", dtype=torch.bfloat16)
    expected = ops.linear(x, weight.dequantize(), gated=True, backend="exact")
    for rows in (1, 2000):
        assert torch.equal(ops.linear(x[-rows:], weight, gated=True, backend="exact"), expected[-rows:]), rows
