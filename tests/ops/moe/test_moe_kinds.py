"""Routers and experts beyond Qwen3's: the twins against transformers, and the kernels against the twins."""

from functools import partial

import pytest
import torch
from transformers import Glm4MoeConfig, GptOssConfig
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from tests.support.moe import experts, factors
from tests.support.rule import check_op, each_device, error, everywhere
from twinpass import ops
from twinpass.ops.moe import moe_add_shared, moe_wide_logits, sizes
from twinpass.ops.moe.arguments import ClampedSwiglu, SharedExpert, SigmoidScoring
from twinpass.parity.common.choices import TopKMode

TIGHT_CLAMP = ClampedSwiglu(alpha=1.3, limit=1.5)  # which a good part of random values reach
GROUPED = SigmoidScoring(groups=3, top_groups=2, scale=2.5)


def biased_experts(shape, device="cpu", dtype=torch.float32, transposed=True, ranks=None):
    """Return the five tensors of `moe_experts`, the two biases, and an a and a b for each entry of `ranks`."""
    x, gate_up, down, ids, weights = experts(*shape, device, dtype)
    biases = [torch.randn(weight.shape[:2], device=device, dtype=dtype) for weight in (gate_up, down)]
    a_and_b = factors(down, ranks or {})
    if transposed:
        gate_up = gate_up.mT.contiguous()
        down = down.mT.contiguous()
    return [x, gate_up, down, ids, weights, *biases, *a_and_b]


def run_biased(x, gate_up, down, ids, weights, gate_up_bias, down_bias, *a_and_b, names=(), backend, **options):
    """Call `moe_experts` on the tensors of `biased_experts`. `names` are the keys of its `ranks`."""
    pairs = zip(names, a_and_b[::2], a_and_b[1::2], strict=True)
    lora = ops.ExpertLora(**{name: ops.Factors(a, b, scale=0.7) for name, a, b in pairs})
    options = {"clamp": TIGHT_CLAMP, "transposed": True} | options
    return ops.moe_experts(
        x, gate_up, down, ids, weights,
        gate_up_bias=gate_up_bias, down_bias=down_bias, lora=lora, backend=backend, **options,
    )  # fmt: skip


def run_with_shared(x, gate_up, down, ids, weights, *shared, backend):
    return ops.moe_experts(x, gate_up, down, ids, weights, shared=SharedExpert(*shared), backend=backend)


def shared_weights(x, intermediate, has_gate):
    """Return the fields of a random `SharedExpert` for tokens like x."""
    hidden = x.shape[1]
    shapes = [(2 * intermediate, hidden), (hidden, intermediate), (1, hidden)][: 3 if has_gate else 2]
    return [torch.randn(shape, device=x.device, dtype=x.dtype) * shape[1] ** -0.5 for shape in shapes]


def distinct_logits(tokens, count, device, dtype=torch.float32):
    """Return logits without ties in any dtype."""
    return ((torch.rand(tokens, count, device=device).argsort(1) - count // 2) / 64).to(dtype)


def test_the_twin_is_transformers_gpt_oss_experts_with_merged_weights():
    ranks = {"gate": 3, "up": 2, "gate_up": 1, "down": 3}
    tensors = biased_experts((9, 40, 24, 5, 2), dtype=torch.float64, ranks=ranks)
    x, gate_up, down, ids, weights, gate_up_bias, down_bias, *a_and_b = tensors
    delta = {name: 0.7 * (b @ a).mT for name, a, b in zip(ranks, a_and_b[::2], a_and_b[1::2], strict=True)}
    gate_up_delta = delta["gate_up"] + torch.stack([delta["gate"], delta["up"]], 3).flatten(2)
    config = GptOssConfig(hidden_size=40, intermediate_size=24, num_local_experts=5, experts_implementation="eager")
    peer = GptOssExperts(config).double()
    peer.alpha, peer.limit = TIGHT_CLAMP
    merged = {"gate_up_proj": gate_up + gate_up_delta, "down_proj": down + delta["down"]}
    peer.load_state_dict(merged | {"gate_up_proj_bias": gate_up_bias, "down_proj_bias": down_bias})
    assert error(run_biased(*tensors, names=ranks, backend="torch"), peer(x, ids, weights.double())) < 1e-13


@everywhere
@pytest.mark.parametrize("ranks", [{}, {"gate_up": 4, "down": 3}])
def test_transposed_experts_with_biases_and_a_clamp(device, dtype, ranks):
    tensors = biased_experts((21, 40, 24, 3, 2), device, dtype, ranks=ranks)
    tensors[3][::4, 1] = -1  # an id that names no expert
    check_op(partial(run_biased, names=ranks), tensors)


@each_device
@pytest.mark.parametrize(
    ("transposed", "clamp", "ranks"),
    [(False, TIGHT_CLAMP, {"up": 2}), (True, None, {"gate": 3}), (True, TIGHT_CLAMP, {"gate_up": 40, "down": 40})],
)
def test_the_options_are_independent(device, transposed, clamp, ranks):
    tensors = biased_experts((5, 24, 16, 2, 2), device, transposed=transposed, ranks=ranks)
    check_op(partial(run_biased, names=ranks, transposed=transposed, clamp=clamp), tensors)


@each_device
def test_transposed_experts_with_the_sizes_for_many_rows(device, monkeypatch):
    monkeypatch.setattr(sizes, "expert_load", lambda *_: sizes.MANY_ROWS)
    ranks = {"gate_up": 4}
    tensors = biased_experts((140, 40, 136, 2, 2), device, torch.float16, ranks=ranks)
    check_op(partial(run_biased, names=ranks), tensors)


@each_device
@pytest.mark.parametrize("trained", [4, 5, 6], ids=["topk_weights", "gate_up_bias", "down_bias"])
def test_a_bias_or_the_routing_alone_gets_the_same_gradient(device, trained):
    tensors = biased_experts((3, 16, 16, 2, 2), device)
    trained_tensor = tensors[trained].requires_grad_()
    outputs = [run_biased(*tensors, backend=backend) for backend in ("triton", "torch")]
    gradients = [torch.autograd.grad(y, trained_tensor, tensors[0])[0] for y in outputs]
    assert error(*gradients) < 1e-5


@everywhere
@pytest.mark.parametrize("transposed", [True, False])
def test_one_token_steps_with_biases_and_a_clamp(device, dtype, transposed):
    tensors = biased_experts((1, 72, 40, 7, 3), device, dtype, transposed)
    tensors[3][0, 1] = 7  # an id that names no expert
    check_op(partial(run_biased, transposed=transposed), tensors, grad=False)


@everywhere
@pytest.mark.parametrize(("tokens", "intermediate", "has_gate"), [(2, 50, True), (1, 7, False), (5, 24, True)])
def test_a_shared_expert(device, dtype, tokens, intermediate, has_gate):
    tensors = experts(tokens, 32, 20, 16, 2, device, dtype)
    check_op(run_with_shared, [*tensors, *shared_weights(tensors[0], intermediate, has_gate)], grad=tokens > 2)


@everywhere
@pytest.mark.parametrize(("parts", "has_gate"), [((), True), ((), False), ((3,), True)])
def test_adding_a_shared_output(device, dtype, parts, has_gate):
    routed = torch.randn(3, 2100, device=device, dtype=dtype)
    shared = torch.randn(*parts, 3, 2100, device=device, dtype=torch.float32 if parts else dtype)
    tensors = [routed, shared, torch.randn(3, 1, device=device, dtype=dtype) if has_gate else None]
    check_op(moe_add_shared, tensors)
    check_op(moe_add_shared, tensors, grad=False)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("scoring", [SigmoidScoring(), GROUPED])
def test_the_twin_is_transformers_sigmoid_router(normalize, scoring):
    config = Glm4MoeConfig(
        hidden_size=16, n_routed_experts=15, num_experts_per_tok=4, norm_topk_prob=normalize,
        n_group=scoring.groups, topk_group=scoring.top_groups, routed_scaling_factor=scoring.scale,
    )  # fmt: skip
    peer = Glm4MoeTopkRouter(config)
    peer.load_state_dict({"weight": torch.randn(15, 16) / 4, "e_score_correction_bias": torch.randn(15) / 4})
    x = torch.randn(50, 16)
    _, true_weights, true_ids = peer(x)
    logits = moe_wide_logits(x, peer.weight)
    bias = peer.e_score_correction_bias
    weights, ids = ops.moe_route(logits, 4, normalize=normalize, sigmoid=scoring, selection_bias=bias)
    zeros = torch.zeros(50, 15)
    assert error(zeros.scatter(1, ids, weights), zeros.scatter(1, true_ids, true_weights)) < 1e-6


@everywhere
@pytest.mark.parametrize(
    ("count", "k", "normalize", "scoring"),
    [(15, 4, True, GROUPED), (160, 8, True, SigmoidScoring(scale=2.5)), (256, 8, False, SigmoidScoring(8, 4))],
)
def test_sigmoid_routing(device, dtype, count, k, normalize, scoring):
    bias = torch.randn(count, device=device) / 8 - 1  # Scores below 0 must still beat the experts of other groups.
    route = partial(ops.moe_route, k=k, normalize=normalize, sigmoid=scoring, selection_bias=bias)
    check_op(route, [distinct_logits(9, count, device, dtype)])


@each_device
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_sigmoid_routing_of_ties_infinities_and_nan(device):
    logits = torch.tensor([[0, 0, 1, 1, 1, 1], [-torch.inf] * 6, [5, 5, 5, 5, torch.nan, 0]], device=device)
    weights, ids = ops.moe_route(logits, 2, sigmoid=SigmoidScoring(3, 1), backend="triton")
    assert ids.tolist() == [[2, 3], [0, 1], [4, 5]]
    assert weights[:2].tolist() == [[0.5, 0.5], [0, 0]]
    assert weights[2].isnan().all()


@each_device
@pytest.mark.parametrize("imposed_k", [1, 3], ids=["groups", "experts"])
def test_parity_sees_and_imposes_the_same_choices_on_both_back_ends(device, imposed_k):
    logits = distinct_logits(6, 16, device)

    def route(backend):
        keys = []

        def take_the_next_options(key, choice):
            keys.append(key)
            return (choice.indices + 1) % choice.scores.shape[1] if key.shape[2] == imposed_k else None

        with TopKMode(take_the_next_options):
            return keys, *ops.moe_route(logits, 3, sigmoid=SigmoidScoring(4, 1), backend=backend)

    keys, weights, ids = route("triton")
    twin_keys, twin_weights, twin_ids = route("torch")
    assert keys == twin_keys
    assert torch.equal(ids, twin_ids)
    assert error(weights, twin_weights) < 1e-6
    assert not torch.equal(ids, ops.moe_route(logits, 3, sigmoid=SigmoidScoring(4, 1), backend="torch")[1])


@everywhere
@pytest.mark.parametrize("tokens", [2, 21])
def test_wide_logits_are_not_rounded(device, dtype, tokens):
    x = torch.randn(tokens, 300, device=device, dtype=dtype)
    weight = torch.randn(19, 300, device=device, dtype=dtype)
    check_op(moe_wide_logits, [x, weight])
    with torch.autocast(device, torch.float16):
        logits = moe_wide_logits(x, weight, backend="triton")
    assert error(logits, x.double() @ weight.double().T) < 2e-6


@pytest.mark.gpu
def test_exact_mode_has_the_same_bits_in_any_batch():
    x, gate_up, down, _, _, *biases = biased_experts((1500, 2880, 2880, 16, 4), "cuda", torch.bfloat16)
    shared = SharedExpert(*shared_weights(x, 512, has_gate=True))
    router_weight = torch.randn(16, 2880, device="cuda", dtype=torch.bfloat16) / 50

    def run(rows):
        logits = moe_wide_logits(rows, router_weight, backend="exact")
        weights, ids = ops.moe_route(logits, 4, sigmoid=SigmoidScoring(4, 2, 2.5), backend="exact")
        return logits, run_biased(rows, gate_up, down, ids, weights, *biases, shared=shared, backend="exact")

    whole = run(x.detach().requires_grad_())
    for tokens in (1, 100, 1500):
        assert all(torch.equal(part, all_rows[:tokens]) for part, all_rows in zip(run(x[:tokens]), whole, strict=True))


@pytest.mark.gpu
def test_biased_experts_have_the_same_bits_beside_an_adapter_that_no_token_takes():
    ranks = {"gate_up": 32, "down": 32}
    *base, gate_up_a, gate_up_b, down_a, down_b = biased_experts(
        (40, 256, 128, 4, 2), "cuda", torch.bfloat16, ranks=ranks
    )
    for a in (gate_up_a, down_a):
        a[:, :16] = 0
    run = partial(run_biased, *base, names=ranks, backend="exact")
    alone = run(gate_up_a[:, 16:], gate_up_b[..., 16:], down_a[:, 16:], down_b[..., 16:])
    assert torch.equal(run(gate_up_a, gate_up_b, down_a, down_b), alone)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2100])
def test_ten_of_512_experts_and_a_shared_one(tokens):
    """Qwen3-Next's counts, with experts that are narrow enough for the twin in float64."""
    check_op(partial(ops.moe_route, k=10), [distinct_logits(tokens, 512, "cuda", torch.bfloat16)])
    tensors = experts(tokens, 256, 128, 512, 10, "cuda", torch.bfloat16)
    check_op(run_with_shared, [*tensors, *shared_weights(tensors[0], 128, has_gate=True)], grad=tokens > 1)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 1100])
def test_experts_of_the_width_of_gpt_oss(tokens):
    ranks = {"gate_up": 16, "down": 16} if tokens > 1 else {}
    tensors = biased_experts((tokens, 2880, 2880, 3, 2), "cuda", torch.bfloat16, ranks=ranks)
    check_op(partial(run_biased, names=ranks, clamp=ClampedSwiglu()), tensors, grad=tokens > 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sigmoid": SigmoidScoring(groups=5)}, "groups must divide the 12 experts"),
        ({"sigmoid": SigmoidScoring(groups=12)}, "groups of at least 2"),
        ({"sigmoid": SigmoidScoring(groups=2, top_groups=3)}, "top_groups must be an integer from 1 to the 2"),
        ({"sigmoid": SigmoidScoring(groups=6)}, "k is 3, but 1 groups hold only 2 experts"),
        ({"sigmoid": SigmoidScoring(scale=0)}, "scale must be a positive number"),
        ({"sigmoid": True}, "sigmoid must be an ops.SigmoidScoring"),
        ({"sigmoid": SigmoidScoring(), "selection_bias": torch.zeros(11)}, r"selection_bias must have shape \[12\]"),
        ({"selection_bias": torch.zeros(12)}, "selection_bias is for a router with sigmoid scores"),
    ],
)
def test_bad_routers(options, cause):
    with pytest.raises(ValueError, match=cause):
        ops.moe_route(torch.randn(2, 12), 3, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"transposed": True}, r"down must have shape \[5, 40, 40\]"),
        ({"gate_up_bias": torch.zeros(5, 24)}, r"gate_up_bias must have shape \[5, 48\]"),
        ({"down_bias": torch.zeros(5, 40).half()}, "down_bias must be torch.float32"),
        ({"clamp": ClampedSwiglu(limit=-1)}, "clamp.limit must be positive"),
        (
            {"shared": SharedExpert(torch.zeros(8, 40), torch.zeros(40, 8))},
            r"shared.gate_up must have shape \[16, 40\]",
        ),
    ],
)
def test_bad_experts(options, cause):
    with pytest.raises(ValueError, match=cause):
        ops.moe_experts(*experts(9, 40, 24, 5, 2), **options)
