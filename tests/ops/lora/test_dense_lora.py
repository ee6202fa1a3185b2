"""The kernels of dense LoRA against their twin and against each adapter's own product, and their batch invariance."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.rule import check_op, error, everywhere, on_gpu
from twinpass import ops
from twinpass.ops.lora import NO_ADAPTER
from twinpass.ops.runtime.backend import wide_dtype


def operands(rows, in_features, widths, rank, num_slots, device, dtype):
    """Return x, the weight, a, b and the slots, among which are the last one and, if there is room, none."""
    x = torch.randn(rows, in_features)
    weight = torch.randn(sum(widths), in_features) * in_features**-0.5
    a = torch.randn(num_slots, len(widths) * rank, in_features) * in_features**-0.5
    b = torch.randn(num_slots, sum(widths), rank) * rank**-0.5
    slots = torch.randint(NO_ADAPTER, num_slots, (rows,), dtype=torch.int32)
    slots[-1] = NO_ADAPTER
    slots[0] = num_slots - 1
    return [*(tensor.to(device, dtype) for tensor in (x, weight, a, b)), slots.to(device)]


def adapters(a, b, slots, widths):
    scales = torch.arange(1, 1 + len(a) * len(widths), device=a.device).view(len(a), -1) % 5 / 4 + 0.3
    return ops.DenseLora(a, b, scales.to(wide_dtype(a.dtype)), widths, slots)


def test_the_twin_is_each_rows_merged_weight():
    widths = (24, 8, 8)
    x, weight, a, b, slots = operands(9, 20, widths, 16, 3, "cpu", torch.float64)
    lora = adapters(a, b, slots, widths)
    for row, slot, result in zip(x, slots, ops.linear(x, weight, lora=lora), strict=True):
        parts = zip(lora.scales[slot], b[slot].split(widths), a[slot].split(16), strict=True)
        update = torch.cat([scale * b_part @ a_part for scale, b_part, a_part in parts])
        assert error(result, (weight + (slot != NO_ADAPTER) * update) @ row) < 1e-12


def check_every_projection(rows, in_features, widths, rank, num_slots, device, dtype):
    gated = len(widths) == 2

    def project(x, weight, a, b, slots, backend):
        lora = adapters(a, b, slots, widths)
        projected, total = ops.norm_linear(x, x, x[0] + 2, 1e-6, weight, gated=gated, lora=lora, backend=backend)
        parts = ops.linear_parts(x, weight[: widths[0]], lora=lora.part(0), backend=backend)
        last = ops.linear(x, weight[-widths[-1] :], lora=lora.part(len(widths) - 1), backend=backend)
        return projected, total, parts.sum(0).to(x.dtype) if parts.ndim == 3 else parts, last

    check_op(project, operands(rows, in_features, widths, rank, num_slots, device, dtype), grad=False)


@everywhere
@pytest.mark.parametrize(
    ("rows", "in_features", "widths", "rank", "num_slots"),
    [
        (1, 72, (40, 24, 24), 16, 3),
        (1, 72, (36, 36), 32, 2),
        (3, 300, (140, 10, 20), 32, 3),
        (5, 50, (70, 70), 16, 2),
        (2, 4200, (20,), 48, 2),
        (35, 300, (140, 10, 20), 32, 3),
        (66, 50, (70, 70), 16, 2),
        (1, 40, (300, 32, 4, 4), 16, 2),  # the four projections of Gated DeltaNet
        (66, 40, (300, 32, 4, 4), 16, 2),
    ],
)
def test_an_adapter_for_each_row(device, dtype, rows, in_features, widths, rank, num_slots):
    check_every_projection(rows, in_features, widths, rank, num_slots, device, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 32, 64, 250, 3000])
@pytest.mark.parametrize("widths", [(4096, 1024, 1024), (9728, 9728)], ids=["qkv", "gated"])
def test_sixteen_adapters_at_real_sizes(rows, widths):
    check_every_projection(rows, 2560, widths, 16, 16, "cuda", torch.bfloat16)


@everywhere
@pytest.mark.parametrize("rows", [1, 3, 65])
def test_rows_without_an_adapter_get_the_base_models_result(device, dtype, rows):
    x, weight, a, b, slots = operands(rows, 40, (24, 24), 16, 2, device, dtype)
    lora = adapters(a, b, slots.fill_(NO_ADAPTER), (24, 24))
    y = ops.linear(x, weight, backend="triton")
    assert torch.equal(ops.linear(x, weight, lora=lora, backend="triton"), y)
    gated = ops.linear(x, weight, gated=True, lora=lora, backend="triton")
    assert torch.equal(gated, ops.swiglu(*y.chunk(2, -1), backend="triton"))


@everywhere
@pytest.mark.parametrize("widths", [(40, 24, 24), (36, 36)], ids=["qkv", "gated"])
def test_the_gradients_of_one_adapter(device, dtype, widths):
    def project(x, weight, a, b, backend):
        return ops.linear(x, weight, gated=len(widths) == 2, lora=adapters(a, b, None, widths), backend=backend)

    check_op(project, operands(21, 72, widths, 16, 1, device, dtype)[:4])


@on_gpu
def test_exact_bits_depend_on_the_row_and_its_adapter_alone(device, dtype):
    """The adapter of one part, alone and in training, against the same among others, stacked and of a padded rank."""
    widths = (512, 512)
    x, weight, a, b, slots = operands(3000, 1280, widths, 32, 5, device, dtype)
    a.view(5, 2, 32, -1)[:, :, 16:] = 0
    b[:, :, 16:] = 0
    served = adapters(a, b, slots, widths)
    alone = []
    for index, part_weight in enumerate(weight.split(widths)):
        part = served.part(index)
        lora = ops.DenseLora(part.a[4:, :16].clone(), part.b[4:, :, :16].contiguous(), part.scales[4:], part.widths)
        lora.a.requires_grad_()
        alone.append(ops.linear(x, part_weight, lora=lora, backend="exact").detach())
    expected = ops.swiglu(*alone, backend="exact")
    assert error(expected, F.silu(alone[0]) * alone[1]) < 1e-2
    for rows in (1, 7, 32, 200, 3000):
        result = ops.linear(x[:rows], weight, gated=True, lora=served._replace(slots=slots[:rows]), backend="exact")
        assert torch.equal(result[slots[:rows] == 4], expected[:rows][slots[:rows] == 4]), rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lora: lora._replace(b=lora.b[..., :8]), "multiple of 16"),
        (lambda lora: lora._replace(widths=(8, 8)), r"lora.b must have shape \[2, 16, 16\]"),
        (lambda lora: lora._replace(slots=lora.slots.long()), "int32"),
        (lambda lora: lora._replace(a=lora.a.mT.contiguous().mT), "contiguous"),
        (lambda lora: lora.part(0), r"y must be \[3, 24\]"),
    ],
)
def test_adapters_that_do_not_fit_are_refused(change, message):
    x, weight, a, b, slots = operands(3, 40, (24, 24), 16, 2, "cpu", torch.float32)
    with pytest.raises(ValueError, match=message):
        ops.linear(x, weight, lora=change(adapters(a, b, slots, (24, 24))))


@everywhere
@pytest.mark.parametrize("rows", [1, 3, 66])
@pytest.mark.parametrize(("widths", "activation"), [((140,), "silu"), ((70, 70), "gelu_tanh")], ids=["stacked", "gelu"])
def test_one_adapter_for_gate_and_up_and_a_gelu_gate(device, dtype, rows, widths, activation):
    def project(x, weight, a, b, slots, backend):
        options = {"gated": True, "activation": activation, "zero_centered": True, "backend": backend}
        return ops.norm_linear(x, x, x[0], 1e-6, weight, lora=adapters(a, b, slots, widths), **options)

    check_op(project, operands(rows, 50, widths, 16, 2, device, dtype), grad=False)
