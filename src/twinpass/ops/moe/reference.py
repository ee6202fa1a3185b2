"""The twins of the MoE kernels, in plain PyTorch.

As in the kernels, a pair is a token with one of its k experts, and the rows are the pairs sorted by expert.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.reference import swiglu
from ..fp8 import reference as fp8_reference
from ..quantized import QuantizedWeight, Weight
from ..runtime.backend import wide
from .arguments import ClampedSwiglu, Factors, SigmoidScoring

SCORE_SUM_EPS = 1e-20  # keeps the weights finite if all the chosen sigmoids are 0, as in transformers


def wide_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x[T, H] @ weight[E, H].T`, computed in at least fp32."""
    return F.linear(wide(x), wide(weight))


def route(logits: Tensor, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    """Return the weights and the ids, both `[T, k]`, of the k largest of each token's `logits[T, E]`."""
    top_logits, ids = wide(logits).topk(k)
    if normalize:
        return top_logits.softmax(1), ids
    return wide(logits).softmax(1).gather(1, ids), ids


def route_sigmoid(
    logits: Tensor, k: int, normalize: bool, scoring: SigmoidScoring, selection_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the weights and the ids, both `[T, k]`, that a router with sigmoid scores gives for `logits[T, E]`.

    It makes the three top-k choices of transformers' routers in their order, so that `parity` can pair them.
    """
    scores = selection_scores(logits, selection_bias)
    group_ids = group_scores(scores, scoring.groups).topk(scoring.top_groups).indices
    ids = mask_other_groups(scores, group_ids, scoring.groups).topk(k).indices
    weights = wide(logits).gather(1, ids).sigmoid()
    if normalize:
        weights = weights / (weights.sum(1, keepdim=True) + SCORE_SUM_EPS)
    return weights * scoring.scale, ids


def selection_scores(logits: Tensor, selection_bias: Tensor | None) -> Tensor:
    """Return the scores `[T, E]` by which experts are chosen: the logits' sigmoids plus the bias `[E]`."""
    scores = wide(logits.detach()).sigmoid()
    return scores if selection_bias is None else scores + selection_bias.detach()


def group_scores(scores: Tensor, groups: int) -> Tensor:
    """Return `[T, groups]`: the sum of the two best `scores[T, E]` in each group."""
    return scores.unflatten(1, (groups, -1)).topk(2).values.sum(2)


def mask_other_groups(scores: Tensor, group_ids: Tensor, groups: int) -> Tensor:
    """Return `scores[T, E]` with minus infinity for the experts outside each token's groups `[T, top_groups]`."""
    is_chosen = scores.new_zeros(len(scores), groups, dtype=torch.bool).scatter(1, group_ids, True)
    return scores.unflatten(1, (groups, -1)).masked_fill(~is_chosen[:, :, None], -torch.inf).flatten(1)


def add_shared(routed: Tensor, shared: Tensor, gate_logits: Tensor | None) -> Tensor:
    """Return `routed + sigmoid(gate_logits) * shared`. The shapes are those of `moe_add_shared`."""
    shared = wide(shared.sum(0).to(routed.dtype) if shared.ndim == 3 else shared)
    if gate_logits is not None:
        shared = wide(gate_logits).sigmoid() * shared
    return (routed + shared).to(routed.dtype)


def clamped_swiglu(gate: Tensor, up: Tensor, clamp: ClampedSwiglu) -> Tensor:
    """Return the activation that `ClampedSwiglu` describes, in at least fp32. All three are `[..., I]`."""
    gate = wide(gate).clamp(max=clamp.limit)
    up = wide(up).clamp(-clamp.limit, clamp.limit)
    return gate * (clamp.alpha * gate).sigmoid() * (up + 1)


def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_lora: Factors | None,
    down_lora: Factors | None,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    clamp: ClampedSwiglu | None = None,
    transposed: bool = False,
) -> Tensor:
    """Return the weighted sum `[T, H]` of each token's experts. The shapes are those of `moe_experts`."""
    tokens, k = topk_ids.shape
    expert_count = len(gate_up)
    ids = topk_ids.flatten().long()
    ids = ids.where((ids >= 0) & (ids < expert_count), expert_count)  # pairs without an expert sort last
    rows_per_expert = ids.bincount(minlength=expert_count + 1).tolist()[:expert_count]
    row_pairs = ids.argsort(stable=True)[: sum(rows_per_expert)]
    row_tokens = row_pairs // k

    rows = x[:, None].expand(-1, k, -1).flatten(0, 1)[row_pairs]
    row_weights = topk_weights.flatten()[row_pairs, None]
    projected = _project(rows, _outputs_first(gate_up, transposed), gate_up_lora, rows_per_expert, row_tokens)
    if gate_up_bias is not None:
        projected = (projected + _bias_of_rows(gate_up_bias, rows_per_expert)).to(x.dtype)
    gate, up = projected.unflatten(1, (-1, 2)).unbind(2) if transposed else projected.chunk(2, 1)
    activated = swiglu(wide(gate), up) if clamp is None else clamped_swiglu(gate, up, clamp)
    activations = (activated * row_weights).to(x.dtype)
    row_outputs = _project(activations, _outputs_first(down, transposed), down_lora, rows_per_expert, row_tokens)
    if down_bias is not None:
        row_outputs = (row_outputs + _bias_of_rows(down_bias, rows_per_expert) * row_weights).to(x.dtype)
    pair_outputs = x.new_zeros(tokens * k, x.shape[1]).index_copy(0, row_pairs, row_outputs)
    return wide(pair_outputs).unflatten(0, (tokens, k)).sum(1).to(x.dtype)


def _outputs_first(weight: Weight, transposed: bool) -> Weight:
    """Return a view `[E, out, in]` of the experts' weight."""
    return weight.mT if transposed and isinstance(weight, Tensor) else weight


def _bias_of_rows(bias: Tensor, rows_per_expert: list[int]) -> Tensor:
    """Return each row's expert's `bias[E, out]` in at least fp32. Unlike indexing, it has a deterministic gradient."""
    return torch.cat([row.expand(count, -1) for row, count in zip(wide(bias).unbind(), rows_per_expert, strict=True)])


def _project(
    rows: Tensor, weight: Weight, lora: Factors | None, rows_per_expert: list[int], row_tokens: Tensor
) -> Tensor:
    """Apply to `rows[rows, in]` their experts' `weight[E, out, in]` and adapter. `row_tokens` is each row's token."""
    if isinstance(weight, Tensor):
        y = _grouped_linear(rows, weight, rows_per_expert)
    else:
        y = _QuantizedGroupedLinear.apply(rows, weight, rows_per_expert)
    if lora is None:
        return y
    kept_rows = rows if lora.keep is None else rows * lora.keep[row_tokens]
    shrunk = _grouped_linear(kept_rows, lora.a, rows_per_expert)
    scale = lora.scale[row_tokens] if isinstance(lora.scale, Tensor) else lora.scale
    shrunk = (shrunk * scale).to(rows.dtype)
    return y + _grouped_linear(shrunk, lora.b, rows_per_expert)


def _grouped_linear(rows: Tensor, weights: Tensor, rows_per_expert: list[int]) -> Tensor:
    """Multiply each expert's run of `rows[rows, in]` by the transpose of its matrix in `weights[E, out, in]`."""
    outputs = []
    for expert, (expert_rows, weight) in enumerate(zip(rows.split(rows_per_expert), weights.unbind(), strict=True)):
        if rows_per_expert[expert] or expert == 0:  # the first always runs, so that the weights always get a gradient
            outputs.append(F.linear(expert_rows, weight.to(rows.dtype)))
    return torch.cat(outputs)


class _QuantizedGroupedLinear(torch.autograd.Function):
    """Computes `_grouped_linear` for a quantised weight, of which both passes dequantise one expert at a time.

    Experts without rows are skipped. The gradient passes straight through any rounding of the rows.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: QuantizedWeight, rows_per_expert: list[int]) -> Tensor:
        ctx.weight = weight
        ctx.rows_per_expert = rows_per_expert
        outputs = [rows.new_empty(0, weight.shape[1])]
        for expert_rows, matrix in _with_their_matrices(rows, weight, rows_per_expert):
            if matrix.rounds_input:
                outputs.append(fp8_reference.linear(expert_rows, matrix))
            else:
                outputs.append(F.linear(expert_rows, matrix.dequantize(rows.dtype)))
        return torch.cat(outputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grads = [grad_output.new_empty(0, ctx.weight.in_features)]
        for expert_grad, matrix in _with_their_matrices(grad_output, ctx.weight, ctx.rows_per_expert):
            grads.append(expert_grad @ matrix.dequantize(grad_output.dtype))
        return torch.cat(grads), None, None


def _with_their_matrices(
    rows: Tensor, weight: QuantizedWeight, rows_per_expert: list[int]
) -> list[tuple[Tensor, QuantizedWeight]]:
    """Return the run of `rows` and the matrix of each expert that has any rows."""
    return [(run, weight.expert(expert)) for expert, run in enumerate(rows.split(rows_per_expert)) if len(run)]
