"""Rounding floats to each format."""

import pytest
import torch

from twinpass.ops.quantized import quantize, quantizers
from twinpass.ops.quantized.formats import FORMATS
from twinpass.ops.quantized.quantizers import round_to_format

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@each_dtype
@pytest.mark.parametrize("shape", [(64, 128), (5, 48), (7, 33), (1, 1), (700, 400)])
def test_nf4_has_the_codes_and_scales_of_bitsandbytes(shape, dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(shape).to(dtype)
    weight[1:3] = 0
    pairs, state = functional.quantize_4bit(weight, quant_type="nf4")
    ours = quantize(weight, "nf4")
    codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten()[: weight.numel()]
    assert torch.equal(ours.unpacked_codes().flatten(), codes)
    scale_of_element = ours.scales.flatten().repeat_interleave(ours.group_size)
    assert torch.equal(scale_of_element.float(), state.absmax.repeat_interleave(64)[: weight.numel()])
    assert ours.scales.dtype == dtype


@pytest.mark.parametrize(("columns", "group_size"), [(256, 128), (576, 64), (96, 32), (200, 128), (48, 48)])
def test_int4_takes_the_largest_group_that_divides_a_row(columns, group_size):
    weight = quantize(torch.randn(3, columns).bfloat16(), "int4")
    assert (weight.group_size, weight.scales.dtype, weight.zeros) == (group_size, torch.bfloat16, None)


@each_dtype
@pytest.mark.parametrize(
    ("format", "worst_error"), [("fp8", 1 / 27), ("int8", 1 / 250), ("int4", 1 / 14.8), ("nf4", 0.153), ("fp4", 1 / 4)]
)
def test_no_element_is_further_than_half_a_step(format, worst_error, dtype):
    """`worst_error` is half the format's widest step, as a share of the group's largest magnitude."""
    floats = (torch.randn(2, 40, 128) * torch.logspace(-1, 3, 40)[:, None]).to(dtype)
    floats[0, 0] = 0
    weight = round_to_format(floats, format, 64)
    errors = (weight.dequantize(torch.float32) - floats.float()).unflatten(-1, (-1, 64)).abs().amax(-1)
    assert (errors <= worst_error * floats.float().unflatten(-1, (-1, 64)).abs().amax(-1)).all()
    if format == "fp8":  # Other libraries cast the scales to the model's dtype.
        assert torch.equal(weight.scales.to(dtype).float(), weight.scales)


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_a_scale_too_small_for_float16_does_not_become_zero(scheme):
    floats = torch.full((1, 32), 6e-8, dtype=torch.float16)
    assert torch.equal(quantize(floats, scheme).dequantize(), floats)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("piece_elements", [1, 2 * 150 * 20])
def test_the_result_does_not_depend_on_the_pieces_or_the_strides(monkeypatch, format, piece_elements):
    floats = torch.randn(3, 150, 20)
    one_by_one = torch.stack([round_to_format(matrix, format, 64).dequantize() for matrix in floats])
    monkeypatch.setitem(quantizers._PIECE_ELEMENTS, "cpu", piece_elements)
    assert torch.equal(round_to_format(floats.mT.contiguous().mT, format, 64).dequantize(), one_by_one)


@pytest.mark.parametrize(
    ("weight", "scheme", "cause"),
    [
        (torch.ones(2, 2), "int3", "must be one of fp8, int4, nf4"),
        (torch.ones(2), "fp8", "only a float matrix"),
        (torch.ones(2, 2, dtype=torch.int32), "fp8", "only a float matrix"),
        (torch.tensor([[1, torch.nan]]), "int4", "NaN or infinity"),
    ],
)
def test_bad_arguments(weight, scheme, cause):
    with pytest.raises(ValueError, match=cause):
        quantize(weight, scheme)
