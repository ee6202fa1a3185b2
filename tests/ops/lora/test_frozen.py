"""Frozen projections with adapters that train, against their twin in float64."""

from functools import partial

import pytest
import torch

from tests.support.rule import check_op, each_device
from twinpass import ops
from twinpass.ops.lora import sizes_backward
from twinpass.ops.lora.frozen import FrozenProjection, NormInput, fused_gate_up_mlp, gated_mlp, project
from twinpass.ops.quantized.stacking import stacked_view
from twinpass.ops.runtime.backend import KERNEL_DTYPES

HIDDEN = 48
INTERMEDIATE = 80
# The ranks of three adapters, where 0 is none, and which of them have dropout.
ADAPTERS = {
    "rank 16": ((16, 16, 16), ()),
    "mixed ranks": ((3, 20, 8), ()),
    "the first absent": ((0, 16, 16), ()),
    "the last absent": ((16, 5, 0), ()),
    "only the last": ((0, 0, 4), ()),
    "none": ((0, 0, 0), ()),
    "large ranks": ((40, 16, 33), ()),
    "dropout": ((4, 4, 4), (0, 2)),
}


def param(device, dtype, adapters):
    mark = pytest.mark.gpu if device == "cuda" else pytest.mark.interpreter
    return pytest.param(device, dtype, adapters, marks=mark, id=f"{device}-{dtype}-{adapters.replace(' ', '_')}")


def with_adapters(*kinds):
    """Give a test the usual adapters in every dtype, and these other kinds in one dtype on each device."""
    params = [param("cpu", torch.float16, "rank 16")]
    params += [param("cuda", dtype, "rank 16") for dtype in KERNEL_DTYPES]
    params += [param("cpu", torch.float32, kind) for kind in kinds]
    params += [param("cuda", torch.bfloat16, kind) for kind in kinds]
    return pytest.mark.parametrize(("device", "dtype", "adapters"), params)


def check_frozen(run, shapes, device, dtype, adapters, rows, zero_centered=False):
    """Apply the error rule to `run(x, projections, norm_input, backend)`, where x is a norm's output."""
    ranks, with_dropout = ADAPTERS[adapters]
    ranks = (*ranks, *ranks)[-len(shapes) :]

    def new(*shape, std=1.0, dtype=dtype):
        return (std * torch.randn(shape, device=device)).to(dtype)

    norm_weight = 1 + new(HIDDEN, std=0.2)
    weights = [new(*shape, std=shape[1] ** -0.5) for shape in shapes]
    biases = [new(shape[0]) for shape in shapes]
    masks = [torch.rand(rows, shape[1], device=device) < 0.7 for shape in shapes]
    factors = []
    for (out_features, in_features), rank in zip(shapes, ranks, strict=True):
        if rank:
            factors += new(rank, in_features, std=in_features**-0.5), new(out_features, rank, std=rank**-0.5)

    def op(total, *factors, backend):
        bases = [weight.to(total) for weight in weights]
        if adapters != "mixed ranks":  # Otherwise each weight has its own product.
            sharing = [base for base in bases if base.shape[1] == HIDDEN]
            bases[: len(sharing)] = torch.cat(sharing).split([len(base) for base in sharing])
        remaining = iter(factors)
        projections = []
        for number, (base, bias, rank) in enumerate(zip(bases, biases, ranks, strict=True)):
            keep = masks[number].to(total.device) if number in with_dropout else None
            adapter = ops.Factors(next(remaining), next(remaining), 0.5 + number / 3, keep) if rank else None
            projections.append(FrozenProjection(base, bias.to(total), adapter))
        norm_input = NormInput(total, norm_weight.to(total), 1e-6, zero_centered)
        x = ops.rms_norm(total, norm_input.weight, 1e-6, zero_centered=zero_centered, backend=backend)
        return run(x, projections, norm_input=norm_input, backend=backend)

    check_op(op, [new(rows, HIDDEN), *factors])


@with_adapters("mixed ranks", "the first absent", "dropout")
def test_project(device, dtype, adapters, monkeypatch):
    monkeypatch.setattr(sizes_backward, "MIN_SPAN", 256 if device == "cuda" else 1)
    shapes = [(144, HIDDEN), (24, HIDDEN), (40, HIDDEN)]
    check_frozen(project, shapes, device, dtype, adapters, rows=rows_for(device, dtype))


@with_adapters("the first absent")
def test_project_four_parts(device, dtype, adapters):
    shapes = [(144, HIDDEN), (32, HIDDEN), (4, HIDDEN), (4, HIDDEN)]
    check_frozen(project, shapes, device, dtype, adapters, rows=rows_for(device, dtype))


@with_adapters("mixed ranks", "the last absent", "only the last", "none", "large ranks", "dropout")
def test_gated_mlp_in_pieces(device, dtype, adapters, monkeypatch):
    rows = rows_for(device, dtype)
    monkeypatch.setattr(sizes_backward, "GATE_UP_ELEMENTS_AT_ONCE", 2 * INTERMEDIATE * (rows - 1))
    monkeypatch.setattr(sizes_backward, "PIECE_MULTIPLE", 16)
    assert len(sizes_backward.mlp_pieces(rows, 2 * INTERMEDIATE)) == 2

    def run(x, projections, **options):
        return gated_mlp(x, *projections, **options)

    shapes = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    check_frozen(run, shapes, device, dtype, adapters, rows)


@with_adapters("the last absent")
def test_a_gelu_gate_after_a_zero_centered_norm(device, dtype, adapters):
    def run(x, projections, **options):
        return gated_mlp(x, *projections, activation="gelu_tanh", **options)

    shapes = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    check_frozen(run, shapes, device, dtype, adapters, rows_for(device, dtype), zero_centered=True)


@with_adapters("mixed ranks", "dropout")
def test_one_projection_for_gate_and_up(device, dtype, adapters):
    def run(x, projections, **options):
        return fused_gate_up_mlp(x, *projections, **options)

    shapes = [(2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    check_frozen(run, shapes, device, dtype, adapters, rows_for(device, dtype))


def rows_for(device, dtype):
    """Return a count of rows that takes more than one tile, and on the GPU more than one span."""
    if device == "cuda":
        return 1301
    return 19 if dtype.itemsize > 2 else 70


@each_device
def test_no_rows(device):
    new = partial(torch.ones, device=device)
    factors = ops.Factors(new(2, 8, requires_grad=True), new(8, 2, requires_grad=True))
    projection = FrozenProjection(new(8, 8), factors=factors)
    output = gated_mlp(new(0, 8), projection, projection, projection, backend="triton")
    output.sum().backward()
    assert output.shape == (0, 8)
    assert factors.a.grad.tolist() == [[0] * 8] * 2


def test_weights_are_one_matrix_only_while_they_lie_end_to_end():
    whole = torch.randn(7, 4)
    first, second, third = whole.split([2, 2, 3])
    assert torch.equal(stacked_view([second, third]), whole[2:])
    assert stacked_view([second, third]).data_ptr() == second.data_ptr()
    assert stacked_view([first, third]) is None
    assert stacked_view([first, whole.clone()[2:]]) is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weight": torch.ones(6, 4, requires_grad=True)}, "get no gradient"),
        ({"weight": torch.ones(6, 5)}, "weight must have shape"),
        ({"bias": torch.ones(6).half()}, "bias must be torch.float32"),
        ({"factors": ops.Factors(torch.ones(2, 4), torch.ones(6, 3))}, "b must have shape"),
        ({"factors": ops.Factors(torch.ones(2, 4), torch.ones(6, 2), keep=torch.ones(3, 4))}, "keep must be"),
    ],
)
def test_bad_arguments(changes, cause):
    with pytest.raises(ValueError, match=cause):
        project(torch.ones(3, 4), [FrozenProjection(torch.ones(6, 4))._replace(**changes)])
