"""The gradients of a block on Hopper, in one kernel that reads its inputs from memory once.

`kernels_backward.py` has the equations, and `kernels_hopper.py` explains tiles and factors.
"""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..runtime.launch import join, launch, touch
from .kernels_hopper import (
    BF16_ROWS,
    PRODUCT,
    N,
    attend,
    decay_over_block,
    join_warps,
    load_fp32,
    log2_decays,
    multiply,
    new_tiles,
    overflows,
    publish,
    read_tile,
    running_sums,
    start_copy,
    start_product,
    store_bf16,
    thread_numbers,
    tile_indices,
    views,
    write_factor,
)
from .kernels_tiles import BLOCK_COLUMNS, BLOCK_END, LOG2_E


@gluon.jit
def _add_later_sums(total: gl.tensor, terms: gl.tensor, scratch: gl.tuple) -> gl.tensor:
    """Return `total` plus the sum of each row of `terms` with all later rows. `scratch` is two free tiles."""
    write_factor(scratch, terms)
    publish()
    return running_sums(scratch, False, total)


@gluon.jit
def _wkv7_hopper_gradients(
    R: gl.tensor, LogW: gl.tensor, K: gl.tensor, V: gl.tensor, A: gl.tensor, B: gl.tensor,  # [T, H, N]
    U: gl.tensor, DU: gl.tensor, DY: gl.tensor,  # [T, H, N]
    States: gl.tensor, DStates: gl.tensor,  # [blocks, H, N keys, N values]: before each block, and the gradient after
    DR: gl.tensor, DLogW: gl.tensor, DK: gl.tensor, DA: gl.tensor, DB: gl.tensor,  # [T, H, N], written
    Blocks: gl.tensor,  # the batch's table
    Overflows: gl.tensor,  # a flag for each program, written. If it is set, the gradients are void.
    H: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of one block and head. The grid is `(blocks * H,)`.

    The readers' gradients come first, and then the writers'. In between, the tiles change hands:

        tiles     at first                  for the readers    in between    for the writers
        0 to 5    u, du, v and dy           the same           the same      the same, and u's end as scratch
        6, 7      S                         S                  dS            dS
        8, 10     b and k                   their high parts   scratch       b and k
        9         free                      b's low part       log_w         a's low part
        11        log_w                     k's low part       free          r's low part
        12, 13    a and r                   the same           the same      their high parts
    """
    STRIDE: gl.constexpr = H * N
    tiles = new_tiles()
    u, du, v, dy = (tiles[0], tiles[1]), (tiles[2], tiles[3]), (tiles[4],), (tiles[5],)
    state = (tiles[6], tiles[7])
    b, k = (tiles[8], tiles[9]), (tiles[10], tiles[11])
    a_tile, r_tile = tiles[12], tiles[13]
    log_w_tile = k[1]

    join(PDL)
    entry = Blocks + gl.program_id(0) // H * BLOCK_COLUMNS
    first_row = gl.load(entry)
    tokens = gl.load(entry + BLOCK_END) - first_row
    if tokens == 0:  # padding
        gl.store(Overflows + gl.program_id(0), False)
        return
    start = (first_row.to(gl.int64) * H + gl.program_id(0) % H) * N
    state_start = gl.program_id(0).to(gl.int64) * (N * N)
    for i in gl.static_range(7):
        tile = (log_w_tile, b[0], k[0], v[0], dy[0], a_tile, r_tile)[i]
        start_copy(tile, (LogW, B, K, V, DY, A, R)[i] + start, tokens, STRIDE)
    async_copy.commit_group()
    u_values = load_fp32(U + start, tokens, STRIDE)
    du_values = load_fp32(DU + start, tokens, STRIDE)
    state_values = load_fp32(States + state_start, N, N)
    touch(DStates + state_start + thread_numbers() * (N // 2), PDL)
    write_factor(u, u_values)
    write_factor(du, du_values)
    write_factor(state, state_values)
    async_copy.wait_group(0)
    publish()

    log2_decay = log2_decays(log_w_tile)
    gl.store(Overflows + gl.program_id(0), overflows(log2_decay))
    block_decay = decay_over_block(log_w_tile)
    log_w = log_w_tile.index(0).load(BF16_ROWS)
    inverse_decay = gl.exp2(-log2_decay)
    scaled_b = read_tile(b[0]) * inverse_decay
    scaled_k = read_tile(k[0]) * inverse_decay
    join_warps()
    write_factor(b, scaled_b)
    write_factor(k, scaled_k)
    publish()

    dr = attend(dy, views(state, True), (u, v), (b, k), True, (True, True))
    da = attend(du, views(state, True), (u, v), (b, k), True, (False, False))

    key, value = tile_indices(PRODUCT)
    dstate_values = gl.load(DStates + state_start + (key * N + value))
    end_state = start_product(views(b, True), views(u), read_tile(state[0]) + read_tile(state[1]))
    end_state = multiply(views(k, True), views(v), end_state)
    dstate_values *= block_decay
    end_term = gl.convert_layout(gl.sum(end_state * dstate_values, 1), gl.SliceLayout(0, PRODUCT))

    # The writers' half takes over the tiles. It has dS in place of S, and scaled readers in place of scaled writers.
    dstate = state
    a, r = (a_tile, b[1]), (r_tile, k[1])
    b_tile, k_tile = b[0], k[0]
    log_w_tile = b[1]
    join_warps()
    write_factor(dstate, dstate_values)
    log_w_tile.index(0).store(log_w)
    publish()
    log2_decay = log2_decays(log_w_tile)
    decay = gl.exp2(log2_decay)
    scaled_r = read_tile(r_tile) * decay
    terms = dr * scaled_r
    store_bf16(DR + start, dr * decay, tokens, STRIDE, scratch=b_tile)
    write_factor(r, scaled_r)
    decay = gl.exp2(log2_decay - read_tile(log_w_tile) * LOG2_E)
    scaled_a = read_tile(a_tile) * decay
    a_terms = da * scaled_a
    store_bf16(DA + start, da * decay, tokens, STRIDE, scratch=k_tile)
    write_factor(a, scaled_a)
    dlog_w = _add_later_sums(end_term[None, :] - a_terms, terms + a_terms, scratch=(b_tile, k_tile))
    join_warps()
    start_copy(b_tile, B + start, tokens, STRIDE)
    start_copy(k_tile, K + start, tokens, STRIDE)
    async_copy.commit_group()

    inverse_decay = gl.exp2(-log2_decay)
    db = attend(u, views(dstate, True), (du, dy), (a, r), False, (False, True)) * inverse_decay
    async_copy.wait_group(0)
    join_warps()
    terms = -db * read_tile(b_tile)
    store_bf16(DB + start, db, tokens, STRIDE, scratch=b_tile)
    dlog_w = _add_later_sums(dlog_w, terms, scratch=u)
    dk = attend(v, views(dstate, True), (du, dy), (a, r), False, (False, True)) * inverse_decay
    terms = -dk * read_tile(k_tile)
    store_bf16(DK + start, dk, tokens, STRIDE, scratch=k_tile)
    dlog_w = _add_later_sums(dlog_w, terms, scratch=u)
    store_bf16(DLogW + start, dlog_w, tokens, STRIDE, scratch=b_tile)


def block_gradients(tensors: Sequence[Tensor], grid: tuple[int], heads: int) -> None:
    """Launch the kernel on the tensors that `kernels_backward.block_gradients` has gathered."""
    launch(_wkv7_hopper_gradients, grid, *tensors, H=heads, num_warps=4)
