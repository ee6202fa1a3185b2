"""Choosing each token's experts, and sorting the pairs by expert, all on the device.

E_PAD is the number of experts E rounded up to a power of two, and BINS is a power of two above E.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes

_SORT_CHUNK = 256  # the pairs of one program, which compares each of them with each other
_COUNTS_AT_ONCE = 8192  # how many of the chunks' counts a program holds
_SCAN_EXPERTS = 16  # the experts of a program that sums their counts


@triton.jit
def _masked_softmax(logits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the softmax over the masked entries of each row, and 0 for the others."""
    logits = tl.where(mask, logits, -float("inf"))
    exps = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return exps / tl.sum(exps, 1, keep_dims=True)


@triton.jit
def rank_best(
    scores: tl.tensor,  # [tokens, options], without NaN
    option: tl.tensor, is_allowed: tl.tensor,  # each option's id, and whether it may be chosen
    Imposed: tl.tensor,  # [T, K] ids to take in place of the best, or None
    token: tl.tensor, token_mask: tl.tensor,  # [tokens, 1]
    K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return each option's place among its token's K best, or K if it has none. Of equal scores the lowest id wins."""
    ranks = tl.full(scores.shape, K, tl.int32)
    for rank in range(K):
        if Imposed is None:
            is_free = (ranks == K) & is_allowed
            best_score = tl.max(tl.where(is_free, scores, -float("inf")), 1, keep_dims=True)
            best = tl.min(tl.where(is_free & (scores == best_score), option, scores.shape[1]), 1, keep_dims=True)
        else:
            best = tl.load(Imposed + token * K + rank, token_mask, other=rank)
        ranks = tl.where(option == best, rank, ranks)
    return ranks


@triton.jit
def spread_over_experts(
    Values: tl.tensor, TopkIds: tl.tensor,  # [T, TOPK]
    token: tl.tensor, tokens: tl.tensor, expert: tl.tensor,  # [BLOCK_T], T, and [1, E_PAD]
    TOPK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return, both `[BLOCK_T, E_PAD]`, the values at their experts' places with 0 elsewhere, and the mask of those."""
    is_chosen = tl.zeros([token.shape[0], expert.shape[1]], tl.int1)
    spread = tl.zeros([token.shape[0], expert.shape[1]], tl.float32)
    for rank in range(TOPK):
        has_rank = expert == tl.load(TopkIds + token * TOPK + rank, token < tokens, other=rank)[:, None]
        value = tl.load(Values + token * TOPK + rank, token < tokens, other=0.0)[:, None]
        spread = tl.where(has_rank, value, spread)
        is_chosen |= has_rank
    return spread, is_chosen


@triton.jit(do_not_specialize=["tokens"])
def _moe_topk(
    Logits: tl.tensor, ImposedIds: tl.tensor,  # inputs: [T, E], and [T, TOPK] or None
    TopkWeights: tl.tensor, TopkIds: tl.tensor,  # outputs: [T, TOPK]
    tokens: tl.tensor,
    E: tl.constexpr, E_PAD: tl.constexpr, TOPK: tl.constexpr, BLOCK_T: tl.constexpr, NORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Choose the experts of BLOCK_T tokens in each program, best first, and compute their weights.

    Of equal logits the first wins. NaN wins over all, so that it reaches the result.
    """
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    expert = tl.arange(0, E_PAD)[None, :]
    join(PDL)
    logits = tl.load(Logits + token * E + expert, (token < tokens) & (expert < E), other=0.0).to(tl.float32)
    scores = tl.where(logits == logits, logits, float("inf"))
    ranks = rank_best(scores, expert, expert < E, ImposedIds, token, token < tokens, TOPK)
    is_chosen = ranks < TOPK
    WeightsTile = TopkWeights + token * TOPK + ranks
    weights = _masked_softmax(logits, is_chosen if NORMALIZE else expert < E)
    tl.store(WeightsTile, weights, is_chosen & (token < tokens))
    tl.store(TopkIds + token * TOPK + ranks, expert, is_chosen & (token < tokens))


@triton.jit(do_not_specialize=["tokens"])
def _moe_topk_backward(
    Logits: tl.tensor, TopkIds: tl.tensor, GradWeights: tl.tensor,  # inputs: [T, E], [T, TOPK] and [T, TOPK]
    GradLogits: tl.tensor,  # output: [T, E]
    tokens: tl.tensor,
    E: tl.constexpr, E_PAD: tl.constexpr, TOPK: tl.constexpr, BLOCK_T: tl.constexpr, NORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Spread the weights' gradient over the experts and take it back through the softmax, BLOCK_T tokens a program."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    expert = tl.arange(0, E_PAD)[None, :]
    offsets = token[:, None] * E + expert
    mask = (token[:, None] < tokens) & (expert < E)
    join(PDL)
    grad_probs, is_chosen = spread_over_experts(GradWeights, TopkIds, token, tokens, expert, TOPK)
    logits = tl.load(Logits + offsets, mask, other=0.0).to(tl.float32)
    probs = _masked_softmax(logits, is_chosen if NORMALIZE else expert < E)
    tl.store(GradLogits + offsets, probs * (grad_probs - tl.sum(probs * grad_probs, 1, keep_dims=True)), mask)


@triton.jit
def _load_ids(TopkIds: tl.tensor, pair: tl.tensor, pairs: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Load the experts of these pairs as int32, with E for a pair that has no expert or does not exist."""
    ids = tl.load(TopkIds + pair, pair < pairs, other=E)
    return tl.where((ids >= 0) & (ids < E), ids, E).to(tl.int32)


@triton.jit(do_not_specialize=["pairs"])
def _moe_count(
    TopkIds: tl.tensor, Counts: tl.tensor,  # the input [pairs] and the output [chunks, E]
    pairs: tl.tensor,
    E: tl.constexpr, BINS: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Count each expert's pairs in one chunk of CHUNK pairs."""
    chunk = tl.program_id(0)
    expert = tl.arange(0, BINS)
    join(PDL)
    ids = _load_ids(TopkIds, chunk * CHUNK + tl.arange(0, CHUNK), pairs, E)
    tl.store(Counts + chunk * E + expert, tl.histogram(ids, BINS), expert < E)


@triton.jit(do_not_specialize=["chunks"])
def _moe_scan(
    Counts: tl.tensor, chunks: tl.tensor,  # [chunks, E], which is changed in place
    E: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_E: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add to each chunk's counts those of all earlier chunks, for BLOCK_E experts in each program."""
    expert = tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)[None, :]
    earlier = tl.zeros([1, BLOCK_E], tl.int32)
    join(PDL)
    for first_chunk in range(0, chunks, BLOCK_C):
        chunk = first_chunk + tl.arange(0, BLOCK_C)[:, None]
        mask = (chunk < chunks) & (expert < E)
        counts = tl.load(Counts + chunk * E + expert, mask, other=0)
        tl.store(Counts + chunk * E + expert, earlier + tl.cumsum(counts, 0), mask)
        earlier += tl.sum(counts, 0, keep_dims=True)


@triton.jit(do_not_specialize=["pairs"])
def _moe_place(
    TopkIds: tl.tensor, Counts: tl.tensor,  # inputs: [pairs] and [chunks, E], which if SCANNED has running sums
    Order: tl.tensor, Offsets: tl.tensor,  # outputs: [pairs] and [E + 1]
    pairs: tl.tensor,
    E: tl.constexpr, BINS: tl.constexpr, CHUNK: tl.constexpr, BLOCK_C: tl.constexpr, SCANNED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Give the pairs of one chunk their rows, as a stable counting sort does.

    Before a pair come those of earlier experts, and those of its own expert in earlier chunks and earlier in its chunk.
    Unless SCANNED, a program sums the other chunks' counts and counts its own, so a single chunk needs no `Counts`.
    """
    chunk = tl.program_id(0)
    chunks = tl.num_programs(0)
    expert = tl.arange(0, BINS)
    pair = chunk * CHUNK + tl.arange(0, CHUNK)
    join(PDL)
    ids = _load_ids(TopkIds, pair, pairs, E)

    if SCANNED:
        totals = tl.load(Counts + (chunks - 1) * E + expert, expert < E, other=0)
        earlier = tl.load(Counts + (chunk - 1) * E + expert, (expert < E) & (chunk > 0), other=0)
    else:
        in_other_chunks = tl.zeros([BLOCK_C, BINS], tl.int32)
        in_earlier_chunks = tl.zeros([BLOCK_C, BINS], tl.int32)
        for first_chunk in range(0, chunks, BLOCK_C):
            other = first_chunk + tl.arange(0, BLOCK_C)[:, None]
            mask = (other < chunks) & (other != chunk) & (expert < E)[None, :]
            counts = tl.load(Counts + other * E + expert[None, :], mask, other=0)
            in_other_chunks += counts
            in_earlier_chunks += tl.where(other < chunk, counts, 0)
        totals = tl.sum(in_other_chunks, 0) + tl.histogram(ids, BINS)
        earlier = tl.sum(in_earlier_chunks, 0)
    offsets = tl.cumsum(totals, 0) - totals
    tl.store(Offsets + expert, offsets, (expert <= E) & (chunk == 0))

    is_before = (ids[:, None] == ids[None, :]) & (pair[:, None] < pair[None, :])
    row = tl.gather(offsets + earlier, ids, 0) + tl.sum(is_before.to(tl.int32), 0)
    tl.store(Order + row, pair, ids < E)


@compilable
def moe_topk(logits: Tensor, imposed_ids: Tensor | None, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    """Return the fp32 weights and the int64 ids, both `[T, k]`, of the top k of `logits[T, E]` or of `imposed_ids`."""
    tokens = logits.shape[0]
    weights = logits.new_empty(tokens, k, dtype=torch.float32)
    ids = logits.new_empty(tokens, k, dtype=torch.int64)
    grid, options = topk_grid_and_options(logits, k)
    launch(_moe_topk, grid, logits, imposed_ids, weights, ids, tokens, NORMALIZE=normalize, **options)
    return weights, ids


@compilable
def moe_topk_backward(logits: Tensor, ids: Tensor, grad_weights: Tensor, normalize: bool) -> Tensor:
    """Return the gradient of `logits[T, E]`, given that of the weights `[T, k]` of the experts `ids[T, k]`."""
    tokens = logits.shape[0]
    grad_logits = logits.new_empty(logits.shape)
    grid, options = topk_grid_and_options(logits, k=int(ids.shape[1]))
    launch(_moe_topk_backward, grid, logits, ids, grad_weights, grad_logits, tokens, NORMALIZE=normalize, **options)
    return grad_logits


def topk_grid_and_options(logits: Tensor, k: int) -> tuple[tuple[int], dict[str, int]]:
    """Return the grid, the constants and the warps of a kernel that holds whole rows of `logits[T, E]`."""
    experts = int(logits.shape[1])
    padded_experts = max(next_pow2(experts), 2)
    block_tokens, warps = sizes.topk(padded_experts)
    grid = (ceil_div(logits.shape[0], block_tokens),)
    return grid, {"E": experts, "E_PAD": padded_experts, "TOPK": k, "BLOCK_T": block_tokens, "num_warps": warps}


@compilable
def moe_sort(topk_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return the `order[T * k]` and the `offsets[E + 1]` of `SortedPairs` for `topk_ids[T, k]`.

    A pair without an expert gets no row, so `order` is undefined from `offsets[E]` on.
    """
    pairs = topk_ids.numel()
    order = topk_ids.new_empty(pairs, dtype=torch.int32)
    offsets = topk_ids.new_empty(experts + 1, dtype=torch.int32)
    chunks = max(ceil_div(pairs, _SORT_CHUNK), 1)  # Even without pairs, the offsets must be written.
    counts = topk_ids.new_empty(chunks, experts, dtype=torch.int32)
    bins = max(next_pow2(experts + 1), 32)  # `tl.histogram` needs a bin for each thread of a warp
    options = {"E": experts, "BINS": bins, "CHUNK": _SORT_CHUNK, "num_warps": 8}
    if chunks > 1:
        launch(_moe_count, (chunks,), topk_ids, counts, pairs, **options)
    block_chunks = max(_COUNTS_AT_ONCE // bins, 1)
    # Each program would otherwise read the counts of every chunk, which takes a time that is quadratic in the pairs.
    scans = bool(chunks > 2 * block_chunks)
    if scans:
        launch(
            _moe_scan, (ceil_div(experts, _SCAN_EXPERTS),),
            counts, chunks,
            E=experts, BLOCK_C=_COUNTS_AT_ONCE // _SCAN_EXPERTS, BLOCK_E=_SCAN_EXPERTS, num_warps=8,
        )  # fmt: skip
    launch(
        _moe_place, (chunks,), topk_ids, counts, order, offsets, pairs, BLOCK_C=block_chunks, SCANNED=scans, **options
    )
    return order, offsets
