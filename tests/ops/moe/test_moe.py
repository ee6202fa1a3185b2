"""The MoE kernels against their twins: the experts with and without adapters, and the router."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.moe import experts, factors, with_lora
from tests.support.rule import check_op, each_device, error, everywhere
from twinpass import ops
from twinpass.ops.moe import kernels_route, sizes
from twinpass.ops.moe.kernels_route import moe_sort

BOTH = {"gate_up": 4, "down": 3}  # the ranks of adapters on both weights
ODD = (91, 16, 3, 11, 2)  # tokens, H, I, experts, k
SMALL_LAYER = (40, 24, 5, 2)  # H, I, experts, k
SMALL = (9, *SMALL_LAYER)
# The positions of the tensors in a call of `with_lora(BOTH)`.
X, GATE_UP, DOWN, TOPK_IDS, TOPK_WEIGHTS, GATE_UP_A, GATE_UP_B, DOWN_A, DOWN_B = range(9)


def check_experts(tensors, ranks, grad=True, factor_dtype=None, **options):
    """Check `moe_experts` on these five tensors, with random adapters of these ranks."""
    check_op(with_lora(ranks, **options), [*tensors, *factors(tensors[DOWN], ranks, factor_dtype)], grad)


def test_the_twin_is_the_definition_with_merged_weights():
    tensors = experts(*SMALL, dtype=torch.float64)
    x, gate_up, down, ids, weights = tensors
    ranks = {"gate": 3, "up": 2, "gate_up": 1, "down": 3}
    scales = {"gate": 2, "up": 0.5, "gate_up": 1, "down": 3}
    a_and_b = factors(down, ranks)
    delta = {name: scales[name] * b @ a for name, a, b in zip(ranks, a_and_b[::2], a_and_b[1::2], strict=True)}
    merged_gate_up = gate_up + delta["gate_up"] + torch.cat([delta["gate"], delta["up"]], 1)
    merged_down = down + delta["down"]
    gate, up = torch.einsum("tkoh,th->tko", merged_gate_up[ids], x).chunk(2, 2)
    truth = torch.einsum("tk,tkhi,tki->th", weights.double(), merged_down[ids], F.silu(gate) * up)
    twin = partial(with_lora(ranks, scales), backend="torch")
    assert error(twin(*tensors, *a_and_b), truth) < 1e-13
    inputs = [tensor if tensor is ids else tensor.double().requires_grad_() for tensor in (*tensors, *a_and_b)]
    assert torch.autograd.gradcheck(twin, inputs, fast_mode=True)


@everywhere
@pytest.mark.parametrize(("shape", "ranks"), [(ODD, BOTH), ((70, 150, 70, 3, 3), {}), (SMALL, {"gate_up": 40})])
def test_any_sizes(device, dtype, shape, ranks):
    check_experts(experts(*shape, device, dtype), ranks)


@each_device
@pytest.mark.parametrize("ranks", [{"gate": 3}, {"up": 3}, {"down": 3}, {"gate": 3, "up": 2, "down": 3}])
def test_any_subset_with_its_own_scales(device, ranks):
    check_experts(experts(*SMALL, device), ranks, scales={"gate": 2.0, "up": 0.3})


@everywhere
def test_dropout_scales_by_token_and_fp32_factors(device, dtype):
    keeps = {name: torch.rand(9, width, device=device) > 0.3 for name, width in (("gate_up", 40), ("down", 24))}
    scales = {name: torch.randn(9, rank, device=device) for name, rank in BOTH.items()}
    check_experts(experts(*SMALL, device, dtype), BOTH, factor_dtype=torch.float32, keeps=keeps, scales=scales)


@each_device
@pytest.mark.parametrize("load", [sizes.SOME_ROWS, sizes.MANY_ROWS])
@pytest.mark.parametrize("tokens", [140, 170])  # Each expert's last rows fit the small tile, or do not.
def test_the_sizes_for_many_rows(device, load, tokens, monkeypatch):
    monkeypatch.setattr(sizes, "expert_load", lambda *_: load)
    check_experts(experts(tokens, 40, 136, 2, 2, device, torch.float16), BOTH)


@each_device
def test_experts_with_zero_one_and_two_segments(device, monkeypatch):
    tile = sizes.MoETile(rows=32, columns=16, depth=16, warps=4, stages=3)
    monkeypatch.setattr(sizes, "swiglu_backward", lambda *_, **__: tile)
    x, gate_up, down, _, weights = experts(65, *SMALL_LAYER, device)
    rows_by_expert = torch.tensor([33, 0, 32, 64, 1], device=device)
    ids = torch.arange(5, device=device).repeat_interleave(rows_by_expert).view(2, 65).T
    check_experts([x, gate_up, down, ids, weights], BOTH)


@each_device
@pytest.mark.parametrize(
    ("tokens", "count", "counts_at_once"),
    [(0, 5, None), (128, 32, None), (700, 128, None), (300, 4096, None), (700, 20, 64)],  # The last scans in two steps.
)
def test_the_sort_is_stable_and_leaves_out_pairs_without_an_expert(device, tokens, count, counts_at_once, monkeypatch):
    if counts_at_once:
        monkeypatch.setattr(kernels_route, "_COUNTS_AT_ONCE", counts_at_once)
    ids = torch.randint(-1, count + 2, (tokens, 2), device=device)
    ids[::7, 0] = 2**32  # which is 0 as an int32
    order, offsets = moe_sort(ids, count)
    sorted_ids, sorted_pairs = ids.flatten().sort(stable=True)
    has_expert = (sorted_ids >= 0) & (sorted_ids < count)
    expected_offsets = torch.searchsorted(sorted_ids[has_expert], torch.arange(count + 1, device=device))
    assert offsets.tolist() == expected_offsets.tolist()
    assert order[: offsets[-1]].tolist() == sorted_pairs[has_expert].tolist()


@each_device
@pytest.mark.parametrize("routing", ["one expert", "twice the same", "no expert"])
def test_lopsided_routing(device, routing):
    x, gate_up, down, ids, weights = experts(40, *SMALL_LAYER, device)
    if routing == "one expert":
        ids[:] = 3
    elif routing == "twice the same":
        ids[:] = ids[:, :1].clone()
    else:
        ids[::3, 0] = 5
        ids[::2, 1] = -1
    check_experts([x, gate_up, down, ids.int(), weights], BOTH)


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("tokens", [0, 1])
def test_experts_without_a_token_get_gradients_of_zero(device, backend, tokens):
    x, gate_up, down, ids, weights = experts(tokens, *SMALL_LAYER, device)
    a_and_b = factors(down, BOTH)
    trained = [tensor.requires_grad_() for tensor in (gate_up, down, *a_and_b)]
    y = with_lora(BOTH)(x, gate_up, down, ids, weights, *a_and_b, backend=backend)
    assert y.shape == (tokens, 40)
    for gradient in torch.autograd.grad(y, trained, torch.randn_like(y)):
        experts_with_gradient = gradient.flatten(1).any(1).nonzero()[:, 0]
        assert experts_with_gradient.tolist() == sorted(ids.flatten().tolist())


@each_device
@pytest.mark.parametrize("trained", [X, GATE_UP, DOWN, TOPK_WEIGHTS, GATE_UP_A, GATE_UP_B, DOWN_A, DOWN_B])
def test_one_input_alone_gets_the_same_gradient(device, trained):
    tensors = experts(3, 16, 16, 2, 2, device)
    tensors += factors(tensors[DOWN], BOTH)
    trained_tensor = tensors[trained].requires_grad_()
    kernel_y = with_lora(BOTH)(*tensors, backend="triton")
    twin_y = with_lora(BOTH)(*tensors, backend="torch")
    grad_output = twin_y.detach().sin()
    (kernel_grad,) = torch.autograd.grad(kernel_y, trained_tensor, grad_output)
    (twin_grad,) = torch.autograd.grad(twin_y, trained_tensor, grad_output)
    assert error(kernel_grad, twin_grad) < 1e-5


@everywhere
@pytest.mark.parametrize(
    ("shape", "ranks"), [((1, 72, 40, 7, 3), {}), ((2, 16, 3, 16, 2), {}), ((1, *SMALL_LAYER), BOTH)]
)
def test_one_token_steps(device, dtype, shape, ranks):
    tensors = experts(*shape, device, dtype)
    tensors[TOPK_IDS][0, 1] = len(tensors[DOWN])  # an id that names no expert
    check_experts(tensors, ranks, grad=False)


@each_device
def test_strided_inputs_autocast_and_torch_compile(device):
    tensors = experts(*SMALL, device)
    tensors += factors(tensors[DOWN], BOTH)
    tensors = [tensor.mT.contiguous().mT for tensor in tensors]
    trained = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]

    def output_and_gradients(run, backend):
        y = run(*tensors, backend=backend)
        grad_output = tensors[X].detach().to(y.dtype)
        return y, *torch.autograd.grad(y, trained, grad_output)

    run = with_lora(BOTH)
    truth = output_and_gradients(run, "torch")
    compiled = output_and_gradients(torch.compile(run, fullgraph=True, backend="aot_eager"), "triton")
    assert max(map(error, compiled, truth)) < 1e-5
    autocast = output_and_gradients(torch.autocast(device, torch.float16)(run), "triton")
    assert autocast[0].dtype == torch.float16
    assert 1e-5 < max(map(error, autocast, truth)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((8192, 2048, 768, 128, 8), torch.bfloat16),
        ((1000, 2048, 768, 128, 8), torch.bfloat16),
        ((3001, 1024, 512, 32, 8), torch.float16),
        ((300, 2048, 768, 16, 4), torch.float32),
    ],
)
def test_real_shapes_twice_with_the_same_bits_and_no_sync(shape, dtype):
    ranks = {"gate_up": 16, "down": 16}
    x, gate_up, down, ids, weights = experts(*shape, "cuda", dtype)
    # At most 32 experts stay, since the float64 twin must fit beside other tests.
    gate_up = gate_up[:32].clone()
    down = down[:32].clone()
    if len(x) > 1000:  # with fewer tokens, the ids from 32 on are left to name no expert
        ids %= 32
    check_experts([x, gate_up, down, ids, weights], ranks)
    check_experts([x[:1], gate_up, down, ids[:1] % 16, weights[:1]], ranks={}, grad=False)
    tensors = [x, gate_up, down, ids, weights, *factors(down, ranks)]
    trained = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [with_lora(ranks)(*tensors, backend="triton") for _ in range(2)]
        runs = [(y, *torch.autograd.grad(y, trained, grad_outputs=x)) for y in outputs]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    all_x, gate_up, down, ids, all_weights = experts(140_000, 2048, 1024, 16, 8, "cuda", torch.bfloat16)
    ranks = {"gate_up": 16, "down": 16}
    a_and_b = [factor.requires_grad_() for factor in factors(down, ranks)]
    grad_output = torch.zeros_like(all_x)
    grad_output[-500:].normal_()  # only the last tokens count, so the twin needs no others
    results = []
    for tokens, backend in ((slice(None), "triton"), (slice(-500, None), "torch")):
        x = all_x[tokens].detach().requires_grad_()
        weights = all_weights[tokens].detach().requires_grad_()
        y = with_lora(ranks)(x, gate_up, down, ids[tokens], weights, *a_and_b, backend=backend)
        gradients = torch.autograd.grad(y, [x, weights, *a_and_b], grad_output[tokens])
        results.append([tensor[-500:].clone() for tensor in (y, *gradients)])
    assert max(map(error, *results)) < 0.02


@everywhere
@pytest.mark.parametrize(("count", "k", "normalize"), [(11, 3, True), (128, 8, False), (300, 1, False)])
def test_routing(device, dtype, count, k, normalize):
    logits = (torch.rand(13, count, device=device).argsort(1) - count // 2) / 32  # no ties in any dtype
    check_op(partial(ops.moe_route, k=k, normalize=normalize), [logits.to(dtype)])


@each_device
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routing_of_ties_infinities_and_nan(device):
    logits = torch.tensor([[1, 2, 2, 2, 0], [-torch.inf] * 4 + [500], [0, 1, 2, torch.nan, 3]], device=device)
    weights, ids = ops.moe_route(logits, 2, backend="triton")
    assert ids.tolist() == [[1, 2], [4, 0], [3, 4]]
    assert weights[:2].tolist() == [[0.5, 0.5], [1, 0]]
    assert weights[2].isnan().all()


@pytest.mark.parametrize(
    ("position", "change", "cause"),
    [
        (X, lambda x: x[None], r"x must be floats \[tokens, hidden\]"),
        (GATE_UP, lambda gate_up: gate_up.mT, r"gate_up must have shape \[5, 48, 40\]"),
        (DOWN, lambda down: down.half(), "down must be torch.float32"),
        (DOWN, lambda down: down.to("meta"), "down must be on cpu"),
        (TOPK_IDS, lambda ids: ids.float(), "topk_ids must be int32 or int64"),
        (TOPK_IDS, lambda ids: ids[:4], r"topk_ids must have shape \[9, 2\]"),
        (TOPK_WEIGHTS, lambda weights: weights[:, :1], r"topk_weights must have shape \[9, 2\]"),
        (GATE_UP_A, lambda a: a[:4], r"lora.gate_up.a must have shape \[5, 4, 40\]"),
        (DOWN_B, lambda b: b[..., :2], r"lora.down.b must have shape \[5, 40, 3\]"),
    ],
)
def test_bad_arguments(position, change, cause):
    tensors = experts(*SMALL)
    tensors += factors(tensors[DOWN], BOTH)
    tensors[position] = change(tensors[position])
    with pytest.raises(ValueError, match=cause):
        with_lora(BOTH)(*tensors, backend="auto")


@pytest.mark.gpu
def test_exact_experts_have_the_same_bits_in_any_batch():
    shapes = (3000, 2048), (32, 1536, 2048), (32, 2048, 768), (3000, 32)
    x, gate_up, down, logits = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 8 for shape in shapes)
    weights, ids = ops.moe_route(logits, 4)
    whole = ops.moe_experts(x.detach().requires_grad_(), gate_up, down, ids, weights, backend="exact")
    for tokens in (1, 40, 300, 3000):
        part = ops.moe_experts(x[:tokens], gate_up, down, ids[:tokens], weights[:tokens], backend="exact")
        assert torch.equal(part, whole[:tokens])
