"""The grouped products whose results are rows. Each gathers its input while loading it, and starts from its adapter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import gated
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels_tiles import adapted, below, crowd, find_rows, grouped, load_shares, product, rank, tile_rows


@triton.jit
def _shrink(
    X: tl.tensor, Order: tl.tensor, Offsets: tl.tensor, Factor: tl.tensor, Keep: tl.tensor, Scales: tl.tensor,
    Z: tl.tensor, scale: tl.tensor, R: tl.constexpr, K: tl.constexpr, GATHER: tl.constexpr, TRANSPOSED: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (R + BN - 1) // BN
    join(PDL)
    expert, first, end = find_rows(Offsets, tl.program_id(0) // blocks, E, BM)
    if first == end:
        return
    row, pair, live = tile_rows(Order, first, end, BM)
    token, n = pair // TOPK, tl.program_id(0) % blocks * BN + tl.arange(0, BN)[None, :]
    wanted, rows, acc = below(n, R, BN), X + (token if GATHER else row) * K, tl.zeros([BM, BN], tl.float32)
    if Keep is None:
        acc = product(acc, rows, Factor, expert, n, wanted, R, K, BK, TRANSPOSED)
    else:
        acc = product(acc, rows, Factor, expert, n, wanted, R, K, BK, TRANSPOSED, Keep + token * K)
    if Scales is not None:
        acc *= tl.load(Scales + token * R + n, wanted, 0.0).to(tl.float32)
    tl.store(Z + row * R + n, acc * scale, live & wanted)


@triton.jit
def _gate_up(
    X: tl.tensor, Order: tl.tensor, Offsets: tl.tensor, Weight: tl.tensor, Z: tl.tensor, B: tl.tensor,
    Shares: tl.tensor, Hidden: tl.tensor, Projected: tl.tensor, H: tl.constexpr, INNER: tl.constexpr, R: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Gate and up alternate in a tile's columns, so one thread holds both of a channel."""
    blocks: tl.constexpr = (2 * INNER + BN - 1) // BN
    join(PDL)
    expert, first, end = find_rows(Offsets, tl.program_id(0) // blocks, E, BM)
    if first == end:
        return
    row, pair, live = tile_rows(Order, first, end, BM)
    start, j = tl.program_id(0) % blocks * (BN // 2), tl.arange(0, BN)[None, :]
    n, wanted = start + j // 2 + j % 2 * INNER, below(start + j // 2, INNER, BN // 2)
    shares = load_shares(Shares, Order, first, end, BM)
    acc = adapted(Z, B, None, row, None, expert, n, wanted, 2 * INNER, R, False)
    acc = product(acc, X + pair // TOPK * H, Weight, expert, n, wanted, 2 * INNER, H, BK, False)
    gate, up = tl.split(tl.reshape(acc.to(X.dtype.element_ty), [BM, BN // 2, 2]))
    c = start + tl.arange(0, BN // 2)[None, :]
    inside = live & below(c, INNER, BN // 2)
    if Projected is not None:
        tl.store(Projected + row * (2 * INNER) + c, gate, inside)
        tl.store(Projected + row * (2 * INNER) + INNER + c, up, inside)
    tl.store(Hidden + row * INNER + c, gated(gate, up) * shares, inside)


@triton.jit
def _scatter(
    X: tl.tensor, Order: tl.tensor, Offsets: tl.tensor, Weight: tl.tensor, Z: tl.tensor, Factor: tl.tensor,
    Keep: tl.tensor, Pairs: tl.tensor, N: tl.constexpr, K: tl.constexpr, R: tl.constexpr, TRANSPOSED: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (N + BN - 1) // BN
    join(PDL)
    expert, first, end = find_rows(Offsets, tl.program_id(0) // blocks, E, BM)
    if first == end:
        return
    row, pair, live = tile_rows(Order, first, end, BM)
    n = tl.program_id(0) % blocks * BN + tl.arange(0, BN)[None, :]
    wanted = below(n, N, BN)
    acc = adapted(Z, Factor, Keep, row, pair // TOPK, expert, n, wanted, N, R, TRANSPOSED)
    acc = product(acc, X + row * K, Weight, expert, n, wanted, N, K, BK, TRANSPOSED)
    tl.store(Pairs + pair * N + n, acc, live & wanted)


@triton.jit
def _combine(
    Ids: tl.tensor, Pairs: tl.tensor, Y: tl.tensor, Parts: tl.tensor, Totals: tl.tensor,
    E: tl.constexpr, TOPK: tl.constexpr, H: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Nothing was written for a pair that has no expert."""
    token, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    if Pairs is not None:
        total = tl.zeros([BLOCK], tl.float32)
        for place in tl.static_range(TOPK):
            expert = tl.load(Ids + token * TOPK + place)
            total += tl.load(Pairs + (token * TOPK + place) * H + c, (c < H) & (expert >= 0) & (expert < E), 0.0)
        tl.store(Y + token * H + c, total, c < H)
    if Parts is not None:
        places = tl.arange(0, triton.next_power_of_2(TOPK))[:, None]
        part, pair = tl.arange(0, triton.next_power_of_2(PARTS))[None, :], token * TOPK + places
        own = (places < TOPK) & (tl.program_id(1) == 0)
        experts = tl.load(Ids + pair, own, -1)
        parts = tl.load(Parts + pair * PARTS + part, (part < PARTS) & (experts >= 0) & (experts < E), 0.0)
        tl.store(Totals + pair, tl.sum(parts, 1, keep_dims=True), own)


@compilable
def moe_shrink(
    x: Tensor, order: Tensor, offsets: Tensor, k: int, gather: bool, factor: Tensor, transposed: bool,
    keep: Tensor | None, scales: Tensor | None, scale: float,
) -> Tensor:  # fmt: skip
    """The scaled middle of an adapter, `[rows, r]`. x holds rows, or with `gather`, tokens."""
    r, depth = int(factor.shape[2 if transposed else 1]), int(x.shape[1])
    tile = sizes.fit(sizes.shrink(crowd(order, offsets, k)), r, depth, x.itemsize)
    z, (grid, constants) = x.new_empty(order.shape[0], r), grouped(order, offsets, k, r, tile)
    launch(
        _shrink, grid, x, order, offsets, factor, keep, scales, z, scale,
        R=r, K=depth, GATHER=gather, TRANSPOSED=transposed, **constants,
    )  # fmt: skip
    return z


@compilable
def moe_gate_up(
    x: Tensor, order: Tensor, offsets: Tensor, k: int, weight: Tensor, z: Tensor | None, b: Tensor | None,
    shares: Tensor, saving: bool,
) -> list[Tensor]:  # fmt: skip
    """The hidden rows times their routing weights, and if `saving`, the rows of gate and up."""
    rows, both, width = order.shape[0], int(weight.shape[1]), int(weight.shape[2])
    tile = sizes.fit(sizes.product(crowd(order, offsets, k)), both, width, x.itemsize)
    hidden, projected = x.new_empty(rows, both // 2), x.new_empty(rows, both) if saving else None
    grid, constants = grouped(order, offsets, k, both, tile)
    launch(
        _gate_up, grid, x, order, offsets, weight, z, b, shares, hidden, projected,
        H=width, INNER=both // 2, R=rank(z), **constants,
    )  # fmt: skip
    return [hidden] if projected is None else [hidden, projected]


@compilable
def moe_scatter(
    rows: Tensor, order: Tensor, offsets: Tensor, k: int, weight: Tensor, z: Tensor | None, factor: Tensor | None,
    keep: Tensor | None, transposed: bool,
) -> Tensor:  # fmt: skip
    """Rows times their expert's weight, in the order of the pairs: the down projection, or transposed, x's gradient."""
    columns, depth = int(weight.shape[2 if transposed else 1]), int(rows.shape[1])
    tile = sizes.fit(sizes.product(crowd(order, offsets, k)), columns, depth, rows.itemsize)
    pairs, (grid, constants) = rows.new_empty(order.shape[0], columns), grouped(order, offsets, k, columns, tile)
    launch(
        _scatter, grid, rows, order, offsets, weight, z, factor, keep, pairs,
        N=columns, K=depth, R=rank(z), TRANSPOSED=transposed, **constants,
    )  # fmt: skip
    return pairs


@compilable
def moe_combine(pairs: Tensor | None, parts: Tensor | None, ids: Tensor, experts: int) -> list[Tensor]:
    """Of those that are given: `pairs[T * k, H]` summed to `[T, H]`, and `parts[T * k, n]` summed to `[T, k]`."""
    tokens, k, width = ids.shape[0], int(ids.shape[1]), 1 if pairs is None else int(pairs.shape[1])
    y = None if pairs is None else pairs.new_empty(tokens, width)
    totals, block = (
        None if parts is None else parts.new_empty(tokens, k, dtype=torch.float32),
        min(next_pow2(width), 2048),
    )
    launch(
        _combine, (tokens, ceil_div(width, block)), ids, pairs, y, parts, totals,
        E=experts, TOPK=k, H=width, PARTS=rank(parts), BLOCK=block, num_warps=max(block // 256, 1),
    )  # fmt: skip
    return [result for result in (y, totals) if result is not None]
