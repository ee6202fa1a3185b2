"""MoBA's forward attention: the past pass over the picked chunks, and then the current pass.

Both passes are one FlashAttention kernel. Its softmax is in base 2, so `scale` includes log2(e), and every log-sum-exp
is in base 2. `kernels_tiles.py` explains places and the kernels' constants.

A query's bits do not depend on the others in its tile. Steps over the keys start where the chunk does, a step that a
query cannot see changes nothing for it, and each product that meets a sum is an explicit `tl.fma`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.kernels import LOG2_E, accumulate, scores
from ..runtime.launch import join, launch
from . import sizes
from .batch import ChunkBatch
from .kernels_route import SortedPicks
from .kernels_tiles import (
    load_keys_and_values,
    load_rows,
    locate_pick_of_single,
    locate_queries,
    shape_constants,
    store_rows,
)


@triton.jit(do_not_specialize=["chunk_size"])
def _moba_forward(
    Q: tl.tensor,  # [T, H, D]
    K: tl.tensor, V: tl.tensor, Pages: tl.tensor,  # packed or paged
    PastOut: tl.tensor, PastLse: tl.tensor,  # the results of the past pass, or None
    Out: tl.tensor, Lse: tl.tensor,  # written: [T, H, D] and [T, H], with a PAST axis after H in the past pass
    Tiles: tl.tensor, Order: tl.tensor, Chunks: tl.tensor,  # as `locate_queries` takes them
    Picks: tl.tensor,  # [T, H, PAST] in the past pass of singles, whose table is then Tiles, and otherwise None
    chunk_size: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PAGE: tl.constexpr, PAST: tl.constexpr,
    TILE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EVEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attend BM queries of one head to one chunk, by online softmax. Given an Order or Picks, it is the past pass.

    The grid is `past_grid` or `current_grid`, or for singles, a program for each head and pick, or for each head.
    """
    join(PDL)
    if Picks is None:
        located = locate_queries(Tiles, Order, Chunks, chunk_size, H, PAST, TILE, BM, BN)
    else:
        located = locate_pick_of_single(Tiles, Picks, chunk_size, H, PAST, BM, BN)
    head, places, out_places, mask, base, key_bounds, last_visible, valid_picks = located
    key_end = key_bounds[2]
    if key_bounds[0] >= key_end:
        return
    q = load_rows(Q, places, mask, D, BD)
    acc = tl.zeros([BM, BD], tl.float32)
    denominator = tl.zeros([BM], tl.float32)
    running_max = tl.full([BM], -1e30, tl.float32)

    if PastOut is not None:
        # A picked chunk counts as one key, whose score is its log-sum-exp and whose value is its partial result.
        for pick in range(valid_picks):
            past_lse = tl.load(PastLse + places * PAST + pick, mask, 0.0)
            new_max = tl.maximum(running_max, past_lse)
            rescale = tl.exp2(running_max - new_max)
            weight = tl.exp2(past_lse - new_max)
            past_out = load_rows(PastOut, places * PAST + pick, mask, D, BD)
            acc = tl.fma(acc, rescale[:, None], past_out * weight[:, None])
            denominator = tl.fma(denominator, rescale, weight)
            running_max = new_max

    # First come the steps whose keys every query sees, and then those that need a mask. An even past chunk has none.
    for masked in tl.static_range(1 if EVEN and (Order is not None or Picks is not None) else 2):
        for first_key in range(key_bounds[masked], key_bounds[masked + 1], BN):
            k, v = load_keys_and_values(K, V, Pages, base, first_key, key_end, head, H, D, PAGE, BN, BD, EVEN, masked)
            score = scores(q, tl.trans(k))
            if masked:
                score = tl.where(first_key + tl.arange(0, BN)[None, :] <= last_visible[:, None], score, -float("inf"))
            new_max = tl.maximum(running_max, tl.max(score, 1) * scale)
            p = tl.exp2(tl.fma(score, scale, -new_max[:, None]))
            rescale = tl.exp2(running_max - new_max)
            acc = accumulate(p.to(q.dtype), v, acc, rescale[:, None])
            denominator = tl.fma(denominator, rescale, tl.sum(p, 1))
            running_max = new_max
    store_rows(Out, out_places, mask, acc / denominator[:, None], D)
    tl.store(Lse + out_places, running_max + tl.log2(denominator), mask)


def softmax_scale(dim: int) -> float:
    """Return the factor that turns a product of a query and a key into a score in base 2."""
    return dim**-0.5 * LOG2_E


def pass_constants(q: Tensor, batch: ChunkBatch, tiles: sizes.MobaTiles) -> dict[str, Any]:
    """Return the constants and options of an attention kernel, forward or backward, for inputs like `q[T, H, D]`."""
    constants = shape_constants(q, batch)
    constants.update(
        PAST=batch.chunking.past,
        TILE=sizes.plan_tile(q.itemsize),
        BM=tiles.program_rows,
        BN=tiles.step_rows,
        EVEN=batch.chunking.size % tiles.step_rows == 0,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return constants


def past_grid(sorted_picks: SortedPicks, constants: dict[str, Any]) -> tuple[int]:
    """Return the grid of a past pass, which has a program for every BM pairs of each tile of pairs."""
    return (len(sorted_picks.tiles) * (constants["TILE"] // constants["BM"]),)


def current_grid(batch: ChunkBatch, constants: dict[str, Any]) -> tuple[int]:
    """Return the grid of a current pass, which has a program for every head and BM rows of each tile of queries."""
    return (len(batch.tiles) * constants["H"] * (constants["TILE"] // constants["BM"]),)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: ChunkBatch,
    sorted_picks: SortedPicks | None,
    out_dtype: torch.dtype | None = None,
    single_picks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the attention `[T, H, D]` of `q[T, H, D]` to packed or paged k and v, and its fp32 log-sum-exp `[T, H]`.

    The result has `out_dtype`, or else q's. The rows of the batch's singles are left unwritten, unless the picks
    `[T, H, past]` are given as `single_picks`.
    """
    tokens, heads, dim = q.shape
    chunk_size, past, _ = batch.chunking
    scale = softmax_scale(dim)
    constants = pass_constants(q, batch, sizes.forward(dim, q.itemsize))
    past_out = past_lse = None
    if sorted_picks is not None or (single_picks is not None and past):
        past_out = q.new_empty(tokens, heads, past, dim, dtype=out_dtype)
        past_lse = q.new_empty(tokens, heads, past, dtype=torch.float32)
    out = q.new_empty(tokens, heads, dim, dtype=out_dtype)
    lse = q.new_empty(tokens, heads, dtype=torch.float32)

    def past_pass(
        grid: tuple[int, ...], tiles: Tensor, *, order: Tensor | None = None, picks: Tensor | None = None
    ) -> None:
        chunks = None if order is None else batch.chunks
        launch(
            _moba_forward, grid, q, k, v, batch.pages,
            None, None, past_out, past_lse,  # PastOut, PastLse, Out, Lse
            tiles, order, chunks, picks, chunk_size, scale, **constants,
        )  # fmt: skip

    def current_pass(grid: tuple[int, ...], tiles: Tensor) -> None:
        launch(
            _moba_forward, grid, q, k, v, batch.pages, past_out, past_lse, out, lse,
            tiles, None, None, None,  # Tiles, Order, Chunks, Picks
            chunk_size, scale, **constants,
        )  # fmt: skip

    if sorted_picks is not None:
        past_pass(past_grid(sorted_picks, constants), sorted_picks.tiles, order=sorted_picks.order)
    current_pass(current_grid(batch, constants), batch.tiles)
    if single_picks is not None:
        constants["TILE"] = constants["BM"]  # a single is one program's tile
        past_pass((len(batch.singles) * heads * past,), batch.singles, picks=single_picks)
        current_pass((len(batch.singles) * heads,), batch.singles)
    return out, lse
