"""Causal grouped-query attention, in three forms that share their kernels.

- `causal_attention` takes whole sequences, and is differentiable. Training uses it.
- `paged_attention` reads a paged KV cache, for prefill and decode in one batch. The engine uses it.
- `partial_attention` takes the keys in parts, for a cache that does not fit the GPU.

The first two take a sliding window, a soft cap and sinks. `gate_output` is the gate that some models put after them.

The plain Triton kernels run on every card and in the interpreter. On Hopper, those in `kernels_hopper*.py` take their
place for the commonest heads, in `causal_attention` and for the prompts of `paged_attention`.

T is the number of query tokens and D the head size.
"""

from functools import lru_cache

from torch import Tensor

from ..runtime.backend import (
    autocast_dtype,
    contiguous_or_none,
    expect,
    expect_exact,
    needs_grad,
    use_triton,
    wide_dtype,
)
from ..runtime.packing import Boundaries, sequence_lengths
from . import reference
from .batch import AttentionShape, PackedBatch, PagedBatch, Partial, WindowBatch, check_window

__all__ = [
    "MAX_HEAD_DIM",
    "PackedBatch",
    "PagedBatch",
    "Partial",
    "WindowBatch",
    "causal_attention",
    "gate_output",
    "packed_causal_attention",
    "paged_attention",
    "partial_attention",
]

MAX_HEAD_DIM = 256
MAX_SOFTCAP = 1000  # A cap multiplies the error of the kernels' tanh, which is about 1e-7.

_cached_packed_batch = lru_cache(16)(PackedBatch.build)  # Every layer of a step asks for the same one.


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens: Boundaries = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attend `q[B, T, q_heads, D]` to `k` and `v` `[B, T, kv_heads, D]`, and return a tensor shaped like `q`.

    `kv_heads` must divide `q_heads`. With `cu_seqlens`, B is 1 and sequence i is the tokens from `cu_seqlens[i]` to
    `cu_seqlens[i + 1]`. The scale defaults to `D ** -0.5`. It is differentiable, and its gradients are deterministic.

    With a `window`, a token sees itself and the `window - 1` before it. A `softcap` turns each scaled score s into
    `softcap * tanh(s / softcap)`. `sinks[q_heads]` adds to each head's softmax one more score, whose value is zero.
    """
    if q.ndim != 4 or k.ndim != 4 or not q.is_floating_point() or not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"q and k must be floats [batch, tokens, heads, D], and k's heads divide q's, not {list(q.shape)} and "
            f"{list(k.shape)}"
        )
    batch_size, tokens, _, head_dim = q.shape
    expect("k", k, (batch_size, tokens, k.shape[2], head_dim), q, q.dtype)
    expect("v", v, k.shape, q, q.dtype)
    check_window(window)
    check_softcap(softcap)
    lengths = sequence_lengths(batch_size, tokens, cu_seqlens)
    packed_q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out = packed_causal_attention(packed_q, k, v, lengths, scale, backend, window=window, softcap=softcap, sinks=sinks)
    return out.view(q.shape)


def packed_causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: tuple[int, ...] | PackedBatch,
    scale: float | None,
    backend: str,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    query_counts: tuple[int, ...] | None = None,
) -> Tensor:
    """Attend within sequences of these `lengths`, packed in `q[T, q_heads, D]` and `k` and `v` `[T, kv_heads, D]`.

    This is `causal_attention` without its checks, for callers whose shapes are known to fit. The kernels also
    take a `PackedBatch` in place of the lengths, planned for the dtype that autocast gives, if it is on.

    With `query_counts`, q and the result hold only that many of each sequence's last tokens, as when the tokens before
    them are a prompt that another sequence has attended from already. Their bits are those that they would have had.
    """
    _, q_heads, head_dim = q.shape
    scale = _resolve_scale(scale, head_dim)
    expect("sinks", sinks, (q_heads,), q, None)
    if not use_triton(backend, q):
        if isinstance(lengths, PackedBatch):
            raise ValueError("a PackedBatch is for the Triton kernels; give the torch back end the lengths")
        return reference.packed_attention(
            q, k, v, lengths, scale, window=window, softcap=softcap, sinks=sinks, query_counts=query_counts
        )
    _check_head_dim(head_dim)
    dtype = autocast_dtype(q) or q.dtype
    q, k, v = (x.to(dtype).contiguous() for x in (q, k, v))
    geometry = AttentionShape(q_heads, kv_heads=k.shape[1], dim=head_dim, block_size=0, dtype=dtype, window=window)
    batch = (
        lengths if isinstance(lengths, PackedBatch) else _cached_packed_batch(geometry, lengths, q.device, query_counts)
    )
    if batch.geometry != geometry:
        raise ValueError(f"the batch was planned for {batch.geometry}, and the tensors have {geometry}")
    from .functions import PackedAttentionFunction

    return PackedAttentionFunction.apply(q, k, v, contiguous_or_none(sinks), batch, scale, softcap)


def paged_attention(
    q: Tensor,
    cache: Tensor,
    batch: PagedBatch,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attend `q[T, q_heads, D]` to a contiguous `cache[2, pages, kv_heads, block_size, D]` of keys and values.

    The cache must already hold the keys and values of the queries' tokens. The scale defaults to `D ** -0.5`. The
    result is shaped like `q`, and has no gradient. `softcap` and `sinks[q_heads]` are those of `causal_attention`, and
    a sliding window belongs to the batch.
    """
    _check_cache(q, cache, batch.geometry, batch.pages, batch.tokens)
    check_softcap(softcap)
    expect("sinks", sinks, q.shape[1:2], q, None)
    if needs_grad(sinks):
        raise ValueError("attention over pages has no gradient for the sinks; call it under torch.no_grad()")
    scale = _resolve_scale(scale, q.shape[2])
    expect_exact(backend, planned=len(batch.merges) == 0)
    if not use_triton(backend, q):
        return reference.paged_attention(q, cache, batch, scale, softcap, sinks)
    _check_head_dim(q.shape[2])
    from .functions import prefill_launcher
    from .kernels_decode import decode

    q = q.contiguous()
    sinks = contiguous_or_none(sinks)
    out = q.new_empty(q.shape)
    if len(batch.tiles):
        keys, values = cache.unbind()
        prefill = prefill_launcher(q, keys, values)
        prefill(
            q, keys, values, out, page_table=batch.pages, tiles=batch.tiles, geometry=batch.geometry,
            scale=scale, softcap=softcap, sinks=sinks,
        )  # fmt: skip
    decode(q, cache, batch, scale, out, softcap, sinks)
    return out


def partial_attention(
    q: Tensor, cache: Tensor, batch: WindowBatch, so_far: Partial, scale: float | None = None, *, backend: str = "auto"
) -> Partial:
    """Attend to the keys in the batch's windows, merge that into `so_far` in place by log-sum-exp, and return it.

    It takes `q[T, q_heads, D]` and a contiguous `cache[2, pages, kv_heads, block_size, D]`. The scale defaults to
    `D ** -0.5`. The result has no gradient.
    """
    _check_cache(q, cache, batch.geometry, batch.pages, max(len(q), batch.rows_needed))
    expect("so_far.out", so_far.out, q.shape, q, wide_dtype(q.dtype))
    expect("so_far.sums", so_far.sums, q.shape[:2], q, so_far.out.dtype)
    if not (so_far.out.is_contiguous() and so_far.sums.is_contiguous()):
        raise ValueError("so_far must be contiguous; start from Partial.blank(q)")
    scale = _resolve_scale(scale, q.shape[2])
    expect_exact(backend, planned=False)
    if not use_triton(backend, q):
        reference.partial_attention(q, cache, batch, so_far, scale)
        return so_far
    _check_head_dim(q.shape[2])
    from .kernels_prefill import prefill

    prefill(
        q.contiguous(),
        keys=cache[0],
        values=cache[1],
        out=so_far.out,
        page_table=batch.pages,
        tiles=batch.tiles,
        geometry=batch.geometry,
        scale=scale,
        lse=so_far.sums,
        resumes=True,
    )
    return so_far


def gate_output(attended: Tensor, gate: Tensor, *, backend: str = "auto") -> Tensor:
    """Return `attended * sigmoid(gate)`, both `[T, heads, D]`. It is differentiable, and `gate` may be a view."""
    if attended.ndim != 3 or not attended.is_floating_point():
        raise ValueError(f"attended must be floats [tokens, heads, D], not {attended.dtype} {list(attended.shape)}")
    expect("gate", gate, attended.shape, attended, None)
    if not use_triton(backend, attended):
        return reference.gate_output(attended, gate)
    from .functions import GateOutputFunction

    token_stride, head_stride, channel_stride = gate.stride()
    if channel_stride != 1 or head_stride > token_stride:  # The strides are compiled in, so none may depend on T.
        gate = gate.contiguous()
    return GateOutputFunction.apply(attended.contiguous(), gate)


def check_softcap(softcap: float | None) -> None:
    """Raise unless this is a soft cap on scores, or None."""
    if softcap is not None and not 0 < softcap <= MAX_SOFTCAP:
        raise ValueError(f"softcap must be positive and at most {MAX_SOFTCAP}, or None for no cap, not {softcap}")


def _check_cache(q: Tensor, cache: Tensor, geometry: AttentionShape, page_table: Tensor, tokens: int) -> None:
    """Raise unless `q` has this many tokens, and it and the cache are those that a batch was planned for."""
    q_heads, kv_heads, head_dim, block_size, dtype, _ = geometry
    expect("q", q, (tokens, q_heads, head_dim), page_table, dtype)
    any_page_count = cache.shape[1:2]  # A slice, so that a cache with too few dimensions gets the error below.
    expect("cache", cache, (2, *any_page_count, kv_heads, block_size, head_dim), q, dtype)
    if q_heads % kv_heads or not cache.is_contiguous():
        raise ValueError(f"the cache must be contiguous, and its {kv_heads} heads must divide q's {q_heads}")
    if needs_grad(q, cache):
        raise ValueError("attention over pages has no gradient; call it under torch.no_grad()")


def _check_head_dim(head_dim: int) -> None:
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"the attention kernels take head sizes up to {MAX_HEAD_DIM}, not {head_dim}; use backend='torch'"
        )


def _resolve_scale(scale: float | None, head_dim: int) -> float:
    """Return the scale of the scores. It must be positive, because the kernels take a row's maximum before scaling."""
    if scale is None:
        return head_dim**-0.5
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    return scale
