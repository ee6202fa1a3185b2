"""A token or a few: each pair reads its expert's weights at the copy rate, and nothing is sorted."""

import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import gated
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes


@triton.jit
def _pair_gate_up(
    X: tl.tensor, Weight: tl.tensor, Ids: tl.tensor, Shares: tl.tensor, Hidden: tl.tensor,
    E: tl.constexpr, TOPK: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pair, c = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)[:, None]
    join(PDL)
    expert, share = tl.load(Ids + pair).to(tl.int64), tl.load(Shares + pair).to(tl.float32)
    rows, live = Weight + (expert * (2 * INNER) + c) * H, (c < INNER) & (expert >= 0) & (expert < E)
    gates, ups = tl.zeros([BN, BK], tl.float32), tl.zeros([BN, BK], tl.float32)
    for at in range(0, H, BK):
        k = at + tl.arange(0, BK)[None, :]
        x = tl.load(X + pair // TOPK * H + k, k < H, 0.0).to(tl.float32)
        gates += x * tl.load(rows + k, live & (k < H), 0.0, eviction_policy="evict_first")
        ups += x * tl.load(rows + INNER * H + k, live & (k < H), 0.0, eviction_policy="evict_first")
    gate, up = tl.sum(gates, 1, keep_dims=True), tl.sum(ups, 1, keep_dims=True)
    tl.store(Hidden + pair * INNER + c, gated(gate.to(X.dtype.element_ty), up.to(X.dtype.element_ty)) * share, live)


@triton.jit
def _pair_down(
    Hidden: tl.tensor, Weight: tl.tensor, Ids: tl.tensor, Y: tl.tensor,
    E: tl.constexpr, TOPK: tl.constexpr, H: tl.constexpr, INNER: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums BN outputs over all of a token's experts."""
    token, n = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)
    places = tl.arange(0, triton.next_power_of_2(TOPK))
    join(PDL)
    experts = tl.load(Ids + token * TOPK + places, places < TOPK, -1).to(tl.int64)[None, :, None]
    rows, live = Weight + (experts * H + n[:, None, None]) * INNER, (experts >= 0) & (experts < E)
    acc = tl.zeros([BN, places.shape[0], BK], tl.float32)
    for at in tl.range(0, INNER, BK, loop_unroll_factor=3):
        k = at + tl.arange(0, BK)[None, None, :]
        hidden = tl.load(Hidden + (token * TOPK + places[None, :, None]) * INNER + k, live & (k < INNER), 0.0)
        weight = tl.load(rows + k, live & (k < INNER) & (n[:, None, None] < H), 0.0, eviction_policy="evict_first")
        acc += hidden.to(tl.float32) * weight
    tl.store(Y + token * H + n, tl.sum(tl.sum(acc, 2), 1), n < H)


@compilable
def moe_by_pairs(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    (experts, width, inner), tokens, k = map(int, down.shape), ids.shape[0], int(ids.shape[1])
    hidden, y = x.new_empty(tokens * k, inner), x.new_empty(tokens, width)
    shape, tile = {"E": experts, "TOPK": k, "H": width, "INNER": inner}, sizes.pair_gate_up()
    columns = _columns(tile, width)
    launch(
        _pair_gate_up, (ceil_div(inner, columns), tokens * k), x, gate_up, ids, shares, hidden,
        BN=columns, BK=min(tile.depth, next_pow2(width)), num_warps=tile.warps, **shape,
    )  # fmt: skip
    tile = sizes.pair_down()
    columns = _columns(tile, inner)
    launch(
        _pair_down, (ceil_div(width, columns), tokens), hidden, down, ids, y,
        BN=columns, BK=min(tile.depth, next_pow2(inner)), num_warps=tile.warps, **shape,
    )  # fmt: skip
    return y


def _columns(tile: sizes.Tile, depth: int) -> int:
    """A shallower weight gives a program more of its rows."""
    return tile.columns * min(max(tile.depth // next_pow2(depth), 1), 16)
