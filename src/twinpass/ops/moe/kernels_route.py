"""Choosing each token's experts, and sorting the pairs by expert, all on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch


@triton.jit
def _softmax(logits: tl.tensor, among: tl.tensor) -> tl.tensor:
    logits = tl.where(among, logits, -float("inf"))
    p = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return p / tl.sum(p, 1, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def _choose(
    Logits: tl.tensor, Given: tl.tensor, Weights: tl.tensor, Ids: tl.tensor, tokens: tl.tensor,
    E: tl.constexpr, EP: tl.constexpr, K: tl.constexpr, BT: tl.constexpr, NORMALIZE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Of equal logits the first wins. NaN wins over all, so that it reaches the result."""
    t, e = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, EP)[None, :]
    join(PDL)
    logits = tl.load(Logits + t * E + e, (t < tokens) & (e < E), 0.0).to(tl.float32)
    scores, places = tl.where(logits == logits, logits, float("inf")), tl.full([BT, EP], K, tl.int32)
    for place in range(K):
        if Given is None:
            free = (places == K) & (e < E)
            top = tl.max(tl.where(free, scores, -float("inf")), 1, keep_dims=True)
            pick = tl.min(tl.where(free & (scores == top), e, EP), 1, keep_dims=True)
        else:
            pick = tl.load(Given + t * K + place, t < tokens, place)
        places = tl.where(e == pick, place, places)
    chosen = places < K
    tl.store(Weights + t * K + places, _softmax(logits, chosen if NORMALIZE else e < E), chosen & (t < tokens))
    tl.store(Ids + t * K + places, e, chosen & (t < tokens))


@triton.jit(do_not_specialize=["tokens"])
def _choose_backward(
    Logits: tl.tensor, Ids: tl.tensor, DWeights: tl.tensor, DLogits: tl.tensor, tokens: tl.tensor,
    E: tl.constexpr, EP: tl.constexpr, K: tl.constexpr, BT: tl.constexpr, NORMALIZE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    own, e = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.arange(0, EP)[None, :]
    at, inside = own[:, None] * E + e, (own[:, None] < tokens) & (e < E)
    join(PDL)
    chosen, dp = tl.zeros([BT, EP], tl.int1), tl.zeros([BT, EP], tl.float32)
    for place in range(K):
        picked = e == tl.load(Ids + own * K + place, own < tokens, place)[:, None]
        dp = tl.where(picked, tl.load(DWeights + own * K + place, own < tokens, 0.0)[:, None], dp)
        chosen |= picked
    p = _softmax(tl.load(Logits + at, inside, 0.0).to(tl.float32), chosen if NORMALIZE else e < E)
    tl.store(DLogits + at, p * (dp - tl.sum(p * dp, 1, keep_dims=True)), inside)


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    Ids: tl.tensor, Order: tl.tensor, Offsets: tl.tensor, pairs: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A program counts the pairs of earlier experts, and then lists those of its own in their order."""
    expert, earlier = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    join(PDL)
    for first in tl.range(0, pairs, BLOCK, num_stages=3):
        pair = first + tl.arange(0, BLOCK)
        ids = tl.load(Ids + pair, pair < pairs, -1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    row = tl.sum(earlier)
    tl.store(Offsets + expert, row)
    for first in tl.range(0, pairs, BLOCK, num_stages=3):
        pair = first + tl.arange(0, BLOCK)
        own = (tl.load(Ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(Order + row + tl.cumsum(own, 0) - 1, pair, own != 0)
        row += tl.sum(own)
    tl.store(Offsets + expert + 1, row, expert == tl.num_programs(0) - 1)


def _launch_sizes(logits: Tensor, k: int) -> tuple[tuple[int], dict[str, int]]:
    experts = int(logits.shape[1])
    padded = max(next_pow2(experts), 2)
    tokens, warps = max(128 // padded, 1), min(max(padded // 512, 1), 8)
    return (ceil_div(logits.shape[0], tokens),), {"E": experts, "EP": padded, "K": k, "BT": tokens, "num_warps": warps}


@compilable
def moe_choose(logits: Tensor, given: Tensor | None, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    tokens, (grid, sizes) = logits.shape[0], _launch_sizes(logits, k)
    weights, ids = logits.new_empty(tokens, k, dtype=torch.float32), logits.new_empty(tokens, k, dtype=torch.int64)
    launch(_choose, grid, logits, given, weights, ids, tokens, NORMALIZE=normalize, **sizes)
    return weights, ids


@compilable
def moe_choose_backward(logits: Tensor, ids: Tensor, dweights: Tensor, normalize: bool) -> Tensor:
    dlogits, (grid, sizes) = logits.new_empty(logits.shape), _launch_sizes(logits, int(ids.shape[1]))
    launch(_choose_backward, grid, logits, ids, dweights, dlogits, logits.shape[0], NORMALIZE=normalize, **sizes)
    return dlogits


@compilable
def moe_sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """`order[row]` is a row's pair, and expert e has the rows from `offsets[e]` to `offsets[e + 1]`."""
    order, offsets = ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(experts + 1, dtype=torch.int32)
    launch(_sort, (experts,), ids, order, offsets, ids.numel(), BLOCK=4096, num_warps=16)
    return order, offsets
