import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import INTERPRETED, join, launch
from .reference import MIX

CHUNK = 2048
_MIX_A, _MIX_B = tl.constexpr(MIX[0]), tl.constexpr(MIX[1])
_HARDWARE_LOG = tl.constexpr(not INTERPRETED and torch.version.hip is None)


@triton.jit
def _penalize(
    Logits: tl.tensor, Seen: tl.tensor, Slots: tl.tensor, Penalties: tl.tensor, Out: tl.tensor, vocab: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, v = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    slot, own = tl.load(Slots + row).to(tl.int64), Penalties + row * 3
    repetition, presence, frequency = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    x = tl.load(Logits + row * vocab + v, v < vocab, 0.0).to(tl.float32)
    history = tl.load(Seen + slot * vocab + v, (v < vocab) & (slot >= 0), 0)
    x = tl.where(history > 0, tl.where(x > 0, x / repetition, x * repetition), x)
    tl.store(Out + row * vocab + v, x - tl.where(history > 1, presence, 0.0) - frequency * (history // 2), v < vocab)


@triton.jit
def _from_rank(rank: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The value of `dtype`, as fp32, whose place in ascending order of all bit patterns is `rank`."""
    sign: tl.constexpr = 1 << (dtype.primitive_bitwidth - 1)
    bits = tl.where(rank >= sign, rank - sign, 2 * sign - 1 - rank)
    if dtype.primitive_bitwidth == 16:
        x = bits.to(tl.uint16).to(dtype, bitcast=True).to(tl.float32)
    else:
        x = bits.to(tl.uint32).to(dtype, bitcast=True)
    return tl.where(x == x, x, tl.where(rank >= sign, float("inf"), float("-inf")))


@triton.jit
def _search(
    Row: tl.tensor, vocab: tl.tensor, goal: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    BY_MASS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The largest bound such that the logits at or above it reach `goal`, in number or in mass.

    No sort: each pass over the row settles two bits of the bound.
    """
    dtype: tl.constexpr = Row.dtype.element_ty
    rank = tl.zeros([], tl.int64)
    for settled in range(0, dtype.primitive_bitwidth, 2):
        step = tl.full([], 1, tl.int64) << (dtype.primitive_bitwidth - 2 - settled)
        a, b, c = _from_rank(rank + step, dtype), _from_rank(rank + 2 * step, dtype), _from_rank(rank + 3 * step, dtype)
        at_a, at_b, at_c = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for first in tl.range(0, vocab, BLOCK, num_stages=3):
            v = first + tl.arange(0, BLOCK)
            x = tl.load(Row + v, v < vocab, float("-inf")).to(tl.float32)
            weight = tl.exp((x - top) * (1 / temperature)) if BY_MASS else 1.0
            at_a += tl.where(x >= a, weight, 0.0)
            at_b += tl.where(x >= b, weight, 0.0)
            at_c += tl.where(x >= c, weight, 0.0)
        rank += step * tl.where(tl.sum(at_c) >= goal, 3, tl.where(tl.sum(at_b) >= goal, 2, tl.sum(at_a) >= goal))
    return _from_rank(rank, dtype)


@triton.jit
def _cutoff(
    Logits: tl.tensor, Temperature: tl.tensor, TopK: tl.tensor, TopP: tl.tensor, MinP: tl.tensor, Out: tl.tensor,
    vocab: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    join(PDL)
    temperature, top_k = tl.load(Temperature + row), tl.load(TopK + row)
    top_p, min_p = tl.load(TopP + row), tl.load(MinP + row)
    logits, lowest = Logits + row * vocab, tl.full([], float("-inf"), tl.float32)
    if (temperature > 0) & (top_k > 0) & (top_k < vocab):
        lowest = _search(logits, vocab, top_k, 0.0, 1.0, False, BLOCK)
    if (temperature > 0) & ((top_p < 1) | (min_p > 0)):
        tops = tl.full([BLOCK], float("-inf"), tl.float32)
        for first in tl.range(0, vocab, BLOCK, num_stages=3):
            v = first + tl.arange(0, BLOCK)
            tops = tl.maximum(tops, tl.load(logits + v, v < vocab, float("-inf")).to(tl.float32))
        top = tl.max(tops)
        if top_p < 1:
            mass = tl.zeros([BLOCK], tl.float32)
            for first in tl.range(0, vocab, BLOCK, num_stages=3):
                v = first + tl.arange(0, BLOCK)
                x = tl.load(logits + v, v < vocab, float("-inf")).to(tl.float32)
                mass += tl.where(x >= lowest, tl.exp((x - top) * (1 / temperature)), 0.0)
            by_mass = _search(logits, vocab, top_p * tl.sum(mass), top, temperature, True, BLOCK)
            lowest = tl.maximum(lowest, tl.minimum(by_mass, top))
        if min_p > 0:
            lowest = tl.maximum(lowest, top + temperature * tl.log(min_p))
    tl.store(Out + row, lowest)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_A
    x = (x ^ (x >> 15)) * _MIX_B
    return x ^ (x >> 16)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    if _HARDWARE_LOG:  # one instruction in place of twenty, within 2^-22
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * 0.69314718
    else:
        return tl.log(x)


@triton.jit
def _sample_chunks(
    Logits: tl.tensor, Temperature: tl.tensor, Keys: tl.tensor, Lowest: tl.tensor,
    Tops: tl.tensor, Scores: tl.tensor, Winners: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each chunk's largest logit, and its best token with that token's score relative to the largest logit."""
    row, v = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    temperature = tl.load(Temperature + row)
    x = tl.load(Logits + row * vocab + v, v < vocab, float("-inf")).to(tl.float32)
    x = tl.where(x == x, x, float("inf"))
    top = tl.max(x)
    score = x - tl.maximum(top, -3e38)
    if Lowest is not None:
        score = tl.where(x >= tl.load(Lowest + row), score, float("-inf"))
    if temperature > 0:
        first = _mix(tl.load(Keys + 2 * row).to(tl.uint32, bitcast=True))
        second = _mix(_mix(tl.load(Keys + 2 * row + 1).to(tl.uint32, bitcast=True) ^ first) + 1)
        bits = _mix(_mix(v.to(tl.uint32) + first) ^ second) & 0x7FFFFFFF
        draw = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        wait = tl.where(draw < 2.0**-6, draw * (1 + draw * (0.5 + draw * (1 / 3))), -_log(1 - draw))  # -log1p(-draw)
        score = score * (1 / temperature) - _log(wait)
    best = tl.max(score)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(Tops + at, top)
    tl.store(Scores + at, best)
    tl.store(Winners + at, tl.min(tl.where(score == best, v, vocab - 1)))


@triton.jit
def _sample_rows(
    Tops: tl.tensor, Scores: tl.tensor, Winners: tl.tensor, Temperature: tl.tensor, Out: tl.tensor, chunks: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    join(PDL)
    temperature = tl.load(Temperature + row)
    tops = tl.load(Tops + row * chunks + c, c < chunks, float("-inf"))
    scores = tl.load(Scores + row * chunks + c, c < chunks, float("-inf"))
    winners = tl.load(Winners + row * chunks + c, c < chunks, 0)
    top = tl.max(tops)
    scores += (tops - top) / tl.where(temperature > 0, temperature, 1.0)
    token = tl.min(tl.where(scores == tl.max(scores), winners, 2**31 - 1))
    tl.store(Out + row, tl.where(tl.abs(top) < float("inf"), token, -1))


def penalize(logits: Tensor, seen: Tensor, slots: Tensor, penalties: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out = torch.empty_like(logits, dtype=torch.float32)
    launch(_penalize, (rows, ceil_div(vocab, CHUNK)), logits, seen, slots, penalties, out, vocab, BLOCK=CHUNK)
    return out


def cutoff(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out, block = torch.empty_like(temperature), min(next_pow2(vocab), 8192)
    warps = max(block // 256, 1)
    launch(_cutoff, (rows,), logits, temperature, top_k, top_p, min_p, out, vocab, BLOCK=block, num_warps=warps)
    return out


def sample(logits: Tensor, temperature: Tensor, keys: Tensor, lowest: Tensor | None) -> Tensor:
    rows, vocab = logits.shape
    chunks = ceil_div(vocab, CHUNK)
    tops, scores = temperature.new_empty(rows, chunks), temperature.new_empty(rows, chunks)
    winners, out = keys.new_empty(rows, chunks), keys.new_empty(rows)
    launch(_sample_chunks, (rows, chunks), logits, temperature, keys, lowest, tops, scores, winners, vocab, BLOCK=CHUNK)
    launch(_sample_rows, (rows,), tops, scores, winners, temperature, out, chunks, BLOCK=next_pow2(chunks), num_warps=1)
    return out
