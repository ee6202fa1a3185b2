"""The kernel that dequantises a weight, and so the decoding of tiles, against the twin's bits."""

import pytest
import torch

from tests.support.random_codes import KINDS, Kind, random_weight
from tests.support.rule import each_device, everywhere
from twinpass import ops
from twinpass.ops.quantized import QuantizedWeight, kernels

# As (columns, group size): several groups in a tile, a short last group, whole rows, groups that split words or tiles.
LAYOUTS = [(256, 64), (200, 128), (200, 200), (200, 24), (288, 96)]


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@everywhere
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_element_has_the_twins_bits(device, dtype, kind):
    for columns, group_size in LAYOUTS:
        weight = random_weight(kind, (2, 5, columns), group_size, device, dtype)
        assert_same_bits(ops.dequantize(weight, backend="triton"), weight.dequantize())


@pytest.mark.interpreter
@pytest.mark.parametrize("kind", [Kind("int4"), Kind("int4", has_zeros=True), Kind("fp4", torch.uint8)], ids=str)
def test_pairs_of_bfloat16_have_the_twins_bits(kind):
    weight = random_weight(kind, (5, 256), 32, "cpu", torch.bfloat16)
    assert_same_bits(kernels.dequantize(weight, torch.bfloat16), weight.dequantize())


@each_device
def test_every_exponent_of_mxfp4_has_the_twins_bits(device):
    codes = torch.arange(32, dtype=torch.uint8, device=device).remainder(16).repeat(255, 1)
    exponents = torch.arange(255, dtype=torch.uint8, device=device)[:, None]
    weight = QuantizedWeight.from_codes("fp4", codes, exponents, group_size=32, dtype=torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float32):
        assert_same_bits(kernels.dequantize(weight, dtype), weight.dequantize(dtype))


@each_device
def test_an_input_order_is_undone(device):
    input_order = torch.stack([torch.randperm(96, dtype=torch.int32, device=device) for _ in range(2)])
    weight = random_weight(Kind("int4", has_zeros=True), (2, 5, 96), 32, device, torch.half, input_order=input_order)
    assert torch.equal(ops.dequantize(weight, backend="triton"), weight.dequantize())


@pytest.mark.gpu
@pytest.mark.slow
def test_experts_of_more_elements_than_int32_counts():
    expert = random_weight(Kind("int4"), (1, 4096, 4096), 128, "cuda", torch.bfloat16)
    floats = ops.dequantize(expert.map_rows(lambda tensor: tensor.repeat(129, 1, 1)))
    assert floats.numel() > 2**31
    assert torch.equal(floats[-1:], expert.dequantize())
