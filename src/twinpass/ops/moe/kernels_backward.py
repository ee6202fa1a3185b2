"""The products that only the backward pass has. Each sum has a fixed order, and none uses atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import gated, gated_backward
from ..runtime.backend import ceil_div
from ..runtime.launch import compilable, join, launch, touch
from . import sizes
from .kernels_tiles import accumulate, adapted, below, crowd, find_rows, grouped, load_shares, product, rank, tile_rows


@triton.jit
def _pieces(tile: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """The tile's columns, WIDTH at a time. A whole one would not fit the registers beside gate and up."""
    pieces = (tile,)  # type: tuple
    for _ in tl.static_range(4):
        if pieces[0].shape[1] > WIDTH:
            halves = ()  # type: tuple
            for i in tl.static_range(len(pieces)):
                pair = tl.reshape(pieces[i], [tile.shape[0], 2, pieces[i].shape[1] // 2])
                left, right = tl.split(tl.permute(pair, 0, 2, 1))
                halves += (left, right)
            pieces = halves
    return pieces


@triton.jit
def _gate_up_backward(
    DY: tl.tensor, Order: tl.tensor, Offsets: tl.tensor, Down: tl.tensor, DZ: tl.tensor, A: tl.tensor, Keep: tl.tensor,
    Projected: tl.tensor, Shares: tl.tensor, DProjected: tl.tensor, DShares: tl.tensor, Hidden: tl.tensor,
    H: tl.constexpr, INNER: tl.constexpr, R: tl.constexpr, PIECE: tl.constexpr,
    E: tl.constexpr, TOPK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Back through the down projection, the routing weight and SwiGLU."""
    blocks: tl.constexpr = (INNER + BN - 1) // BN
    join(PDL)
    expert, first, end = find_rows(Offsets, tl.program_id(0) // blocks, E, BM)
    if first == end:
        return
    row, pair, live = tile_rows(Order, first, end, BM)
    block = tl.program_id(0) % blocks
    n = block * BN + tl.arange(0, BN)[None, :]
    wanted, shares = below(n, INNER, BN), load_shares(Shares, Order, first, end, BM)
    line = tl.arange(0, 8)[None, :]  # gate and up are fetched while the product runs
    column = line // 4 * INNER + tl.minimum(block * BN + line % 4 * (BN // 4), INNER - 1)
    touch(Projected + row * (2 * INNER) + column, PDL)
    acc = adapted(DZ, A, Keep, row, pair // TOPK, expert, n, wanted, INNER, R, True)
    acc = product(acc, DY + pair // TOPK * H, Down, expert, n, wanted, INNER, H, BK, True)
    pieces = _pieces(acc.to(DY.dtype.element_ty), PIECE)
    for i in tl.static_range(BN // PIECE):
        c = block * BN + i * PIECE + tl.arange(0, PIECE)[None, :]
        at, exists, dhidden = row * (2 * INNER) + c, below(c, INNER, BN), pieces[i].to(tl.float32)
        gate, up = tl.load(Projected + at, exists, 0.0).to(tl.float32), tl.load(Projected + at + INNER, exists, 0.0)
        dgate, dup = gated_backward(dhidden * shares, gate, up)
        tl.store(DProjected + at, dgate, live & exists)
        tl.store(DProjected + at + INNER, dup, live & exists)
        hidden = gated(gate, up)
        if Hidden is not None:
            tl.store(Hidden + row * INNER + c, hidden * shares, live & exists)
        tl.store(
            DShares + (pair * blocks + block) * (BN // PIECE) + i, tl.sum(dhidden * hidden, 1, keep_dims=True), live
        )


@triton.jit
def _weight_backward(
    Left: tl.tensor, Right: tl.tensor, Order: tl.tensor, Offsets: tl.tensor, Keep: tl.tensor, Out: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, TOPK: tl.constexpr, GATHER: tl.constexpr, TRANSPOSE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (N + BN - 1) // BN
    m = tl.program_id(0) // blocks * BM + tl.arange(0, BM)
    n, expert = tl.program_id(0) % blocks * BN + tl.arange(0, BN), tl.program_id(1)
    join(PDL)
    acc, end = tl.zeros([BM, BN], tl.float32), tl.load(Offsets + expert + 1)
    for first in range(tl.load(Offsets + expert), end, BK):
        row = first + tl.arange(0, BK)
        live = (row < end)[:, None]
        token = (tl.load(Order + row, row < end, 0) // TOPK).to(tl.int64)[:, None]
        row64, inside = row.to(tl.int64)[:, None], live & below(m, M, BM)[None, :]
        left = tl.load(Left + (token if GATHER else row64) * M + m[None, :], inside, 0.0)
        if Keep is not None:
            left = tl.where(tl.load(Keep + token * M + m[None, :], inside, False), left, tl.zeros_like(left))
        acc = accumulate(
            acc, tl.trans(left), tl.load(Right + row64 * N + n[None, :], live & below(n, N, BN)[None, :], 0.0)
        )
    at = n[None, :] * M + m[:, None] if TRANSPOSE else m[:, None] * N + n[None, :]
    tl.store(Out + expert.to(tl.int64) * (M * N) + at, acc, below(m, M, BM)[:, None] & below(n, N, BN)[None, :])


@compilable
def moe_gate_up_backward(
    dy: Tensor, order: Tensor, offsets: Tensor, k: int, down: Tensor, dz: Tensor | None, a: Tensor | None,
    keep: Tensor | None, projected: Tensor, shares: Tensor, needs_hidden: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradient of gate and up, parts of that of the routing weights, and if needed, the hidden rows again."""
    rows, width, inner = order.shape[0], int(down.shape[1]), int(down.shape[2])
    tile = sizes.fit(sizes.product(crowd(order, offsets, k)), inner, width, dy.itemsize)
    piece = min(tile.columns, sizes.PIECE)
    parts = ceil_div(inner, tile.columns) * (tile.columns // piece)
    results = [dy.new_empty(rows, 2 * inner), dy.new_empty(rows, parts, dtype=torch.float32)]
    hidden, (grid, constants) = (
        dy.new_empty(rows, inner) if needs_hidden else None,
        grouped(order, offsets, k, inner, tile),
    )
    launch(
        _gate_up_backward, grid, dy, order, offsets, down, dz, a, keep, projected, shares, *results, hidden,
        H=width, INNER=inner, R=rank(dz), PIECE=piece, **constants,
    )  # fmt: skip
    return results if hidden is None else [*results, hidden]


@compilable
def moe_weight_backward(
    left: Tensor, right: Tensor, order: Tensor, offsets: Tensor, k: int, gather: bool, keep: Tensor | None,
    transpose: bool, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """For each expert, `left.T @ right` over its rows, or the transpose of that. With `gather`, left holds tokens."""
    m, n, experts = int(left.shape[1]), int(right.shape[1]), int(offsets.shape[0]) - 1
    rule = sizes.factor_backward if n <= 64 or keep is not None else sizes.weight_backward
    tile = sizes.fit(rule(crowd(order, offsets, k)), n, 1024, left.itemsize)
    out = left.new_empty(experts, *((n, m) if transpose else (m, n)), dtype=dtype)
    launch(
        _weight_backward, (ceil_div(m, tile.rows) * ceil_div(n, tile.columns), experts), left, right, order, offsets,
        keep, out, M=m, N=n, TOPK=k, GATHER=gather, TRANSPOSE=transpose, BM=tile.rows, BN=tile.columns, BK=tile.depth,
        num_warps=tile.warps, maxnreg=tile.registers,
        num_stages=2 * tile.stages - 1 if gather else tile.stages,  # Triton spends every other one on the indices
    )  # fmt: skip
    return out
