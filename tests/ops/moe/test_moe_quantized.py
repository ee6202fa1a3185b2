"""Quantised experts: the twin against float experts, and the kernels against the twin in float64."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from triton.runtime.interpreter import InterpreterBuilder

from tests.support.interpreter import dot_in_order
from tests.support.moe import experts, factors, with_lora
from tests.support.quantized_layouts import LAYOUTS, Layout, round_to_layout
from tests.support.rule import check_op, each_device, error
from twinpass import ops
from twinpass.layers.moe import MoE, count_active_weights
from twinpass.layers.quantized import set_weight
from twinpass.ops.fp8.reference import round_to_fp8
from twinpass.ops.moe import decoding, products, sizes
from twinpass.ops.quantized import QuantizedWeight, reference
from twinpass.ops.recompute import KeptResults

BOTH = {"gate_up": 4, "down": 3}  # the ranks of adapters on both weights
SMALL = (5, 40, 24, 3, 2)  # tokens, H, I, experts, k
UNEVEN = (5, 136, 40, 2, 2)  # H has a short last group in every layout
ALL_LAYOUTS = LAYOUTS | {
    "fp8-row-rounding": LAYOUTS["fp8-row"],
    "fp8-block-rounding": LAYOUTS["fp8-block"],
    "fp8-odd-rounding": Layout("fp8", 24, torch.float32),
    "int4-odd": Layout("int4", 12, has_zeros=True),
}
QWEN = (2048, 768, 8, 4)  # H and I of Qwen3-30B-A3B, with few experts
GPT_OSS = (2880, 2880, 4, 2)


def quantized(floats, layout):
    """Return the weight in the layout of this name, or as it is for None."""
    if layout is None:
        return floats
    return round_to_layout(floats, ALL_LAYOUTS[layout], rounds_input=layout.endswith("rounding"))


def quantized_experts(shape, device, dtype, layout, down_layout="same"):
    """Return a list of x, gate_up, down, topk_ids and topk_weights."""
    x, gate_up, down, ids, weights = experts(*shape, device, dtype)
    down_layout = layout if down_layout == "same" else down_layout
    return [x, quantized(gate_up, layout), quantized(down, down_layout), ids, weights]


def check_experts(arguments, ranks=(), grad=True, run=None, extras=(), **options):
    """Apply the error rule to `run(*arguments, *extras)`, by default with random adapters of these ranks."""
    if run is None:
        run = with_lora(ranks, **options)
        extras = factors(arguments[2], dict(ranks))
    arguments = [*arguments, *extras]

    def run_on_tensors(*tensors, backend):
        return run(*[given if tensor is None else tensor for tensor, given in zip(tensors, arguments, strict=True)],
                   backend=backend)  # fmt: skip

    check_op(run_on_tensors, [None if isinstance(value, QuantizedWeight) else value for value in arguments], grad)


def as_gpt_oss(x, gate_up, down, ids, weights, gate_up_bias, down_bias, *a_and_b, backend):
    lora = None
    if a_and_b:
        lora = ops.ExpertLora(gate_up=ops.Factors(*a_and_b[:2], 0.7), down=ops.Factors(*a_and_b[2:], 0.7))
    return ops.moe_experts(
        x, gate_up, down, ids, weights, lora=lora, gate_up_bias=gate_up_bias, down_bias=down_bias,
        clamp=ops.ClampedSwiglu(limit=1.5), transposed=True, backend=backend,
    )  # fmt: skip


def biases(arguments):
    x, _, down, *_ = arguments
    count, hidden, inner = down.shape
    return [torch.randn(count, width, device=x.device, dtype=x.dtype) for width in (2 * inner, hidden)]


@pytest.fixture
def dequantize_first(monkeypatch):
    """Return a function that makes every product dequantise its weight first, or none."""
    return lambda choice: monkeypatch.setattr(sizes, "dequantizes_first", lambda *_: choice)


# ---- The twin


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_twin_equals_the_dequantised_experts(layout):
    x, gate_up, down, ids, weights = quantized_experts(UNEVEN, "cpu", torch.float32, layout)
    extras = [*biases([x, gate_up, down]), *factors(down, BOTH)]
    trained = [tensor.requires_grad_() for tensor in (x, weights, *extras)]

    def results(gate_up, down):
        y = as_gpt_oss(x, gate_up, down, ids, weights, *extras, backend="torch")
        return y, *torch.autograd.grad(y, trained, x.detach())

    floats = [weight.dequantize().mT for weight in (gate_up, down)]
    assert max(map(error, results(gate_up, down), results(*floats))) < 1e-6


def test_the_twin_rounds_each_projections_input_but_not_the_adapters():
    x, gate_up, down, ids, weights = quantized_experts((3, 136, 136, 1, 1), "cpu", torch.float64, "fp8-block-rounding")
    gate_up_a, gate_up_b, down_a, down_b = a_and_b = factors(down, BOTH)
    x.requires_grad_()

    def project(rows, weight, a, b):
        return round_to_fp8(rows, 128) @ weight.dequantize()[0].T + 0.7 * rows @ a[0].T @ b[0].T

    gate, up = project(x, gate_up, gate_up_a, gate_up_b).chunk(2, 1)
    truth = project(gate * gate.sigmoid() * up * weights, down, down_a, down_b)
    y = with_lora(BOTH)(x, gate_up, down, ids, weights, *a_and_b, backend="torch")
    assert error(y, truth) < 1e-12
    assert error(*(torch.autograd.grad(output, x, x.detach())[0] for output in (y, truth))) < 1e-12


def test_the_twin_dequantises_one_chosen_expert_at_a_time(monkeypatch):
    x, gate_up, down, ids, weights = quantized_experts((1, 40, 24, 6, 2), "cpu", torch.float32, "nf4")
    shapes = []
    dequantize = reference.dequantize
    monkeypatch.setattr(
        reference, "dequantize", lambda weight, dtype: shapes.append(weight.shape) or dequantize(weight, dtype)
    )
    ops.moe_experts(x.requires_grad_(), gate_up, down, ids, weights).sum().backward()
    assert shapes == [(48, 40)] * 2 + [(40, 24)] * 4 + [(48, 40)] * 2


@each_device
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_no_float_weight_is_kept_for_the_backward_pass(device, backend, dequantize_first):
    dequantize_first(True)
    x, gate_up, down, ids, weights = quantized_experts(SMALL, device, torch.float32, "int4")
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved_sizes.append(tensor.numel()), lambda _: None):
        ops.moe_experts(x.requires_grad_(), gate_up, down, ids, weights, backend=backend)
    assert 0 < max(saved_sizes) < down.expert(0).numel()


# ---- The kernels


@each_device
@pytest.mark.parametrize("layout", ALL_LAYOUTS)
def test_each_layout_with_adapters_and_gradients(device, layout):
    # In 16 bits, float64 would round the activations to other FP8 codes, which blunts the rule.
    dtype = torch.float32 if "rounding" in layout else torch.float16
    check_experts(quantized_experts(UNEVEN, device, dtype, layout), BOTH)


@each_device
@pytest.mark.parametrize("layout", ALL_LAYOUTS)
def test_each_layout_for_one_token(device, layout):
    dtype = torch.float32 if "rounding" in layout else torch.float16
    arguments = quantized_experts((1, 136, 8, 3, 3), device, dtype, layout)
    arguments[3][0, 1] = 3  # an id that names no expert
    check_experts(arguments, grad=False)


@each_device
@pytest.mark.parametrize("first", [False, True])
def test_gpt_oss_with_adapters_biases_and_a_clamp(device, first, dequantize_first):
    dequantize_first(first)
    arguments = quantized_experts(SMALL, device, torch.float32, "fp4")
    check_experts(arguments, run=as_gpt_oss, extras=[*biases(arguments), *factors(arguments[2], BOTH)])


@each_device
def test_gpt_oss_for_one_token(device):
    arguments = quantized_experts((1, *SMALL[1:]), device, torch.float16, "fp4")
    check_experts(arguments, grad=False, run=as_gpt_oss, extras=biases(arguments))


@each_device
@pytest.mark.parametrize("layouts", [("nf4", None), (None, "int8"), ("int4-reordered", "fp8-row")])
def test_the_projections_may_differ_in_format_with_dropout_and_scales_by_token(device, layouts):
    keeps = {name: torch.rand(5, width, device=device) > 0.3 for name, width in (("gate_up", 40), ("down", 24))}
    scales = {name: torch.randn(5, rank, device=device) for name, rank in BOTH.items()}
    arguments = quantized_experts(SMALL, device, torch.float32, *layouts)
    arguments[3][0, 1] = -1
    check_experts(arguments, BOTH, keeps=keeps, scales=scales)
    x, gate_up, down, ids, weights = arguments
    check_experts([x[:1], gate_up, down, ids[:1], weights[:1]], grad=False)


@each_device
def test_a_transposed_float_weight_beside_a_quantised_one(device, dequantize_first):
    dequantize_first(True)
    arguments = quantized_experts(SMALL, device, torch.float32, None, "int4")
    extras = biases(arguments)
    arguments[1] = arguments[1].mT.contiguous()
    check_experts(arguments, run=as_gpt_oss, extras=extras)


def check_with_shared_expert(shape, device, dtype, routed_layout, shared_layout, shared_size):
    """Check the experts with a gated shared expert, and return whether that ran inside their kernels."""
    hidden = shape[1]
    arguments = quantized_experts(shape, device, dtype, routed_layout)
    _, gate_up, down, _, _ = experts(1, hidden, shared_size, 1, 1, device, dtype)
    gate = torch.randn(1, hidden, device=device, dtype=dtype) * hidden**-0.5

    def run(*arguments, backend):
        return ops.moe_experts(*arguments[:5], shared=ops.SharedExpert(*arguments[5:]), backend=backend)

    shared = [quantized(gate_up[0], shared_layout), quantized(down[0], shared_layout), gate]
    with mock.patch.object(decoding, "forward", wraps=decoding.forward) as forward:
        check_experts(arguments, grad=False, run=run, extras=shared)
    return forward.call_args.kwargs["shared"] is not None


@each_device
@pytest.mark.parametrize(
    ("routed_layout", "shared_layout", "shared_size", "is_fused"),
    [
        ("int4-zeros", "int4-zeros", 8, True),
        ("int4", "int4", 16, False),
        ("nf4", None, 8, False),
        (None, "int4", 8, False),
    ],
)
def test_a_shared_expert_for_one_token(device, routed_layout, shared_layout, shared_size, is_fused):
    shape = (1, 16, 8, 3, 2)
    assert check_with_shared_expert(shape, device, torch.float16, routed_layout, shared_layout, shared_size) == is_fused


def assert_exact(arguments, ranks, token_counts):
    """Assert that the first tokens get the same bits in batches of these sizes, and with gradients."""
    x, gate_up, down, ids, weights = arguments
    run = partial(with_lora(ranks), backend="exact")
    a_and_b = factors(down, ranks)
    whole = run(x.clone().requires_grad_(), gate_up, down, ids, weights, *a_and_b).detach()
    for tokens in token_counts:
        assert torch.equal(run(x[:tokens], gate_up, down, ids[:tokens], weights[:tokens], *a_and_b), whole[:tokens])


@each_device
@pytest.mark.parametrize(
    ("layout", "ranks"), [("int4-reordered", BOTH), ("nf4", {}), ("fp8-block-rounding", BOTH)], ids=str
)
def test_exact_bits_depend_on_neither_batch_nor_route(device, layout, ranks, monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)
    monkeypatch.setattr(sizes, "dequantizes_first", lambda rows_per_expert, *_: rows_per_expert > 16)
    assert_exact(quantized_experts((20, 136, 24, 2, 2), device, torch.float16, layout), ranks, [1, 12])


@each_device
def test_autocast_and_strided_weights(device):
    x, gate_up, down, ids, weights = quantized_experts((5, 40, 24, 6, 2), device, torch.float32, "int4")
    run = partial(
        ops.moe_experts, x, *(weight.map_rows(lambda rows: rows[::2]) for weight in (gate_up, down)), ids // 2
    )
    with torch.autocast(device, torch.float16):
        y = run(weights, backend="triton")
    assert y.dtype == torch.float16
    assert 1e-5 < error(y, run(weights, backend="torch")) < 5e-3


@each_device
@pytest.mark.parametrize("layout", [None, "nf4"])
def test_a_recomputation_skips_the_down_projection(device, layout, monkeypatch):
    x, gate_up, down, ids, weights = quantized_experts(SMALL, device, torch.float32, layout)
    a_and_b = factors(down, BOTH)
    trained = [tensor.requires_grad_() for tensor in (x, weights, *a_and_b)]
    run = partial(with_lora(BOTH), x, gate_up, down, ids, weights, *a_and_b, backend="triton")
    kept = KeptResults()

    def run_as_checkpointed_layer():
        with kept.run():
            return run()

    def results(y):
        return y, *torch.autograd.grad(y, trained, x.detach())

    expected = results(run())
    calls = []
    project_down = products.down
    monkeypatch.setattr(products, "down", lambda *arguments: calls.append(1) or project_down(*arguments))
    assert all(map(torch.equal, results(checkpoint(run_as_checkpointed_layer, use_reentrant=False)), expected))
    assert len(calls) == 1


@each_device
def test_the_kernels_ask_for_fp8_tensor_cores_if_a_weight_rounds_its_input(device):
    arguments = quantized_experts(SMALL, device, torch.float32, "int4", "fp8-row-rounding")
    with mock.patch.object(ops.moe, "expect_fp8_tensor_cores", side_effect=ValueError("none here")):
        with pytest.raises(ValueError, match="none here"):
            ops.moe_experts(*arguments, backend="triton")
        assert ops.moe_experts(*arguments, backend="torch").isfinite().all()


def test_a_weight_of_the_wrong_shape_is_refused():
    x, gate_up, down, ids, weights = quantized_experts(SMALL, "cpu", torch.float32, "int4")
    with pytest.raises(ValueError, match=r"gate_up must have shape \[3, 48, 40\], not \[3, 24, 40\]"):
        ops.moe_experts(x, gate_up.rows(0, 24), down, ids, weights, transposed=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_layer_reads_quantised_weights_as_it_does_floats(transposed):
    layer = MoE(40, 24, experts=4, k=2, transposed=transposed)
    active_weights = count_active_weights(layer)
    names = layer.experts.ADAPTABLE
    floats = [layer.experts.projection_weight(name) for name in names]
    for name in ("gate_up_proj", "down_proj"):
        set_weight(layer.experts, name, quantized(layer.experts.projection_weight(name), "int8"))
    assert layer.experts.sizes == (4, 40, 24)
    assert count_active_weights(layer) == active_weights
    assert count_active_weights(layer, trainable_only=True) == layer.gate.weight.numel()
    for name, expected in zip(names, floats, strict=True):
        assert error(layer.experts.projection_weight(name).dequantize(), expected) < 0.01


@pytest.mark.parametrize("format", ["int4", "nf4", "fp8"])
def test_no_threads_share_a_run_in_the_kernels_for_one_token(format):
    """The interpreter has no threads, so only a GPU would show the wrong sums."""
    run_columns = 16 if format == "fp8" else 32
    for power in range(5, 15):
        tile = sizes.one_row(2**power, format)
        assert tile.depth == 32 * tile.warps * run_columns


# ---- Real shapes


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["int4", "nf4", "int4-reordered", "fp8-row", "fp8-block-rounding"])
@pytest.mark.parametrize(("tokens", "ranks"), [(1, {}), (29, {}), (1000, BOTH)], ids=str)
def test_real_shapes(layout, tokens, ranks):
    check_experts(quantized_experts((tokens, *QWEN), "cuda", torch.bfloat16, layout), ranks, grad=bool(ranks))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fp8-row-rounding", "fp8-block-rounding"])
def test_real_shapes_with_fp8_in_one_projection(layout):
    check_experts(quantized_experts((200, *QWEN), "cuda", torch.bfloat16, layout, None), grad=False)


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "k"), [("int4", 8), ("fp8-block-rounding", 10)])
def test_real_shapes_with_a_shared_expert(layout, k):
    assert check_with_shared_expert((1, 2048, 512, 16, k), "cuda", torch.bfloat16, layout, layout, 512)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
def test_real_shapes_of_gpt_oss(tokens):
    arguments = quantized_experts((tokens, *GPT_OSS), "cuda", torch.bfloat16, "fp4")
    check_experts(arguments, grad=tokens > 1, run=as_gpt_oss, extras=biases(arguments))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [("int4", {}), ("nf4", BOTH), ("int4-reordered", {}), ("fp8-row-rounding", BOTH), ("fp8-block-rounding", {})],
    ids=str,
)
def test_real_shapes_are_exact_and_never_synchronise(layout, ranks):
    arguments = quantized_experts((2048, *QWEN), "cuda", torch.bfloat16, layout)
    assert_exact(arguments, ranks, [1, 30, 60, 200])
    x, gate_up, down, ids, weights = arguments
    torch.cuda.set_sync_debug_mode("error")
    try:
        ops.moe_experts(x[:1], gate_up, down, ids[:1], weights[:1])
        ops.moe_experts(x.requires_grad_(), gate_up, down, ids, weights).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["int4", "fp4", "nf4"])
@pytest.mark.parametrize("tokens", [32, 1024])
def test_a_busy_chip_gives_the_bits_of_the_dequantised_experts(layout, tokens):
    """Programs that share tensor cores wait for them, which shows whether a product's operands stay intact."""
    x, gate_up, down, ids, weights = quantized_experts((tokens, 2048, 768, 64, 8), "cuda", torch.bfloat16, layout)
    expected = ops.moe_experts(x, ops.dequantize(gate_up), ops.dequantize(down), ids, weights)
    for _ in range(5):
        assert torch.equal(ops.moe_experts(x.requires_grad_(), gate_up, down, ids, weights), expected)


@pytest.mark.gpu
def test_dropout_at_real_shapes():
    keeps = {name: torch.rand(200, width, device="cuda") > 0.3 for name, width in (("gate_up", 2048), ("down", 768))}
    check_experts(quantized_experts((200, *QWEN), "cuda", torch.bfloat16, "int4"), BOTH, keeps=keeps)
