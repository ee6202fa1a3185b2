"""The inputs on which the MoE kernels are checked and compiled."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..quantized import QuantizedWeight, quantize
from ..quantized.quantizers import SCHEMES
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import moe_add_shared, moe_experts, moe_route, moe_wide_logits
from .arguments import ClampedSwiglu, ExpertLora, Factors, SharedExpert, SigmoidScoring


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield cases for the routers, the grouped products with both adapters, the decoding kernels and shared experts."""
    tokens = new.size(1000, 130)  # The sort counts its pairs first only if there are over 256.
    experts = new.size(32, 3)
    k = new.size(8, 2)
    hidden_size = new.size(1024, 40)
    intermediate_size = new.size(512, 24)
    rank = new.size(16, 3)

    def new_weight(outputs: int, inputs: int) -> Tensor:
        return new(experts, outputs, inputs, std=inputs**-0.5)

    def routed_tokens(count: int) -> tuple[Tensor, Tensor, Tensor]:
        topk_weights, topk_ids = torch.rand(count, experts, device=new.device).topk(k)
        return new(count, hidden_size), topk_ids, topk_weights

    gate_up = new_weight(2 * intermediate_size, hidden_size)
    down = new_weight(hidden_size, intermediate_size)
    gate_up_a = new_weight(rank, hidden_size)
    gate_up_b = new_weight(2 * intermediate_size, rank)
    down_a = new_weight(rank, intermediate_size)
    down_b = new_weight(hidden_size, rank)
    logits = torch.rand(tokens, 128, device=new.device).argsort(1) / 32  # these have no ties in any dtype

    yield Case("moe_route", partial(moe_route, k=8), [logits.to(new.dtype)])
    tensors = [*routed_tokens(tokens), gate_up, down, gate_up_a, gate_up_b, down_a, down_b]
    yield Case("moe_experts with LoRA", _experts_with_lora, tensors)
    yield Case("moe_experts, one token", _experts, [*routed_tokens(1), gate_up, down], grad=False)

    for scheme in SCHEMES:
        weights = (quantize(gate_up, scheme), quantize(down, scheme))
        # With fewer tokens, the routing weights' gradient has so few elements that it can miss its budget by chance.
        tensors = [*routed_tokens(new.size(200, 16)), gate_up_a, gate_up_b, down_a, down_b]
        yield Case(f"moe_experts with LoRA, {scheme}", partial(_quantized_experts, weights), tensors)
        run = partial(_quantized_experts, weights)
        yield Case(f"moe_experts, one token, {scheme}", run, [*routed_tokens(1)], grad=False)
    weights = (_with_input_order(quantize(gate_up, "int4")), _with_input_order(quantize(down, "int4")))
    run = partial(_quantized_experts, weights)
    yield Case("moe_experts with input orders", run, [*routed_tokens(new.size(200, 3))], grad=False)

    among_many = [new(270, 8), new.integers(1024, 270, 8)]  # So many pairs and experts take the sort's third kernel.
    yield Case("the sort of moe_experts", partial(_sorted_by_expert, experts=1024), among_many, grad=False)

    router_weight = new(128, hidden_size, std=hidden_size**-0.5)
    yield Case("moe_wide_logits", moe_wide_logits, [new(tokens, hidden_size), router_weight])
    yield Case("moe_wide_logits, one token", moe_wide_logits, [new(1, hidden_size), router_weight], grad=False)
    sigmoid_route = partial(moe_route, k=8, sigmoid=SigmoidScoring(groups=8, top_groups=4, scale=2.5))
    yield Case("moe_route with sigmoid scores", sigmoid_route, [logits[:32].to(new.dtype)])

    outputs = [new(tokens, hidden_size), new(tokens, hidden_size), new(tokens, 1)]
    yield Case("moe_add_shared", moe_add_shared, outputs)
    shared = [gate_up[0].clone(), down[0].clone(), new(1, hidden_size, std=hidden_size**-0.5)]
    tensors = [*routed_tokens(1), gate_up, down, *shared]
    yield Case("moe_experts with a shared expert, one token", _experts_with_shared, tensors, grad=False)

    transposed = [gate_up.mT.contiguous(), down.mT.contiguous()]
    biases = [new(experts, 2 * intermediate_size), new(experts, hidden_size)]
    tensors = [*routed_tokens(new.size(1000, 9)), *transposed, *biases]
    yield Case("moe_experts with biases and a clamp", _clamped_experts, tensors)
    tensors = [*routed_tokens(1), *transposed, *biases]
    yield Case("moe_experts with biases and a clamp, one token", _clamped_experts, tensors, grad=False)


def launch_at_real_shapes() -> None:
    """Launch every kernel at the sizes of Qwen3-30B-A3B: for inference at three loads, and for training.

    The other kinds of router and of expert run at the sizes of GLM-4.5-Air and of gpt-oss-20b.
    """
    for tokens in (1, 64, 1024):
        _run_layer(tokens, train=False)
    _run_layer(8192, train=True)
    _run_other_kinds(1, train=False)
    _run_other_kinds(8192, train=True)
    _run_quantized(decode_tokens=1, batch_tokens=256)
    _run_with_dropout(8192)


def launch_at_other_lengths() -> None:
    """Launch the kernels with token counts that choose the same tiles as those of `launch_at_real_shapes`."""
    for tokens in (3, 7, 600):
        _run_layer(tokens, train=False)
    _run_layer(3001, train=True)
    _run_other_kinds(2, train=False)
    _run_other_kinds(3001, train=True)
    _run_quantized(decode_tokens=3, batch_tokens=131)


def _run_layer(tokens: int, train: bool) -> None:
    """Route and run the experts on meta tensors. With `train`, add fp32 adapters and run the backward pass too."""
    experts = 128
    hidden_size = 2048
    intermediate_size = 768
    rank = 16

    def new_factors(outputs: int, inputs: int) -> Factors:
        a = meta_tensor(experts, rank, inputs, dtype=torch.float32).requires_grad_()
        b = meta_tensor(experts, outputs, rank, dtype=torch.float32).requires_grad_()
        return Factors(a, b, scale=0.7)

    logits = meta_tensor(tokens, experts).requires_grad_(train)
    x = meta_tensor(tokens, hidden_size).requires_grad_(train)
    gate_up = meta_tensor(experts, 2 * intermediate_size, hidden_size).requires_grad_(train)
    down = meta_tensor(experts, hidden_size, intermediate_size).requires_grad_(train)
    lora = None
    if train:
        lora = ExpertLora(
            gate_up=new_factors(2 * intermediate_size, hidden_size), down=new_factors(hidden_size, intermediate_size)
        )
    topk_weights, topk_ids = moe_route(logits, k=8, backend="triton")
    y = moe_experts(x, gate_up, down, topk_ids, topk_weights, lora=lora, backend="triton")
    if train:
        y.sum().backward()


def _run_other_kinds(tokens: int, train: bool) -> None:
    """Run a sigmoid router, a gated shared expert and gpt-oss's experts on meta tensors, with `train` both ways."""

    def new(*shape: int) -> Tensor:
        return meta_tensor(*shape).requires_grad_(train)

    x = new(tokens, 4096)
    logits = moe_wide_logits(x, new(128, 4096), backend="triton")
    scoring = SigmoidScoring(groups=8, top_groups=4, scale=2.5)
    selection_bias = meta_tensor(128, dtype=torch.float32)
    topk_weights, topk_ids = moe_route(logits, k=8, sigmoid=scoring, selection_bias=selection_bias, backend="triton")
    if train:
        y = moe_add_shared(x, new(tokens, 4096), new(tokens, 1), backend="triton")
        (y.sum() + topk_weights.sum()).backward()
    else:
        weights = [new(128, 2816, 4096), new(128, 4096, 1408), new(2816, 4096), new(4096, 1408), new(1, 4096)]
        _experts_with_shared(x, topk_ids, topk_weights, *weights, backend="triton")

    routing = [meta_tensor(tokens, 4, dtype=torch.int64), meta_tensor(tokens, 4, dtype=torch.float32)]
    routing[1].requires_grad_(train)
    weights = [new(32, 2880, 5760), new(32, 2880, 2880), new(32, 5760), new(32, 2880)]
    lora = None
    if train:
        lora = ExpertLora(
            gate_up=Factors(new(32, 16, 2880), new(32, 5760, 16)), down=Factors(new(32, 16, 2880), new(32, 2880, 16))
        )
    y = _clamped_experts(new(tokens, 2880), *routing, *weights, lora=lora, backend="triton")
    if train:
        y.sum().backward()


def _run_quantized(decode_tokens: int, batch_tokens: int) -> None:
    """Run Qwen3-30B-A3B's experts on meta tensors: in int4 for a few tokens, and in two formats for a batch."""

    def routed_tokens(tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        routing = (meta_tensor(tokens, 8, dtype=torch.int64), meta_tensor(tokens, 8, dtype=torch.float32))
        return meta_tensor(tokens, 2048), *routing

    def new_weight(format: str, outputs: int, inputs: int) -> QuantizedWeight:
        codes = meta_tensor(128, outputs, inputs, dtype=torch.uint8)
        scales = meta_tensor(128, outputs, inputs // 128)
        return QuantizedWeight.from_codes(
            format, codes, scales, group_size=128, dtype=scales.dtype, rounds_input=format == "fp8"
        )

    gate_up = new_weight("int4", 1536, 2048)
    down = new_weight("int4", 2048, 768)
    _quantized_experts((gate_up, down), *routed_tokens(decode_tokens), backend="triton")
    x, *routing = routed_tokens(batch_tokens)
    weights = (_with_input_order(gate_up), new_weight("fp8", 2048, 768))
    _quantized_experts(weights, x.requires_grad_(), *routing, backend="triton").sum().backward()


def _with_input_order(weight: QuantizedWeight) -> QuantizedWeight:
    """Return the experts' weight with a random order of its inputs for each expert."""
    keys = torch.rand(len(weight), weight.columns, device=weight.device)
    return weight.replace(input_order=keys.argsort().int())


def _quantized_experts(
    weights: tuple[QuantizedWeight, QuantizedWeight],
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *factors: Tensor,
    backend: str,
) -> Tensor:
    """Call `moe_experts` with gate_up and down, and if there are factors, with the a and b of each one's adapter."""
    lora = (
        ExpertLora(gate_up=Factors(factors[0], factors[1]), down=Factors(factors[2], factors[3])) if factors else None
    )
    return moe_experts(x, *weights, topk_ids, topk_weights, lora=lora, backend=backend)


def _run_with_dropout(tokens: int) -> None:
    """Take the gradient of an adapter with dropout on meta tensors. Masked rows reach the tensor cores in registers."""
    from .kernels import lora_shrink
    from .kernels_backward import weight_gradient
    from .kernels_tiles import SortedPairs

    pairs = SortedPairs(meta_tensor(tokens * 8, dtype=torch.int32), meta_tensor(129, dtype=torch.int32), k=8)
    x = meta_tensor(tokens, 2048)
    a = meta_tensor(128, 16, 2048)
    keep = meta_tensor(tokens, 2048, dtype=torch.bool)
    shrunk = lora_shrink(x, pairs, a, gather=True, keep=keep)
    weight_gradient(a, x, shrunk, pairs, gather=True, keep=keep, transpose=True)


def _sorted_by_expert(values: Tensor, topk_ids: Tensor, experts: int, backend: str) -> Tensor:
    """Return the pairs' `values[T, k]` in the order of the rows."""
    if backend == "torch":
        return values.flatten()[topk_ids.flatten().argsort(stable=True)]
    from .kernels_route import moe_sort

    order, _ = moe_sort(topk_ids, experts)
    return values.flatten()[order]


def _experts_with_shared(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *weights: Tensor, backend: str) -> Tensor:
    """Call `moe_experts`. The weights are gate_up and down, and then the fields of a `SharedExpert`."""
    gate_up, down, *shared = weights
    return moe_experts(x, gate_up, down, topk_ids, topk_weights, shared=SharedExpert(*shared), backend=backend)


def _clamped_experts(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *weights: Tensor, lora: ExpertLora | None = None, backend: str
) -> Tensor:
    """Call `moe_experts` as gpt-oss does. The weights are gate_up and down, transposed, and then their biases."""
    gate_up, down, gate_up_bias, down_bias = weights
    return moe_experts(
        x, gate_up, down, topk_ids, topk_weights, lora=lora,
        gate_up_bias=gate_up_bias, down_bias=down_bias, clamp=ClampedSwiglu(), transposed=True, backend=backend,
    )  # fmt: skip


def _experts(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, backend: str) -> Tensor:
    return moe_experts(x, gate_up, down, topk_ids, topk_weights, backend=backend)


def _experts_with_lora(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_a: Tensor,
    gate_up_b: Tensor,
    down_a: Tensor,
    down_b: Tensor,
    backend: str,
) -> Tensor:
    """Call `moe_experts` with the factors as separate tensors, so that their gradients are checked too."""
    lora = ExpertLora(gate_up=Factors(gate_up_a, gate_up_b), down=Factors(down_a, down_b))
    return moe_experts(x, gate_up, down, topk_ids, topk_weights, lora=lora, backend=backend)
