"""Frozen projections on quantised weights, against their twin in float64."""

import copy
import weakref

import pytest
import torch

from tests.support.rule import check_op, each_device
from twinpass import ops
from twinpass.ops.lora import frozen_passes, sizes_backward
from twinpass.ops.lora.frozen import FrozenProjection, gated_mlp, project
from twinpass.ops.quantized.stacking import can_stack, stack_and_share

HIDDEN = 64
INTERMEDIATE = 96
MLP_SHAPES = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
on_both = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float32, marks=pytest.mark.interpreter),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)


def new_weight(kind, shape, device, dtype):
    """Return a random weight: of floats, of a scheme, of FP8 that rounds its input, or of int4 in activation order."""
    floats = (torch.randn(shape, device=device) * shape[1] ** -0.5).to(dtype)
    if kind == "float":
        return floats
    if kind == "rounding":
        return ops.quantize(floats, "fp8").replace(rounds_input=True)
    if kind == "ordered":
        order = torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))
        return ops.quantize(floats, "int4").replace(input_order=order.to(device, torch.int32))
    return ops.quantize(floats, kind)


def operands(kinds, shapes, device, dtype, rows, has_dropout=False):
    """Return x, the factors, and a function that makes the projections of an x and factors in any dtype."""
    weights = [new_weight(kind, shape, device, dtype) for kind, shape in zip(kinds, shapes, strict=True)]
    masks = [torch.rand(rows, shape[1], device=device) < 0.7 if has_dropout else None for shape in shapes]
    factors = []
    for out_features, in_features in shapes:
        factors += torch.randn(4, in_features) * in_features**-0.5, torch.randn(out_features, 4) / 2

    def projections(x, factors):
        bases = [copy.deepcopy(weight).to(x.device, x.dtype) for weight in weights]
        sharing = [base for base in bases if base.shape[1] == HIDDEN]
        if can_stack(sharing):
            stack_and_share(sharing)
        keeps = [None if mask is None else mask.to(x.device) for mask in masks]
        adapters = zip(factors[::2], factors[1::2], keeps, strict=True)
        adapters = [ops.Factors(a, b, 0.5, keep) for a, b, keep in adapters]
        return [FrozenProjection(base, factors=adapter) for base, adapter in zip(bases, adapters, strict=True)]

    x = torch.randn(rows, HIDDEN).to(device, dtype)
    return x, [factor.to(device, dtype) for factor in factors], projections


@pytest.fixture
def pieces_of_16_rows(monkeypatch):
    monkeypatch.setattr(sizes_backward, "GATE_UP_ELEMENTS_AT_ONCE", 2 * INTERMEDIATE * 16)
    monkeypatch.setattr(sizes_backward, "PIECE_MULTIPLE", 16)


@on_both
@pytest.mark.parametrize(
    ("kinds", "has_dropout"),
    [(["nf4"] * 3, False), (["int4", "float", "ordered"], True), (["rounding"] * 3, False)],
    ids=["stacked", "mixed", "rounding"],
)
def test_project(device, dtype, kinds, has_dropout):
    shapes = [(64, HIDDEN), (16, HIDDEN), (24, HIDDEN)]
    x, factors, projections = operands(kinds, shapes, device, dtype, 301 if device == "cuda" else 5, has_dropout)
    check_op(lambda x, *factors, backend: project(x, projections(x, factors), backend=backend), [x, *factors])


@on_both
@pytest.mark.parametrize("kinds", [["ordered", "ordered", "nf4"], ["rounding", "rounding", "fp8"]], ids="+".join)
def test_gated_mlp_in_pieces(pieces_of_16_rows, device, dtype, kinds):
    x, factors, projections = operands(kinds, MLP_SHAPES, device, dtype, rows=19)
    check_op(lambda x, *factors, backend: gated_mlp(x, *projections(x, factors), backend=backend), [x, *factors])


@each_device
def test_each_pass_dequantises_a_weight_once_and_keeps_no_floats(pieces_of_16_rows, monkeypatch, device):
    made = []

    def dequantize(weight, backend):
        floats = ops.dequantize(weight, backend=backend)
        made.append(weakref.ref(floats))
        return floats

    monkeypatch.setattr(frozen_passes, "dequantize", dequantize)
    x, factors, projections = operands(["nf4"] * 3, MLP_SHAPES, device, torch.float16, rows=17)
    output = gated_mlp(x.requires_grad_(), *projections(x, factors), backend="triton")
    assert [floats() for floats in made] == [None] * 2  # gate and up together, and down
    output.sum().backward()
    assert [floats() for floats in made] == [None] * 4
