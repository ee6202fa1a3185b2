from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.moe import experts, factors, with_lora
from tests.support.rule import check_op, each_device, error, everywhere
from twinpass import ops
from twinpass.ops.moe import sizes

BOTH = {"gate_up": 4, "down": 3}
ODD = (91, 16, 3, 11, 2)  # tokens, H, I, experts, k
SMALL = (9, 40, 24, 5, 2)


def check(tensors, ranks, grad=True, dtype=None, **options):
    check_op(with_lora(ranks, **options), [*tensors, *factors(tensors[2], ranks, dtype)], grad)


def test_the_twin_is_the_definition_with_merged_weights():
    x, gate_up, down, ids, weights = tensors = experts(*SMALL, dtype=torch.float64)
    ranks, scales = {"gate": 3, "up": 2, "gate_up": 1, "down": 3}, {"gate": 2, "up": 0.5, "gate_up": 1, "down": 3}
    own = factors(down, ranks)
    delta = {name: scales[name] * b @ a for name, a, b in zip(ranks, own[::2], own[1::2], strict=True)}
    merged = gate_up + delta["gate_up"] + torch.cat([delta["gate"], delta["up"]], 1)
    gate, up = torch.einsum("tkoh,th->tko", merged[ids], x).chunk(2, 2)
    truth = torch.einsum("tk,tkhi,tki->th", weights.double(), (down + delta["down"])[ids], F.silu(gate) * up)
    assert error(with_lora(ranks, scales)(*tensors, *own, backend="torch"), truth) < 1e-13
    inputs = [t if t is ids else t.double().requires_grad_() for t in (*tensors, *own)]
    assert torch.autograd.gradcheck(partial(with_lora(ranks, scales), backend="torch"), inputs, fast_mode=True)


@everywhere
@pytest.mark.parametrize(("shape", "ranks"), [(ODD, BOTH), ((70, 150, 70, 3, 3), {}), (SMALL, {"gate_up": 40})])
def test_any_sizes(device, dtype, shape, ranks):
    check(experts(*shape, device, dtype), ranks)


@each_device
@pytest.mark.parametrize("ranks", [{"gate": 3}, {"up": 3}, {"down": 3}, {"gate": 3, "up": 2, "down": 3}])
def test_any_subset_with_its_own_scales(device, ranks):
    check(experts(*SMALL, device), ranks, scales={"gate": 2.0, "up": 0.3})


@everywhere
def test_dropout_scales_by_token_and_fp32_factors(device, dtype):
    keeps = {name: torch.rand(9, width, device=device) > 0.3 for name, width in (("gate_up", 40), ("down", 24))}
    scales = {name: torch.randn(9, rank, device=device) for name, rank in BOTH.items()}
    check(experts(*SMALL, device, dtype), BOTH, dtype=torch.float32, keeps=keeps, scales=scales)


@each_device
@pytest.mark.parametrize("crowd", [1, 2])
def test_the_sizes_for_many_rows(device, crowd, monkeypatch):
    monkeypatch.setattr(sizes, "crowd", lambda *_: crowd)
    check(experts(150, 40, 136, 2, 2, device, torch.float16), BOTH)


@each_device
@pytest.mark.parametrize("routing", ["one expert", "twice the same", "no expert"])
def test_lopsided_routing(device, routing):
    tensors = experts(40, *SMALL[1:], device)
    if routing == "no expert":
        tensors[3][::3, 0], tensors[3][::2, 1] = 5, -1
    else:
        tensors[3][:] = 3 if routing == "one expert" else tensors[3][:, :1].clone()
    check([*tensors[:3], tensors[3].int(), tensors[4]], BOTH)


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("tokens", [0, 1])
def test_experts_without_a_token_get_gradients_of_zero(device, backend, tokens):
    tensors = experts(tokens, *SMALL[1:], device)
    trained = [t.requires_grad_() for t in (*tensors[1:3], *factors(tensors[2], BOTH))]
    y = with_lora(BOTH)(*tensors, *trained[2:], backend=backend)
    assert y.shape == (tokens, 40)
    for gradient in torch.autograd.grad(y, trained, torch.randn_like(y)):
        assert gradient.flatten(1).any(1).nonzero()[:, 0].tolist() == sorted(tensors[3].flatten().tolist())


@each_device
@pytest.mark.parametrize("trained", [0, 1, 2, 4, 5, 6, 7, 8])
def test_one_input_alone_gets_the_same_gradient(device, trained):
    tensors = experts(3, 16, 16, 2, 2, device)
    tensors += factors(tensors[2], BOTH)
    tensors[trained].requires_grad_()
    ys = [with_lora(BOTH)(*tensors, backend=backend) for backend in ("triton", "torch")]
    assert error(*(torch.autograd.grad(y, tensors[trained], ys[1].detach().sin())[0] for y in ys)) < 1e-5


@everywhere
@pytest.mark.parametrize(
    ("shape", "ranks"), [((1, 72, 40, 7, 3), {}), ((2, 16, 3, 16, 2), {}), ((1, *SMALL[1:]), BOTH)]
)
def test_one_token_steps(device, dtype, shape, ranks):
    tensors = experts(*shape, device, dtype)
    tensors[3][0, 1] = shape[3]
    check(tensors, ranks, False)


@each_device
def test_strided_inputs_autocast_and_torch_compile(device):
    tensors = experts(*SMALL, device)
    tensors = [t.mT.contiguous().mT for t in (*tensors, *factors(tensors[2], BOTH))]
    trained = [t.requires_grad_() for t in tensors if t.is_floating_point()]

    def results(run, backend):
        y = run(*tensors, backend=backend)
        return y, *torch.autograd.grad(y, trained, tensors[0].detach().to(y.dtype))

    truth, run = results(with_lora(BOTH), "torch"), with_lora(BOTH)
    compiled = results(torch.compile(run, fullgraph=True, backend="aot_eager"), "triton")
    assert max(map(error, compiled, truth)) < 1e-5
    mixed = results(torch.autocast(device, torch.float16)(run), "triton")
    assert (mixed[0].dtype, 1e-5 < max(map(error, mixed, truth)) < 5e-3) == (torch.float16, True)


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
    ranks, tensors = {"gate_up": 16, "down": 16}, experts(*shape, "cuda", dtype)
    tensors[1:3] = (weight[:32].clone() for weight in tensors[1:3])  # the float64 twin must fit beside other tests
    tensors[3] %= 32 if shape[0] > 1000 else 128
    check(tensors, ranks)
    check([tensors[0][:1], *tensors[1:3], tensors[3][:1] % 16, tensors[4][:1]], {}, False)
    tensors += factors(tensors[2], ranks)
    trained = [t.requires_grad_() for t in tensors if t.is_floating_point()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        ys = [with_lora(ranks)(*tensors, backend="triton") for _ in range(2)]
        runs = [(y, *torch.autograd.grad(y, trained, tensors[0])) for y in ys]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    tensors, results = experts(140_000, 2048, 1024, 16, 8, "cuda", torch.bfloat16), []
    ranks = {"gate_up": 16, "down": 16}
    own, cotangent = [t.requires_grad_() for t in factors(tensors[2], ranks)], torch.zeros_like(tensors[0])
    cotangent[-500:].normal_()
    for rows, backend in ((slice(None), "triton"), (slice(-500, None), "torch")):
        x, weights = (tensors[i][rows].detach().requires_grad_() for i in (0, 4))
        y = with_lora(ranks)(x, *tensors[1:3], tensors[3][rows], weights, *own, backend=backend)
        results.append([t[-500:].clone() for t in (y, *torch.autograd.grad(y, [x, weights, *own], cotangent[rows]))])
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
    assert (weights[:2].tolist(), bool(weights[2].isnan().all())) == ([[0.5, 0.5], [1, 0]], True)


@pytest.mark.parametrize(
    ("place", "change", "cause"),
    [
        (0, lambda x: x[None], r"x must be floats \[tokens, hidden\]"),
        (1, lambda w: w.mT, r"gate_up must have shape \[5, 48, 40\]"),
        (2, lambda w: w.half(), "down must be torch.float32"),
        (2, lambda w: w.to("meta"), "down must be on cpu"),
        (3, lambda ids: ids.float(), "topk_ids must be int32 or int64"),
        (3, lambda ids: ids[:4], r"topk_ids must have shape \[9, 2\]"),
        (4, lambda w: w[:, :1], r"topk_weights must have shape \[9, 2\]"),
        (5, lambda a: a[:4], r"lora.gate_up.a must have shape \[5, 4, 40\]"),
        (8, lambda b: b[..., :2], r"lora.down.b must have shape \[5, 40, 3\]"),
    ],
)
def test_bad_arguments(place, change, cause):
    tensors = experts(*SMALL)
    tensors += factors(tensors[2], BOTH)
    tensors[place] = change(tensors[place])
    with pytest.raises(ValueError, match=cause):
        with_lora(BOTH)(*tensors, backend="auto")


@pytest.mark.gpu
def test_exact_experts_have_the_same_bits_in_any_batch():
    shapes = (3000, 2048), (32, 1536, 2048), (32, 2048, 768), (3000, 32)
    x, gate_up, down, logits = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 8 for shape in shapes)
    weights, ids = ops.moe_route(logits, 4)
    whole = ops.moe_experts(x.detach().requires_grad_(), gate_up, down, ids, weights, backend="exact")
    for rows in (1, 40, 300, 3000):
        assert torch.equal(
            ops.moe_experts(x[:rows], gate_up, down, ids[:rows], weights[:rows], backend="exact"), whole[:rows]
        )
