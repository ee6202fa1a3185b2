import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import join, launch, touch


@triton.jit
def _rotate(low: tl.tensor, high: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # The explicit fma keeps the compiler from contracting the two kernels differently.
    return tl.fma(low, cos, -high * sin), tl.fma(high, cos, low * sin)


@triton.jit
def _normalised(
    low: tl.tensor, high: tl.tensor, Weight: tl.tensor, d: tl.tensor, eps: tl.tensor, dtype: tl.constexpr,
    D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Both kernels give it the same tile, so they sum in the same order."""
    w_low = tl.load(Weight + d, d < D // 2, 0.0).to(tl.float32)
    w_high = tl.load(Weight + d + D // 2, d < D // 2, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(tl.fma(low, low, high * high), 1, keep_dims=True) / D + eps)
    return (low * scale * w_low).to(dtype).to(tl.float32), (high * scale * w_high).to(dtype).to(tl.float32)


@triton.jit
def _rope(
    X: tl.tensor, Cos: tl.tensor, Sin: tl.tensor, Weight: tl.tensor, Y: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    h, d = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.arange(0, BD)[None, :]
    at, inside = (token * HEADS + h) * D + d, (h < HEADS) & (d < D // 2)
    join(PDL)
    cos = tl.load(Cos + token * D + d, d < D // 2, 0.0).to(tl.float32)
    sin = tl.load(Sin + token * D + d, d < D // 2, 0.0).to(tl.float32)
    low = tl.load(X + at, inside, 0.0).to(tl.float32)
    high = tl.load(X + at + D // 2, inside, 0.0).to(tl.float32)
    if Weight is not None:
        low, high = _normalised(low, high, Weight, d, eps, Y.dtype.element_ty, D)
    low, high = _rotate(low, high, cos, sin)
    tl.store(Y + at, low, inside)
    tl.store(Y + at + D // 2, high, inside)


@triton.jit
def _rope_cache(
    QKV: tl.tensor, Cos: tl.tensor, Sin: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Slots: tl.tensor,
    QWeight: tl.tensor, KWeight: tl.tensor, Q: tl.tensor, eps: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BH: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BH heads of one token: query heads first, then key heads with their values."""
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    q_blocks: tl.constexpr = (Q_HEADS + BH - 1) // BH
    is_q = block < q_blocks
    h = tl.where(is_q, block, block - q_blocks) * BH + tl.arange(0, BH)[:, None]
    d = tl.arange(0, BD)[None, :]
    in_half = d < D // 2
    inside = (h < tl.where(is_q, Q_HEADS, KV_HEADS)) & in_half
    source = QKV + (token * (Q_HEADS + 2 * KV_HEADS) + tl.where(is_q, 0, Q_HEADS) + h) * D + d
    if QWeight is not None:
        weight = QWeight if is_q else KWeight
        touch(weight + tl.arange(0, 16) * D // 16, PDL)
    join(PDL)
    # All loads go first: at one token, the kernel costs one round trip to memory.
    slot = tl.load(Slots + token).to(tl.int64)
    cos = tl.load(Cos + token * D + d, in_half, 0.0).to(tl.float32)
    sin = tl.load(Sin + token * D + d, in_half, 0.0).to(tl.float32)
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + D // 2, inside, 0.0).to(tl.float32)
    v_low = tl.load(source + KV_HEADS * D, inside & (block >= q_blocks), 0.0)
    v_high = tl.load(source + KV_HEADS * D + D // 2, inside & (block >= q_blocks), 0.0)
    if QWeight is not None:
        low, high = _normalised(low, high, weight, d, eps, Q.dtype.element_ty, D)
    low, high = _rotate(low, high, cos, sin)
    if is_q:
        tl.store(Q + (token * Q_HEADS + h) * D + d, low, inside)
        tl.store(Q + (token * Q_HEADS + h) * D + d + D // 2, high, inside)
    else:
        at = ((slot // PAGE * KV_HEADS + h) * PAGE + slot % PAGE) * D + d
        tl.store(Keys + at, low, inside)
        tl.store(Keys + at + D // 2, high, inside)
        tl.store(Values + at, v_low, inside)
        tl.store(Values + at + D // 2, v_high, inside)


def _sizes(dim: int) -> dict[str, int]:
    return {"D": dim, "BH": 8, "BD": next_pow2(dim // 2), "num_warps": 2}


def rope(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    tokens, heads, dim = x.shape
    y, sizes = torch.empty_like(x), _sizes(dim)
    launch(_rope, (tokens, ceil_div(heads, sizes["BH"])), x, cos, sin, weight, y, eps, HEADS=heads, **sizes)
    return y


def rope_cache(
    qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float,
) -> Tensor:  # fmt: skip
    _, _, kv_heads, block_size, dim = cache.shape
    tokens, q_heads = qkv.shape[0], qkv.shape[1] - 2 * kv_heads
    q, sizes = qkv.new_empty(tokens, q_heads, dim), _sizes(dim)
    grid = (tokens, ceil_div(q_heads, sizes["BH"]) + ceil_div(kv_heads, sizes["BH"]))
    launch(
        _rope_cache, grid, qkv, cos, sin, cache[0], cache[1], slots, q_weight, k_weight, q, eps,
        Q_HEADS=q_heads, KV_HEADS=kv_heads, PAGE=block_size, **sizes,
    )  # fmt: skip
    return q
