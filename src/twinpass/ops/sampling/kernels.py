"""The Triton kernels of the sampling ops. None of them sorts the logits or stores their softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import INTERPRETED, join, launch
from .reference import HASH_MULTIPLIERS

CHUNK_SIZE = 2048  # logits that one program of `_penalize` or `_sample_chunks` takes
MAX_CUTOFF_BLOCK = 8192  # logits that a program of `_cutoff` holds at a time

_FIRST_MULTIPLIER = tl.constexpr(HASH_MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(HASH_MULTIPLIERS[1])
_HAS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)


@triton.jit
def _penalize(
    Logits: tl.tensor,  # [R, V]
    Seen: tl.tensor,  # [histories, V]
    Slots: tl.tensor,  # [R]
    Penalties: tl.tensor,  # [R, 3]
    Output: tl.tensor,  # fp32 [R, V]
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the penalised logits. The grid is `(R, chunks)`, and a program takes BLOCK logits of one row."""
    row = tl.program_id(0).to(tl.int64)
    token_ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    slot = tl.load(Slots + row).to(tl.int64)
    RowPenalties = Penalties + row * 3
    repetition = tl.load(RowPenalties)
    presence = tl.load(RowPenalties + 1)
    frequency = tl.load(RowPenalties + 2)
    mask = token_ids < vocab_size
    logits = tl.load(Logits + row * vocab_size + token_ids, mask=mask, other=0.0).to(tl.float32)
    # An entry of the history is twice the times that the token was generated, plus one if it is in the prompt.
    history = tl.load(Seen + slot * vocab_size + token_ids, mask=mask & (slot >= 0), other=0)
    has_occurred = history > 0
    discouraged = tl.where(logits > 0, logits / repetition, logits * repetition)
    logits = tl.where(has_occurred, discouraged, logits)
    Destination = Output + row * vocab_size + token_ids
    tl.store(Destination, logits - tl.where(history > 1, presence, 0.0) - frequency * (history // 2), mask=mask)


def penalize(logits: Tensor, seen: Tensor, slots: Tensor, penalties: Tensor) -> Tensor:
    """Return `logits[R, V]` in fp32, with the penalties applied. All tensors are contiguous."""
    rows, vocab_size = logits.shape
    output = torch.empty_like(logits, dtype=torch.float32)
    grid = (rows, ceil_div(vocab_size, CHUNK_SIZE))
    launch(_penalize, grid, logits, seen, slots, penalties, output, vocab_size, BLOCK=CHUNK_SIZE)
    return output


@triton.jit
def _float_at_rank(rank: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return, in fp32, the value at place `rank` when all bit patterns of `dtype` are put in ascending order.

    The patterns of NaN lie at both ends of that order, and count as the infinity next to them.
    """
    sign_bit: tl.constexpr = 1 << (dtype.primitive_bitwidth - 1)
    bits = tl.where(rank >= sign_bit, rank - sign_bit, 2 * sign_bit - 1 - rank)
    if dtype.primitive_bitwidth == 16:
        value = bits.to(tl.uint16).to(dtype, bitcast=True).to(tl.float32)
    else:
        value = bits.to(tl.uint32).to(dtype, bitcast=True)
    is_number = value == value
    infinity = tl.where(rank >= sign_bit, float("inf"), float("-inf"))
    return tl.where(is_number, value, infinity)


@triton.jit
def _search_threshold(
    RowLogits: tl.tensor,  # [V]
    vocab_size: tl.tensor, goal: tl.tensor,
    max_logit: tl.tensor, temperature: tl.tensor,  # used only with BY_MASS
    BY_MASS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the largest threshold such that the logits at or above it add up to `goal`.

    A logit counts as 1, or with BY_MASS as `exp((logit - max_logit) / temperature)`. This is a radix search over the
    values of the logits' dtype: each pass over the row tries three thresholds, and so settles two bits of the answer.
    """
    dtype: tl.constexpr = RowLogits.dtype.element_ty
    rank = tl.zeros([], tl.int64)
    for settled_bits in range(0, dtype.primitive_bitwidth, 2):
        step = tl.full([], 1, tl.int64) << (dtype.primitive_bitwidth - 2 - settled_bits)
        low = _float_at_rank(rank + step, dtype)
        middle = _float_at_rank(rank + 2 * step, dtype)
        high = _float_at_rank(rank + 3 * step, dtype)
        kept_by_low = tl.zeros([BLOCK], tl.float32)
        kept_by_middle = tl.zeros([BLOCK], tl.float32)
        kept_by_high = tl.zeros([BLOCK], tl.float32)
        for start in tl.range(0, vocab_size, BLOCK, num_stages=3):
            logits = _load_logits(RowLogits, start, vocab_size, BLOCK)
            amount = tl.exp((logits - max_logit) * (1 / temperature)) if BY_MASS else 1.0
            kept_by_low += tl.where(logits >= low, amount, 0.0)
            kept_by_middle += tl.where(logits >= middle, amount, 0.0)
            kept_by_high += tl.where(logits >= high, amount, 0.0)
        high_is_enough = tl.sum(kept_by_high) >= goal
        middle_is_enough = tl.sum(kept_by_middle) >= goal
        low_is_enough = tl.sum(kept_by_low) >= goal
        steps = tl.where(middle_is_enough, 2, low_is_enough.to(tl.int32))
        steps = tl.where(high_is_enough, 3, steps)
        rank += step * steps
    return _float_at_rank(rank, dtype)


@triton.jit
def _load_logits(RowLogits: tl.tensor, start: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return BLOCK logits of a row in fp32, from token `start` on, with -inf past the end of the vocabulary."""
    token_ids = start + tl.arange(0, BLOCK)
    Source = RowLogits + token_ids
    return tl.load(Source, mask=token_ids < vocab_size, other=float("-inf")).to(tl.float32)


@triton.jit
def _cutoff(
    Logits: tl.tensor,  # [R, V]
    Temperature: tl.tensor, TopK: tl.tensor, TopP: tl.tensor, MinP: tl.tensor,  # [R]
    Threshold: tl.tensor,  # fp32 [R]
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write each row's threshold. The grid is `(R,)`, and a program skips the filters that its row does not use."""
    row = tl.program_id(0).to(tl.int64)
    join(PDL)
    temperature = tl.load(Temperature + row)
    top_k = tl.load(TopK + row)
    top_p = tl.load(TopP + row)
    min_p = tl.load(MinP + row)
    RowLogits = Logits + row * vocab_size
    threshold = tl.full([], float("-inf"), tl.float32)
    if (temperature > 0) & (top_k > 0) & (top_k < vocab_size):
        threshold = _search_threshold(RowLogits, vocab_size, top_k, 0.0, 1.0, BY_MASS=False, BLOCK=BLOCK)
    if (temperature > 0) & ((top_p < 1) | (min_p > 0)):
        maxima = tl.full([BLOCK], float("-inf"), tl.float32)
        for start in tl.range(0, vocab_size, BLOCK, num_stages=3):
            maxima = tl.maximum(maxima, _load_logits(RowLogits, start, vocab_size, BLOCK))
        max_logit = tl.max(maxima)
        if top_p < 1:
            # Top-p asks for its share of the mass that top-k has left.
            mass = tl.zeros([BLOCK], tl.float32)
            for start in tl.range(0, vocab_size, BLOCK, num_stages=3):
                logits = _load_logits(RowLogits, start, vocab_size, BLOCK)
                mass += tl.where(logits >= threshold, tl.exp((logits - max_logit) * (1 / temperature)), 0.0)
            goal = top_p * tl.sum(mass)
            top_p_threshold = _search_threshold(
                RowLogits, vocab_size, goal, max_logit, temperature, BY_MASS=True, BLOCK=BLOCK
            )
            # However small top-p is, the largest logit stays.
            threshold = tl.maximum(threshold, tl.minimum(top_p_threshold, max_logit))
        if min_p > 0:
            threshold = tl.maximum(threshold, max_logit + temperature * tl.log(min_p))
    tl.store(Threshold + row, threshold)


def cutoff(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Return the fp32 threshold `[R]` of `logits[R, V]`. The settings are `[R]`, and all tensors are contiguous."""
    rows, vocab_size = logits.shape
    threshold = torch.empty_like(temperature)
    block = min(next_pow2(vocab_size), MAX_CUTOFF_BLOCK)
    launch(
        _cutoff, (rows,),
        logits, temperature, top_k, top_p, min_p,  # inputs
        threshold, vocab_size,
        BLOCK=block, num_warps=max(block // 256, 1),
    )  # fmt: skip
    return threshold


@triton.jit
def _hash32(x: tl.tensor) -> tl.tensor:
    """Return the lowbias32 hash of uint32 values."""
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 15)) * _SECOND_MULTIPLIER
    return x ^ (x >> 16)


@triton.jit
def _fast_log(x: tl.tensor) -> tl.tensor:
    """Return the natural log of fp32 values. On NVIDIA GPUs it takes one instruction for twenty, to within 2^-22."""
    if _HAS_PTX:
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
        return log2 * 0.69314718
    else:
        return tl.log(x)


@triton.jit
def _exponential_noise(Keys: tl.tensor, row: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    """Return an exponentially distributed value for each token, hashed from its id and the row's `Keys[R, 2]`.

    Minus its log is the Gumbel noise of `reference._gumbel_noise`, which explains the hashing.
    """
    first_seed = _hash32(tl.load(Keys + 2 * row).to(tl.uint32, bitcast=True))
    second_seed = _hash32(_hash32(tl.load(Keys + 2 * row + 1).to(tl.uint32, bitcast=True) ^ first_seed) + 1)
    random_bits = _hash32(_hash32(token_ids.to(tl.uint32) + first_seed) ^ second_seed) & 0x7FFFFFFF
    uniform = tl.minimum((random_bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # This is `-log1p(-uniform)`. Small values take its Taylor series, since `1 - uniform` would lose their digits.
    is_small = uniform < 2.0**-6
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return tl.where(is_small, series, -_fast_log(1 - uniform))


@triton.jit
def _sample_chunks(
    Logits: tl.tensor,  # [R, V]
    Temperature: tl.tensor,  # [R]
    Keys: tl.tensor,  # [R, 2]
    Threshold: tl.tensor,  # [R], or None
    MaxLogits: tl.tensor, BestScores: tl.tensor, BestTokens: tl.tensor,  # [R, chunks]
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write each chunk's largest logit, its best token, and that token's score. The grid is `(R, chunks)`.

    A score is `(logit - the chunk's largest logit) / temperature` plus Gumbel noise. At temperature 0 it is only the
    difference of the logits.
    """
    row = tl.program_id(0).to(tl.int64)
    token_ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    temperature = tl.load(Temperature + row)
    Source = Logits + row * vocab_size + token_ids
    logits = tl.load(Source, mask=token_ids < vocab_size, other=float("-inf")).to(tl.float32)
    logits = tl.where(logits == logits, logits, float("inf"))  # As +inf, a NaN shows in the row's maximum.
    max_logit = tl.max(logits)
    scores = logits - tl.maximum(max_logit, -3e38)  # finite, so that a chunk that is all -inf gives no NaN
    if Threshold is not None:
        scores = tl.where(logits >= tl.load(Threshold + row), scores, float("-inf"))
    if temperature > 0:
        exponential = _exponential_noise(Keys, row, token_ids)
        scores = scores * (1 / temperature) - _fast_log(exponential)
    best_score = tl.max(scores)
    offset = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(MaxLogits + offset, max_logit)
    tl.store(BestScores + offset, best_score)
    tl.store(BestTokens + offset, tl.min(tl.where(scores == best_score, token_ids, vocab_size - 1)))


@triton.jit
def _sample_rows(
    MaxLogits: tl.tensor, BestScores: tl.tensor, BestTokens: tl.tensor,  # [R, num_chunks], from `_sample_chunks`
    Temperature: tl.tensor,  # [R]
    Tokens: tl.tensor,  # int32 [R]
    num_chunks: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the best of each row's chunks, or -1 if its largest logit is not finite. The grid is `(R,)`.

    Of tokens with equal scores, the one with the lowest id wins.
    """
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, BLOCK)
    join(PDL)
    temperature = tl.load(Temperature + row)
    mask = chunks < num_chunks
    chunk_max_logits = tl.load(MaxLogits + row * num_chunks + chunks, mask=mask, other=float("-inf"))
    scores = tl.load(BestScores + row * num_chunks + chunks, mask=mask, other=float("-inf"))
    candidates = tl.load(BestTokens + row * num_chunks + chunks, mask=mask, other=0)
    max_logit = tl.max(chunk_max_logits)
    # Each score is relative to the largest logit of its chunk. Make it relative to that of the row.
    scores += (chunk_max_logits - max_logit) / tl.where(temperature > 0, temperature, 1.0)
    token = tl.min(tl.where(scores == tl.max(scores), candidates, 2**31 - 1))
    tl.store(Tokens + row, tl.where(tl.abs(max_logit) < float("inf"), token, -1))


def sample(logits: Tensor, temperature: Tensor, keys: Tensor, threshold: Tensor | None) -> Tensor:
    """Sample int32 tokens `[R]` from `logits[R, V]`. All tensors are contiguous.

    Each chunk of the vocabulary finds its best token, so that even one row keeps many SMs busy. A second kernel then
    picks the best of those.
    """
    rows, vocab_size = logits.shape
    chunks = ceil_div(vocab_size, CHUNK_SIZE)
    max_logits = temperature.new_empty(rows, chunks)  # fp32
    best_scores = temperature.new_empty(rows, chunks)
    best_tokens = keys.new_empty(rows, chunks)  # int32
    tokens = keys.new_empty(rows)
    launch(
        _sample_chunks, (rows, chunks),
        logits, temperature, keys, threshold,  # inputs
        max_logits, best_scores, best_tokens,  # outputs
        vocab_size,
        BLOCK=CHUNK_SIZE,
    )  # fmt: skip
    launch(
        _sample_rows, (rows,),
        max_logits, best_scores, best_tokens, temperature,  # inputs
        tokens, chunks,
        BLOCK=next_pow2(chunks), num_warps=1,
    )  # fmt: skip
    return tokens
