"""The twins of the MoE kernels, in plain PyTorch.

As in the kernels, a pair is a token with one of its k experts, and the rows are the pairs sorted by expert.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.reference import swiglu
from ..runtime.backend import wide
from .arguments import Factors


def route(logits: Tensor, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    """Return the weights and the ids, both `[T, k]`, of the k largest of each token's `logits[T, E]`."""
    top_logits, ids = wide(logits).topk(k)
    if normalize:
        return top_logits.softmax(1), ids
    return wide(logits).softmax(1).gather(1, ids), ids


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_lora: Factors | None,
    down_lora: Factors | None,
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
    gate, up = _project(rows, gate_up, gate_up_lora, rows_per_expert, row_tokens).chunk(2, 1)
    activations = (swiglu(wide(gate), up) * topk_weights.flatten()[row_pairs, None]).to(x.dtype)
    row_outputs = _project(activations, down, down_lora, rows_per_expert, row_tokens)
    pair_outputs = x.new_zeros(tokens * k, x.shape[1]).index_copy(0, row_pairs, row_outputs)
    return wide(pair_outputs).unflatten(0, (tokens, k)).sum(1).to(x.dtype)


def _project(
    rows: Tensor, weight: Tensor, lora: Factors | None, rows_per_expert: list[int], row_tokens: Tensor
) -> Tensor:
    """Apply to `rows[rows, in]` their experts' `weight[E, out, in]` and adapter. `row_tokens` is each row's token."""
    y = _grouped_linear(rows, weight, rows_per_expert)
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
