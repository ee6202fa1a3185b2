"""Mixture of block attention (MoBA): each query attends to its current chunk and to a few earlier ones that it picks.

A sequence is cut into chunks of `chunk_size` tokens, which the MoBA paper calls blocks. For each head, the query q at
position t, in chunk `c = t // chunk_size`, computes

    mean_j = the mean of the keys of chunk j                             for each j < c
    picks  = the `past_chunks` chunks j with the largest q . mean_j      all of them if there are no more
    keys   = those of the picked chunks, and of chunk c up to position t
    out    = softmax(q . keys / sqrt(D)) @ their values

Making the picks is **routing**, and no gradient passes through it. Neighbouring queries pick different chunks, so a
tile of them shares no keys. Attention therefore takes two passes:

1. The **past pass** sorts all (query, picked chunk) pairs by chunk and head. A tile of them shares its keys, and is
   dense attention without a mask. Each pair leaves a partial result `out_j` and the log-sum-exp `lse_j` of its scores.
2. The **current pass** is causal attention within each chunk. Its online softmax starts from the query's partial
   results, so that in the end `out = sum(exp(lse_j) * out_j) / sum(exp(lse_j))` over the picked chunks and chunk c.

A decoding query has no neighbours to share keys with, so it reads its chunks directly, with split-K. That sums in
another order, so on the exact back end it takes the two passes instead, in tiles that hold it alone.

`batch.py` has the tables that divide this work, `kernels_route.py` the routing and the sort, `kernels.py` the two
passes, and `kernels_decode.py` what only a paged cache needs.
"""

from functools import lru_cache

import torch
from torch import Tensor

from ..runtime.backend import EXACT, expect, expect_exact, needs_grad, use_triton, wide_dtype
from ..runtime.choice import announce_choice
from ..runtime.packing import Boundaries, sequence_lengths
from ..runtime.private import torch_function_disabled
from . import reference
from .batch import ChunkBatch, Chunking
from .sizes import MAX_HEAD_DIM, MAX_PAST_CHUNKS

__all__ = ["ChunkBatch", "choose_chunks", "moba", "moba_packed", "paged_moba"]

# Every layer of a model asks for the same plan, so the latest plans are kept. The cache is typed so that a chunk size
# of 2.0 is refused even after a call with 2.
plan_chunks = lru_cache(16, typed=True)(ChunkBatch.whole)


def moba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    chunk_size: int,
    past_chunks: int,
    cu_seqlens: Boundaries = None,
    backend: str = "auto",
) -> Tensor:
    """Return causal MoBA attention `[B, T, H, D]` over whole sequences, with scores scaled by `D ** -0.5`.

    It is differentiable, though not through the choice of chunks.

    Args:
        q, k, v: Each is `[B, T, H, D]`.
        chunk_size: The tokens in a chunk.
        past_chunks: How many earlier chunks each query of each head picks. Of chunks that tie, it picks the earliest.
        cu_seqlens: The boundaries of packed sequences. With it, B is 1, and sequence i has the tokens from
            `cu_seqlens[i]` to `cu_seqlens[i + 1]`.
    """
    _check_inputs(q, k, v, axes=("batch", "tokens", "heads", "head size"))
    lengths = sequence_lengths(q.shape[0], q.shape[1], cu_seqlens)
    batch = plan_chunks(lengths, chunk_size, past_chunks, q.itemsize, q.device, backend == EXACT)
    return moba_packed(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), batch, backend).view(q.shape)


def moba_packed(q: Tensor, k: Tensor, v: Tensor, batch: ChunkBatch, backend: str) -> Tensor:
    """Run `moba` on `[T, H, D]`, for a caller that has checked its inputs and has a `batch` from `plan_chunks`."""
    on_kernels = _use_kernels(backend, q, batch.chunking)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if not q.numel():
        return q + k + v  # the result is empty, but autograd must still reach the inputs
    tokens, heads, dim = q.shape
    means = q.new_empty(tokens // batch.chunking.size, heads, dim, dtype=wide_dtype(q.dtype))
    picks = _route(q, k, means, batch, on_kernels)
    if not on_kernels:
        return _attend_with_twin(q, k, v, picks, batch)
    from .functions import MobaFunction

    return MobaFunction.apply(q, k, v, picks, batch)


def paged_moba(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, means: Tensor, batch: ChunkBatch, *, backend: str = "auto"
) -> Tensor:
    """Return MoBA attention `[T, H, D]` for the newest tokens of sequences whose past is in a paged KV cache.

    It is not differentiable.

    Args:
        q, k, v: Each is `[T, H, D]`, the new tokens of all sequences, packed in order.
        cache: `[2, pages, H, block_size, D]`, contiguous. k and v are written to it.
        means: `[pages, batch.chunking.means_per_page, H, D]`, contiguous and in at least fp32. The mean key of each
            chunk that the new tokens complete is written to it.
        batch: Says which tokens and which pages each sequence has. See `ChunkBatch.build`.
    """
    _check_inputs(q, k, v, axes=("tokens", "heads", "head size"))
    _, heads, dim = q.shape
    chunking = batch.chunking
    pages_axis = cache.shape[1:2]  # a slice, so that a cache with too few axes reaches the check
    expect("q", q, (batch.tokens, heads, dim), batch.rows, None)
    expect("cache", cache, (2, *pages_axis, heads, chunking.page, dim), q, q.dtype)
    expect("means", means, (*pages_axis, chunking.means_per_page, heads, dim), q, wide_dtype(q.dtype))
    if not (cache.is_contiguous() and means.is_contiguous()) or needs_grad(q, k, v, cache):
        raise ValueError("paged_moba needs a contiguous cache and means, and has no gradient; use torch.no_grad()")
    expect_exact(backend, batch.exact)
    q = q.contiguous()
    means = means.flatten(0, 1)
    if not _use_kernels(backend, q, chunking):
        reference.write_cache(k, v, cache, batch)
        picks = _route(q, cache[0], means, batch, on_kernels=False)
        return _attend_with_twin(q, cache[0], cache[1], picks, batch)
    from . import kernels, kernels_decode, kernels_route

    kernels_decode.write_cache(k.contiguous(), v.contiguous(), cache, batch)
    picks = _route(q, cache[0], means, batch, on_kernels=True)
    sorted_picks = kernels_route.sort_picks(q, picks, batch)
    if batch.exact:  # the results of the past pass stay in fp32, as they do in training
        out, _ = kernels.forward(q, cache[0], cache[1], batch, sorted_picks, torch.float32, single_picks=picks)
        return out.to(q.dtype)
    out, _ = kernels.forward(q, cache[0], cache[1], batch, sorted_picks)
    kernels_decode.decode(q, cache, picks, batch, out)
    return out


def choose_chunks(q: Tensor, means: Tensor, batch: ChunkBatch, backend: str) -> Tensor:
    """Return the picks `[T, H, past]` of `q[T, H, D]`, for a caller that keeps the keys elsewhere.

    `means[-1, H, D]` must be up to date, with each chunk's mean key where `reference.mean_places` says. A pick is the
    number of a chunk in its sequence. One that is not before the query's current chunk is void.
    """
    return _route(q, None, means, batch, _use_kernels(backend, q, batch.chunking))


def check_kernel_limits(dim: int, chunking: Chunking) -> None:
    """Raise unless the kernels take this head size and this many past chunks."""
    if dim > MAX_HEAD_DIM or chunking.past > MAX_PAST_CHUNKS:
        raise ValueError(
            f"the MoBA kernels take head sizes up to {MAX_HEAD_DIM} and up to {MAX_PAST_CHUNKS} past chunks, not {dim} "
            f"and {chunking.past}; outside exact mode, use backend='torch' or chunks that cover the whole length"
        )


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, axes: tuple[str, ...]) -> None:
    """Raise unless q has these axes, and k and v agree with it."""
    if q.ndim != len(axes) or not q.is_floating_point():
        raise ValueError(f"q must be floats [{', '.join(axes)}], not {q.dtype} {list(q.shape)}")
    expect("k", k, q.shape, q, q.dtype)
    expect("v", v, q.shape, q, q.dtype)


def _use_kernels(backend: str, q: Tensor, chunking: Chunking) -> bool:
    """Return whether the back end means the kernels, and raise if it does and they cannot serve `q[T, H, D]`."""
    if not use_triton(backend, q):
        return False
    check_kernel_limits(q.shape[2], chunking)
    return True


@torch.no_grad()
def _route(q: Tensor, keys: Tensor | None, means: Tensor, batch: ChunkBatch, on_kernels: bool) -> Tensor:
    """Return the picks `[T, H, past]` of `q[T, H, D]`.

    Given the keys, packed or paged, it first writes to `means[-1, H, D]` those of the chunks that the batch completes.
    """
    if not batch.chunking.past:
        return q.new_empty(*q.shape[:2], 0, dtype=torch.int32)
    if on_kernels:
        from . import kernels_route

        if keys is not None:
            kernels_route.write_means(keys, means, q, batch)
        picks = kernels_route.route(q, means, batch)
    else:
        # `parity` must see the routing as the one choice below, as it does with the kernels, and not each argmax.
        with torch_function_disabled(), torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            if keys is not None:
                reference.write_means(keys.view(-1, q.shape[2]), means, batch)
            picks = reference.route(q, means, batch)
    return announce_choice(lambda: torch.cat(list(reference.routing_scores(q, means, batch))), picks)


def _attend_with_twin(q: Tensor, keys: Tensor, values: Tensor, picks: Tensor, batch: ChunkBatch) -> Tensor:
    """Return the twin's attention `[T, H, D]` in q's dtype, for keys and values that are packed or paged."""
    dim = q.shape[2]
    with torch.autocast(q.device.type, enabled=False):
        return reference.attend(q, keys.view(-1, dim), values.view(-1, dim), picks, batch).to(q.dtype)
