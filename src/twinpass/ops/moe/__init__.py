"""Mixtures of SwiGLU experts, with LoRA adapters kept factored inside the grouped products.

There are T tokens of hidden size H, and E experts of intermediate size I. Each token goes to k of the experts.
`moe_route` chooses them, and `moe_experts` runs them. `passes.py` shows how the kernels fit together.
"""

import torch
from torch import Tensor

from ..runtime.backend import EXACT, autocast_dtype, needs_grad, use_triton
from ..runtime.choice import announce_choice
from . import reference, sizes
from .arguments import ExpertLora, check_experts, check_lora, check_route, flatten_lora


def moe_route(logits: Tensor, k: int, *, normalize: bool = True, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Return the weights `[T, k]`, in at least fp32, and the ids `[T, k]` of each token's k likeliest experts.

    The weights are the softmax of `logits[T, E]`, or with `normalize`, of the chosen logits alone. They are
    differentiable.
    """
    check_route(logits, k)
    if not use_triton(backend, logits):
        return reference.route(logits, k, normalize)
    from .functions import MoERouteFunction

    logits = logits.contiguous()
    weights, ids = MoERouteFunction.apply(logits, None, k, normalize)
    imposed_ids = announce_choice(logits, ids)  # `parity` may impose the choice of the model that it compares with
    if imposed_ids is ids:
        return weights, ids
    return MoERouteFunction.apply(logits, imposed_ids.contiguous(), k, normalize)


def moe_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    lora: ExpertLora | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return `sum_j topk_weights[t, j] * expert(topk_ids[t, j])(x[t])` for each token t of `x[T, H]`, as `[T, H]`.

    `gate_up` is `[E, 2 * I, H]`, gate first, and `down` is `[E, H, I]`. The ids and their weights are `[T, k]`, and an
    id outside `[0, E)` names no expert. The op is differentiable and deterministic.
    """
    dtype = autocast_dtype(x)
    if dtype is not None:
        with torch.autocast(x.device.type, enabled=False):
            return moe_experts(
                x.to(dtype), gate_up.to(dtype), down.to(dtype), topk_ids, topk_weights, lora=lora, backend=backend
            )
    check_experts(x, gate_up, down, topk_ids, topk_weights)
    gate_up_factors = None
    down_factors = None
    if lora is not None:
        check_lora(lora, x, down)
        gate_up_factors = lora.stacked()
        down_factors = lora.down
    if not use_triton(backend, x):
        return reference.experts(x, gate_up, down, topk_ids, topk_weights, gate_up_factors, down_factors)
    from . import functions, kernels_decode, passes

    x = x.contiguous()
    gate_up = gate_up.contiguous()
    down = down.contiguous()
    topk_ids = topk_ids.contiguous()
    topk_weights = topk_weights.contiguous()
    gate_up_lora = flatten_lora(gate_up_factors)
    down_lora = flatten_lora(down_factors)
    if needs_grad(x, gate_up, down, topk_weights, gate_up_lora.a, gate_up_lora.b, down_lora.a, down_lora.b):
        return functions.MoEExpertsFunction.apply(x, gate_up, down, topk_ids, topk_weights, *gate_up_lora, *down_lora)

    # The decoding kernels take no adapters, and their bits differ from those of the grouped products.
    may_decode = gate_up_factors is None and down_factors is None and backend != EXACT
    if may_decode and sizes.uses_decode_kernels(tokens=x.shape[0], k=topk_ids.shape[1], experts=len(down)):
        return kernels_decode.moe_decode(x, gate_up, down, topk_ids, topk_weights)
    for_backward = False
    (y,) = passes.moe_forward(x, gate_up, down, topk_ids, topk_weights, *gate_up_lora, *down_lora, for_backward)
    return y
