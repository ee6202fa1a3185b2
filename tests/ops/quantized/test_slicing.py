"""Slices of a quantised weight must hold the very values of the same slices of the dequantised one."""

import pytest
import torch

from tests.support.quantized_layouts import LAYOUTS, round_to_layout
from twinpass.ops.quantized.slicing import take_columns, take_rows

COLUMN_SPANS = [
    [range(128, 384)],
    [range(192, 400)],
    [range(0, 200)],
    [range(133, 267)],
    [range(130, 140)],
    [range(256, 320), range(0, 96)],
]


def random_weight(layout, shape, **options):
    floats = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 3, shape[-1])
    return round_to_layout(floats, LAYOUTS[layout], **options)


@pytest.mark.parametrize("shape", [(6, 400), (3, 6, 400)], ids=["matrix", "experts"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_slices_lose_nothing(layout, shape):
    weight = random_weight(layout, shape)
    floats = weight.dequantize()
    for spans in COLUMN_SPANS:
        part = take_columns(weight, spans)
        assert torch.equal(part.dequantize(), floats[..., [index for span in spans for index in span]]), spans
        assert part.contiguous() is part
    part = take_rows(weight, [range(4, 6), range(1, 2)])
    assert torch.equal(part.dequantize(), floats[..., [4, 5, 1], :])
    assert part.contiguous() is part


@pytest.mark.parametrize(
    ("layout", "span", "group_size", "rounds_input"),
    [
        ("fp8-block", range(128, 400), 128, True),
        ("fp8-block", range(192, 384), 64, True),
        ("fp8-block", range(120, 384), 8, False),
        ("fp8-block", range(130, 140), 10, True),
        ("fp8-row", range(133, 267), 134, True),
    ],
)
def test_groups_stay_as_large_as_they_can(layout, span, group_size, rounds_input):
    part = take_columns(random_weight(layout, (2, 400), rounds_input=True), [span])
    assert (part.group_size, part.rounds_input) == (group_size, rounds_input)


def test_half_of_a_reordered_weight_takes_well_under_the_whole_and_can_be_sliced_again():
    weight = random_weight("int4-reordered", (64, 4096))
    half = take_columns(weight, [range(2048, 4096)])
    assert half.nbytes < 0.75 * weight.nbytes
    assert torch.equal(take_columns(half, [range(1000)]).dequantize(), weight.dequantize()[:, 2048:3048])


def test_a_slice_keeps_none_of_the_whole_weight_alive():
    weight = random_weight("int4-zeros", (8, 512))
    for part in (take_rows(weight, [range(4)]), take_columns(weight, [range(256)])):
        assert sum(tensor.untyped_storage().nbytes() for tensor in part.buffers()) == weight.nbytes // 2


@pytest.mark.parametrize("spans", [[], [range(0)], [range(300, 401)], [range(0, 8, 2)], [range(8), range(4, 12)]])
def test_bad_spans_are_refused(spans):
    with pytest.raises(ValueError, match="are not separate spans of a weight's 400 columns"):
        take_columns(random_weight("int4", (2, 400)), spans)
