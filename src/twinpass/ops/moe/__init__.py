"""Mixtures of SwiGLU experts, with LoRA kept factored inside the grouped products."""

import torch
from torch import Tensor

from ..runtime.backend import EXACT, autocast_dtype, contiguous_or_none, needs_grad, use_triton
from ..runtime.choice import announce_choice
from . import reference, sizes
from .checks import check_experts, check_lora, check_route
from .types import ExpertLora, Factors


def moe_route(logits: Tensor, k: int, *, normalize: bool = True, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """The weights `[T, k]`, in at least fp32, and the ids of each token's k likeliest experts. Differentiable.

    The weights are the softmax of `logits[T, E]`, or with `normalize`, of the chosen ones alone.
    """
    check_route(logits, k)
    if not use_triton(backend, logits):
        return reference.route(logits, k, normalize)
    from .functions import Route

    logits = logits.contiguous()
    weights, ids = Route.apply(logits, None, k, normalize)
    imposed = announce_choice(logits, ids)
    return (weights, ids) if imposed is ids else Route.apply(logits, imposed.contiguous(), k, normalize)


def moe_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor, *,
    lora: ExpertLora | None = None, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """`sum_j topk_weights[t, j] * expert(topk_ids[t, j])(x[t])` for `x[T, H]`. Differentiable and deterministic.

    `gate_up` is `[E, 2 * I, H]`, gate first, and `down` is `[E, H, I]`. An id outside `[0, E)` names no expert.
    """
    if (dtype := autocast_dtype(x)) is not None:
        with torch.autocast(x.device.type, enabled=False):
            narrow = x.to(dtype), gate_up.to(dtype), down.to(dtype)
            return moe_experts(*narrow, topk_ids, topk_weights, lora=lora, backend=backend)
    check_experts(x, gate_up, down, topk_ids, topk_weights)
    lora_in = lora_out = None
    if lora is not None:
        check_lora(lora, x, down)
        lora_in, lora_out = lora.stacked(), lora.down
    if not use_triton(backend, x):
        return reference.experts(x, gate_up, down, topk_ids, topk_weights, lora_in, lora_out)
    from . import functions, kernels_decode, passes

    tensors = [tensor.contiguous() for tensor in (x, gate_up, down, topk_ids, topk_weights)]
    adapters = *_unpacked(lora_in), *_unpacked(lora_out)
    if needs_grad(x, gate_up, down, topk_weights, *adapters[:2], *adapters[5:7]):
        return functions.Experts.apply(*tensors, *adapters)
    plain = lora_in is None and lora_out is None and backend != EXACT
    if plain and sizes.by_pairs(x.shape[0], topk_ids.shape[1], len(down)):
        return kernels_decode.moe_by_pairs(*tensors)
    return passes.moe_forward(*tensors, *adapters, False)[0]


def _unpacked(lora: Factors | None) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, float]:
    """As `passes` takes an adapter."""
    if lora is None:
        return None, None, None, None, 1.0
    a, b, scale, keep = lora
    scales, scale = (scale.contiguous(), 1.0) if isinstance(scale, Tensor) else (None, float(scale))
    return a.contiguous(), b.contiguous(), contiguous_or_none(keep), scales, scale
