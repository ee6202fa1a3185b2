"""Mixtures of SwiGLU experts, with LoRA adapters kept factored inside the grouped products.

There are T tokens of hidden size H, and E experts of intermediate size I. Each token goes to k of the experts.
`moe_route` chooses them, and `moe_experts` runs them. `passes.py` shows how the kernels fit together.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ..fp8 import expect_fp8_tensor_cores
from ..quantized import QuantizedWeight, Weight
from ..runtime.backend import (
    EXACT,
    autocast_dtype,
    contiguous_or_none,
    expect,
    expect_floats,
    needs_grad,
    use_triton,
    wide,
)
from ..runtime.choice import announce_choice
from . import reference
from .arguments import (
    ClampedSwiglu,
    ExpertInputs,
    ExpertLora,
    SharedExpert,
    SigmoidScoring,
    check_clamp,
    check_experts,
    check_lora,
    check_route,
    check_shared_expert,
    check_shared_output,
    check_sigmoid_scoring,
    flatten_kind,
    flatten_lora,
)


def moe_wide_logits(x: Tensor, weight: Tensor, *, backend: str = "auto") -> Tensor:
    """Return a router's logits `x[T, H] @ weight[E, H].T` in at least fp32, even under autocast.

    Sigmoid scores lie close together, so rounding the logits to 16 bits would change which experts are chosen. The op
    is differentiable.
    """
    if x.ndim != 2 or not x.is_floating_point():
        raise ValueError(f"x must be floats [tokens, hidden], not {x.dtype} {list(x.shape)}")
    if weight.ndim != 2:
        raise ValueError(f"weight must be [experts, hidden], not {list(weight.shape)}")
    expect_floats("weight", weight, (weight.shape[0], x.shape[1]), x)
    if autocast_dtype(x) is not None:
        with torch.autocast(x.device.type, enabled=False):
            return moe_wide_logits(x, weight, backend=backend)
    if weight.dtype != x.dtype:
        x = wide(x)
        weight = weight.to(x.dtype)
    if not use_triton(backend, x):
        return reference.wide_logits(x, weight)
    from .functions import MoELogitsFunction

    return MoELogitsFunction.apply(x.contiguous(), weight.contiguous(), backend == EXACT)


def moe_route(
    logits: Tensor,
    k: int,
    *,
    normalize: bool = True,
    sigmoid: SigmoidScoring | None = None,
    selection_bias: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return the weights `[T, k]`, in at least fp32, and the ids `[T, k]` of each token's k likeliest experts.

    The weights are the softmax of `logits[T, E]`, or with `normalize`, of the chosen logits alone. They are
    differentiable.

    With `sigmoid`, they are the sigmoids of the chosen logits, divided by their sum if `normalize`, and then scaled.
    `selection_bias[E]` is added to those scores for the choice alone, and gets no gradient.
    """
    check_route(logits, k)
    if sigmoid is not None:
        return _route_sigmoid(logits, k, normalize, sigmoid, selection_bias, backend)
    if selection_bias is not None:
        raise ValueError("selection_bias is for a router with sigmoid scores; pass sigmoid=ops.SigmoidScoring()")
    if not use_triton(backend, logits):
        return reference.route(logits, k, normalize)
    from .functions import MoERouteFunction

    logits = logits.contiguous()
    weights, ids = MoERouteFunction.apply(logits, None, k, normalize)
    imposed_ids = announce_choice(logits, ids)  # `parity` may impose the choice of the model that it compares with
    if imposed_ids is ids:
        return weights, ids
    return MoERouteFunction.apply(logits, imposed_ids.contiguous(), k, normalize)


def _route_sigmoid(
    logits: Tensor, k: int, normalize: bool, scoring: SigmoidScoring, selection_bias: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    """Compute `moe_route` for sigmoid scores."""
    check_sigmoid_scoring(scoring, logits.shape[1], k)
    if selection_bias is not None:
        expect_floats("selection_bias", selection_bias, logits.shape[1:], logits)
    if not use_triton(backend, logits):
        return reference.route_sigmoid(logits, k, normalize, scoring, selection_bias)
    from .functions import MoESigmoidRouteFunction

    logits = logits.contiguous()
    bias = None if selection_bias is None else selection_bias.detach().contiguous()

    def route(imposed_groups: Tensor | None, imposed_ids: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        imposed = (contiguous_or_none(imposed_groups), contiguous_or_none(imposed_ids))
        return MoESigmoidRouteFunction.apply(logits, bias, *imposed, k, normalize, scoring)

    weights, ids, group_ids = route(None, None)
    if not has_torch_function_unary(ids):
        return weights, ids

    # `parity` may be watching. It is shown the twin's choices in the twin's order, and may impose others.
    scores = reference.selection_scores(logits, bias)
    imposed_groups = announce_choice(reference.group_scores(scores, scoring.groups), group_ids)
    if imposed_groups is not group_ids:
        weights, ids, _ = route(imposed_groups, None)
    imposed_ids = announce_choice(reference.mask_other_groups(scores, imposed_groups, scoring.groups), ids)
    if imposed_ids is not ids:
        weights, ids, _ = route(imposed_groups, imposed_ids)
    return weights, ids


def moe_experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    lora: ExpertLora | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    clamp: ClampedSwiglu | None = None,
    transposed: bool = False,
    shared: SharedExpert | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return `sum_j topk_weights[t, j] * expert(topk_ids[t, j])(x[t])` for each token t of `x[T, H]`, as `[T, H]`.

    `gate_up` is `[E, 2 * I, H]`, gate first, and `down` is `[E, H, I]`. The ids and their weights are `[T, k]`, and an
    id outside `[0, E)` names no expert. The op is differentiable and deterministic.

    The biases are `[E, 2 * I]` and `[E, H]`, and `clamp` takes the place of SwiGLU. With `transposed` the weights lie
    as gpt-oss has them: `gate_up` is `[E, H, 2 * I]` and `down` is `[E, I, H]`, and the outputs of gate and up
    alternate, also in their bias and in the b of `lora.gate_up`. A `shared` expert's output is added to the result.

    Any of the weights may be a `QuantizedWeight`. That gets no gradient, and is `[E, out, in]` even with `transposed`.
    """
    dtype = autocast_dtype(x)
    if dtype is not None:

        def cast(weight: Any) -> Any:
            return weight.to(dtype) if isinstance(weight, Tensor) else weight

        if shared is not None:
            shared = SharedExpert(*map(cast, shared))
        with torch.autocast(x.device.type, enabled=False):
            return moe_experts(
                x.to(dtype), cast(gate_up), cast(down), topk_ids, topk_weights,
                lora=lora, gate_up_bias=cast(gate_up_bias), down_bias=cast(down_bias), clamp=clamp,
                transposed=transposed, shared=shared, backend=backend,
            )  # fmt: skip
    expert_sizes = check_experts(x, gate_up, down, topk_ids, topk_weights, transposed)
    expect("gate_up_bias", gate_up_bias, (expert_sizes.experts, 2 * expert_sizes.intermediate), x, x.dtype)
    expect("down_bias", down_bias, (expert_sizes.experts, expert_sizes.hidden), x, x.dtype)
    if clamp is not None:
        check_clamp(clamp)
    if shared is not None:
        check_shared_expert(shared, x)
    gate_up_factors = None
    down_factors = None
    if lora is not None:
        check_lora(lora, x, expert_sizes)
        gate_up_factors = lora.stacked(interleaved=transposed)
        down_factors = lora.down
    if not use_triton(backend, x):
        y = reference.experts(
            x, gate_up, down, topk_ids, topk_weights, gate_up_factors, down_factors,
            gate_up_bias=gate_up_bias, down_bias=down_bias, clamp=clamp, transposed=transposed,
        )  # fmt: skip
        return _add_shared_expert(y, x, shared, backend)
    from . import decoding, functions, launchers

    if any(isinstance(weight, QuantizedWeight) and weight.rounds_input for weight in (gate_up, down)):
        expect_fp8_tensor_cores(x.device)
    x = x.contiguous()
    base_inputs = (
        x,
        gate_up.contiguous(),
        down.contiguous(),
        topk_ids.contiguous(),
        topk_weights.contiguous(),
        contiguous_or_none(gate_up_bias),
        contiguous_or_none(down_bias),
    )
    inputs = ExpertInputs(
        *base_inputs, *flatten_lora(gate_up_factors), *flatten_lora(down_factors), *flatten_kind(transposed, clamp)
    )
    if needs_grad(*base_inputs, inputs.gate_up_a, inputs.gate_up_b, inputs.down_a, inputs.down_b):
        y = functions.experts_with_gradients(inputs)
    elif backend != EXACT and decoding.suits_inputs(inputs):  # Its bits differ from those of the grouped products.
        if shared is not None and decoding.takes_shared_expert(inputs, shared):
            return decoding.forward(inputs, shared=shared)
        y = decoding.forward(inputs, shared=None)
    else:
        y = launchers.forward(inputs)
    return _add_shared_expert(y, x, shared, backend)


def _add_shared_expert(routed: Tensor, x: Tensor, shared: SharedExpert | None, backend: str) -> Tensor:
    """Return the routed experts' output `[T, H]` plus that of the shared expert for `x[T, H]`, if there is one."""
    if shared is None:
        return routed
    from ..matmul import linear, linear_parts  # The dense ops import this package.

    activations = linear(x, shared.gate_up, gated=True, backend=backend)
    shared_output = linear_parts(activations, shared.down, backend=backend)
    gate_logits = None if shared.gate is None else linear(x, shared.gate, backend=backend)
    return moe_add_shared(routed, shared_output, gate_logits, backend=backend)


def moe_add_shared(
    routed: Tensor, shared: Tensor, gate_logits: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """Return `routed[T, H] + sigmoid(gate_logits[T, 1]) * shared[T, H]`, or without a gate, the plain sum.

    `shared` may also be the parts `[S, T, H]` from `linear_parts`. The op is differentiable.
    """
    check_shared_output(routed, shared, gate_logits)
    if not use_triton(backend, routed):
        return reference.add_shared(routed, shared, gate_logits)
    from .functions import MoEAddSharedFunction

    if shared.ndim == 3 and needs_grad(shared, gate_logits):  # The backward kernel takes no parts.
        shared = shared.sum(0).to(routed.dtype)
    return MoEAddSharedFunction.apply(routed.contiguous(), shared.contiguous(), contiguous_or_none(gate_logits))
