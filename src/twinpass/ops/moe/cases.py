"""The inputs on which the MoE kernels are checked and compiled."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import moe_experts, moe_route
from .arguments import ExpertLora, Factors


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a case each for the router, the grouped products with both adapters, and the decoding kernels."""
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


def launch_at_real_shapes() -> None:
    """Launch every kernel at the sizes of Qwen3-30B-A3B: for inference at three loads, and for training."""
    for tokens in (1, 64, 1024):
        _run_layer(tokens, train=False)
    _run_layer(8192, train=True)


def launch_at_other_lengths() -> None:
    """Launch the kernels with token counts that choose the same tiles as those of `launch_at_real_shapes`."""
    for tokens in (3, 7, 600):
        _run_layer(tokens, train=False)
    _run_layer(3001, train=True)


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
