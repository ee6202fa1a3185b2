"""`QuantizedWeight` as an object: its packing, its checks, its moves, and stacking several into one."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.quantized_layouts import LAYOUTS, round_to_layout
from twinpass.layers import MLP
from twinpass.layers.quantized import quantized_weights, set_weight, weight_bytes
from twinpass.ops.quantized import QuantizedWeight
from twinpass.ops.quantized.formats import pack_codes, packed_width, unpack_codes
from twinpass.ops.quantized.stacking import are_views_of, can_stack, stack_and_share, stacked_view


def random_weight(layout="int4-reordered", rows=4, columns=200):
    return round_to_layout(torch.randn(rows, columns), LAYOUTS[layout])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    bits=st.sampled_from([4, 8]), columns=st.integers(1, 100), rows=st.lists(st.integers(1, 3), min_size=1, max_size=2)
)
def test_unpacking_undoes_packing(bits, columns, rows):
    codes = torch.randint(2**bits, (*rows, columns), dtype=torch.uint8)
    packed = pack_codes(codes, bits)
    assert packed.shape == (*rows, packed_width(columns, bits))
    assert torch.equal(unpack_codes(packed, bits, columns), codes)


def test_nibbles_lie_where_the_kernels_expect_them():
    packed = pack_codes(15 * torch.eye(32, dtype=torch.uint8), 4).long() & 0xFFFFFFFF
    for column, words in enumerate(packed.tolist()):
        j, c, h = column // 8, column % 8 // 2, column % 2
        assert words == [0xF << 4 * (j + 4 * h) if word == c else 0 for word in range(4)]


def test_an_element_is_its_code_less_its_zero_times_its_scale():
    weight = QuantizedWeight.from_codes(
        "int4",
        torch.tensor([[0, 15, 3, 5, 9]], dtype=torch.uint8),
        torch.tensor([[0.5, -2.0, 4.0]]),
        zeros=torch.tensor([[1, 5, 10]], dtype=torch.uint8),
        input_order=torch.tensor([2, 0, 3, 0, 1], dtype=torch.int32),  # The fourth column is a filler.
        in_features=4,
        group_size=2,
        dtype=torch.float32,
    )
    assert weight.dequantize().tolist() == [[7.0, -4.0, -0.5, 4.0]]


@pytest.mark.parametrize("layout", ["fp8-block", "int4-reordered", "fp4"])
def test_casts_and_copies_change_no_stored_value(layout):
    weight = random_weight(layout)
    values = weight.dequantize()
    for convert in (torch.nn.Module.bfloat16, torch.nn.Module.double, lambda module: module.to("cpu", torch.float16)):
        converted = convert(copy.deepcopy(weight))
        assert converted.dtype == convert(torch.nn.Linear(1, 1)).weight.dtype
        assert converted.scales.dtype == weight.scales.dtype
        assert torch.equal(converted.dequantize(torch.float32), values)
    assert torch.equal(pickle.loads(pickle.dumps(weight)).dequantize(), values)
    assert weight.to("meta").device.type == "meta"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "int3"}, "format must be one of"),
        ({"format": "int8"}, "codes"),
        ({"format": "nf4"}, "only an integer format has zero points"),
        ({"group_size": 64}, "scales"),
        ({"group_size": 0}, "groups of at least one column"),
        ({"scales": torch.ones(4, 2, dtype=torch.float64)}, "scales must be floats of 16 or 32 bits"),
        ({"zeros": torch.ones(4, 2)}, "zeros"),
        ({"input_order": torch.arange(200)}, "input_order"),
        ({"rounds_input": True}, "only an fp8 weight can round its input"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_tensors_that_do_not_fit_each_other_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        random_weight().replace(**changes)


def test_it_is_never_taken_for_floats_or_trained_in_silence():
    weight = random_weight()
    with pytest.raises(TypeError, match=r"linear cannot take a quantised weight; give it weight.dequantize\(\)"):
        F.linear(torch.ones(1, 200), weight)
    for use in (lambda: weight.float(), lambda: weight[0], lambda: torch.ones(4) @ weight, lambda: weight.T):
        with pytest.raises((TypeError, AttributeError), match=r"weight.dequantize\(\)"):
            use()
    with pytest.raises(ValueError, match="cannot be trained"):
        weight.requires_grad_()
    with pytest.raises(ValueError, match="cannot be trained"):
        weight.requires_grad = True
    assert not weight.requires_grad_(False).requires_grad


def test_only_a_weight_of_the_same_layout_can_overwrite_it():
    weight, source = random_weight("int4"), random_weight("int4")
    view = weight.rows(1, 3)
    weight.copy_(source)
    assert torch.equal(view.dequantize(), source.dequantize()[1:3])
    for other in (random_weight("int4-zeros"), random_weight("nf4"), random_weight("int4", rows=1)):
        with pytest.raises(ValueError, match="cannot overwrite"):
            weight.copy_(other)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stacked_weights_become_views_of_one_matrix(layout):
    weights = [random_weight(layout, rows) for rows in (6, 2, 2)]
    values = torch.cat([weight.dequantize() for weight in weights])
    assert can_stack(weights)
    assert stacked_view(weights) is None
    stacked = stack_and_share(weights)
    for matrix in (stacked, stacked_view(weights)):
        assert torch.equal(matrix.dequantize(), values)
        assert are_views_of(matrix, weights)
    assert not are_views_of(stacked, weights[::-1])
    assert not are_views_of(stacked, weights[:2])
    assert not are_views_of(stacked, [*weights[:2], copy.deepcopy(weights[2])])


def test_weights_of_different_layouts_or_orders_are_not_stacked():
    reordered = random_weight()
    others = [random_weight(layout) for layout in LAYOUTS if layout != "int4-reordered"]
    others += [torch.randn(4, 200), reordered.replace(input_order=reordered.input_order.flip(0))]
    assert not any(can_stack([reordered, other]) for other in others)
    fp8 = random_weight("fp8-row")
    assert not can_stack([fp8, fp8.replace(rounds_input=True)])


def test_a_layer_takes_a_quantised_weight_and_a_float_one_again():
    mlp = MLP(200, 4)
    weight = random_weight("int8")
    float_bytes = weight_bytes(mlp)
    set_weight(mlp, "up_proj.weight", weight)
    assert quantized_weights(mlp) == {"up_proj.weight": weight}
    assert weight_bytes(mlp) == float_bytes - 4 * 200 * 4 + 4 * (200 + 2 * 4)
    x = torch.randn(3, 200)
    output = mlp(x)
    set_weight(mlp, "up_proj.weight", weight.dequantize())
    assert weight_bytes(mlp) == float_bytes
    assert torch.allclose(mlp(x), output, atol=1e-6)
