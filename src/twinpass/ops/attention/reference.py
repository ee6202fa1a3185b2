"""The plain PyTorch twins of the attention kernels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide
from .batch import PagedBatch, Partial, WindowBatch, visibility

MAX_SCORES_AT_ONCE = 1 << 22  # `partial_attention` takes its queries in slices that have about this many scores.
MASKED_QUERIES_AT_ONCE = 512  # `packed_attention` takes this many of a sequence's queries where it needs a mask.


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: tuple[int, ...],
    scale: float | None,
    dropout: float = 0.0,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    query_counts: tuple[int, ...] | None = None,
) -> Tensor:
    """Attend within sequences of these `lengths`, packed in `q[T, q_heads, D]` and `k` and `v` `[T, kv_heads, D]`.

    With `query_counts`, q and the result hold only that many of each sequence's last tokens.
    """
    counts = lengths if query_counts is None else query_counts

    def attend(q: Tensor, k: Tensor, v: Tensor, sequences: int) -> Tensor:
        """Attend within this many packed sequences of one length."""
        count = len(q) // sequences
        length = len(k) // sequences
        q, k, v = (x.unflatten(0, (sequences, len(x) // sequences)).transpose(1, 2) for x in (q, k, v))
        if q.is_cuda and q.dtype.itemsize > 2:
            # Torch's only fp32 kernel that does not store the scores takes no grouped heads.
            group_size = q.shape[1] // k.shape[1]
            k = k.repeat_interleave(group_size, 1)
            v = v.repeat_interleave(group_size, 1)
        if count and (count < length or not is_plain_causal(length, window, softcap, sinks)):
            out = torch.cat([attend_slice(q, k, v, first) for first in range(0, count, MASKED_QUERIES_AT_ONCE)], 2)
        else:
            out = F.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=q.shape != k.shape
            )
        return out.transpose(1, 2).flatten(0, 1)

    def attend_slice(q: Tensor, k: Tensor, v: Tensor, first_query: int) -> Tensor:
        """Attend one slice of the queries to the keys that it can see. The tensors are `[sequences, heads, T, D]`."""
        positions = torch.arange(k.shape[2], device=q.device)
        first_position = k.shape[2] - q.shape[2] + first_query
        end_position = first_position + MASKED_QUERIES_AT_ONCE
        queries = slice(first_query, first_query + MASKED_QUERIES_AT_ONCE)
        keys = slice(0 if window is None else max(first_position - window + 1, 0), end_position)
        visible = visibility(positions[first_position:end_position], positions[keys], window)
        return _attend_masked(q[:, :, queries], k[:, :, keys], v[:, :, keys], visible, scale, softcap, sinks, dropout)

    if len(set(lengths)) == len(set(counts)) == 1:
        return attend(q, k, v, sequences=len(lengths))
    qkv_by_sequence = zip(q.split(list(counts)), k.split(list(lengths)), v.split(list(lengths)), strict=True)
    return torch.cat([attend(q, k, v, sequences=1) for q, k, v in qkv_by_sequence])


def is_plain_causal(length: int, window: int | None, softcap: float | None, sinks: Tensor | None) -> bool:
    """Return whether torch's fused causal attention computes these options on sequences of at most this length."""
    return softcap is None and sinks is None and (window is None or length <= window)


def paged_attention(
    q: Tensor, cache: Tensor, batch: PagedBatch, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attend `q[T, q_heads, D]` to `cache[2, pages, kv_heads, block_size, D]`, by gathering each group's keys."""
    head_dim = q.shape[2]
    out = torch.empty_like(q)
    for query_rows, key_rows, visible in batch.groups:
        k, v = (
            half.view(-1, head_dim).index_select(0, key_rows.flatten()).view(*key_rows.shape, head_dim)
            for half in cache
        )
        queries = q[query_rows].transpose(1, 2)
        out[query_rows] = _attend_masked(queries, k, v, visible, scale, softcap, sinks).transpose(1, 2)
    return out


def _attend_masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend `q[B, q_heads, T, D]` to `k` and `v` `[B, kv_heads, keys, D]` under the mask `visible[..., T, keys]`."""
    if softcap is None and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, visible, dropout, scale=scale, enable_gqa=q.shape != k.shape)
    _, q_heads, _, head_dim = q.shape
    k, v = (wide(x).repeat_interleave(q_heads // x.shape[1], 1) for x in (k, v))
    scores = wide(wide(q) @ k.mT) * (head_dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is None:
        weights = scores.softmax(3)
    else:  # A sink is one more score, whose value is zero.
        sink_scores = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
        weights = torch.cat([scores, sink_scores], 3).softmax(3)[..., :-1]
    rounded_weights = F.dropout(weights, dropout).to(q.dtype)
    return (wide(rounded_weights) @ v).to(q.dtype)


def gate_output(attended: Tensor, gate: Tensor) -> Tensor:
    """Return `attended * sigmoid(gate)`, both `[T, heads, D]`, rounded once."""
    return (wide(attended) * wide(gate).sigmoid()).to(attended.dtype)


def partial_attention(q: Tensor, cache: Tensor, batch: WindowBatch, so_far: Partial, scale: float) -> None:
    """Merge the attention of `q[T, q_heads, D]` to the batch's windows into `so_far`, in place."""
    for row, count, position, key_count, pages in batch.windows:
        window_cache = wide(cache[:, torch.from_numpy(pages).long()])
        k, v = window_cache.transpose(1, 2).flatten(2, 3)[:, :, :key_count]  # each [kv_heads, keys, D]
        slice_size = max(MAX_SCORES_AT_ONCE // (q.shape[1] * key_count), 1)
        for first in range(0, count, slice_size):
            rows = slice(row + first, row + min(first + slice_size, count))
            numerator, row_max, denominator = _attend_unnormalized(wide(q[rows]), k, v, position + first, scale)
            old_lse = so_far.sums[rows, :, None]
            new_lse = torch.logaddexp2(old_lse, row_max + denominator.log2())
            so_far.out[rows] = so_far.out[rows] * (old_lse - new_lse).exp2() + numerator * (row_max - new_lse).exp2()
            so_far.sums[rows] = new_lse[:, :, 0]


def _attend_unnormalized(q: Tensor, k: Tensor, v: Tensor, position: int, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Attend `q[T, q_heads, D]` to `k` and `v` `[kv_heads, keys, D]`, with query i seeing keys up to `position + i`.

    Return the softmax's numerator `[T, q_heads, D]`, the largest score in base 2 that was subtracted `[T, q_heads, 1]`
    and the softmax's denominator `[T, q_heads, 1]`.
    """
    kv_heads, key_count, _ = k.shape
    tokens = len(q)
    grouped_q = q.unflatten(1, (kv_heads, -1)) * (scale * math.log2(math.e))
    visible_keys = min(key_count, position + tokens)
    scores = torch.einsum("thgd,hkd->htgk", grouped_q, k[:, :visible_keys])
    is_future = torch.ones(tokens, visible_keys, dtype=torch.bool, device=q.device).triu(position + 1)
    row_max = scores.masked_fill_(is_future[:, None], -torch.inf).amax(3, keepdim=True)
    weights = scores.sub_(row_max).exp2_()
    numerator = torch.einsum("htgk,hkd->thgd", weights, v[:, :visible_keys]).flatten(1, 2)
    denominator = weights.sum(3, keepdim=True)
    return numerator, row_max.transpose(0, 1).flatten(1, 2), denominator.transpose(0, 1).flatten(1, 2)
