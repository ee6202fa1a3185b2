"""The forward pass of the exact back end, in prefill and in training.

The chunked form's bits depend on where its chunks are cut. So this takes every token alone, with decoding's `advance`.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch, touch
from . import sizes
from .kernels_decode import advance, load_token
from .kernels_tiles import PRECISIONS, SEQUENCE_COLUMNS, SEQUENCE_FRESH, SEQUENCE_SLOT, SEQUENCE_TOKENS, operand

SEQUENCES_AT_ONCE = tl.constexpr(128)  # entries of the table in a step of `_count_earlier_blocks`


@triton.jit
def _count_earlier_blocks(Sequences: tl.tensor, sequence: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return how many blocks the sequences before this one have, which is the number of its first block."""
    blocks = 0
    for first in range(0, sequence, SEQUENCES_AT_ONCE):
        earlier = first + tl.arange(0, SEQUENCES_AT_ONCE)
        tokens = tl.load(Sequences + earlier * SEQUENCE_COLUMNS + SEQUENCE_TOKENS, earlier < sequence, 0)
        blocks += tl.sum(tl.cdiv(tokens, BLOCK))
    return blocks


@triton.jit(do_not_specialize=["has_initial"])
def _wkv7_recurrent(
    R: tl.tensor, LogW: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, B: tl.tensor,  # [T, H, N]
    Sequences: tl.tensor,  # the batch's table
    Initial: tl.tensor,  # [slots, H, N values, N keys], read if `has_initial`
    Final: tl.tensor,  # [slots, H, N values, N keys], written
    Y: tl.tensor,  # [T, H, N], written
    U: tl.tensor, BlockStates: tl.tensor,  # [T, H, N] and [blocks, H, N keys, N values], written unless None
    has_initial: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BV: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
    SKIP_SINGLES: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take BV rows of one head's state through all of a sequence's tokens. The grid is `(sequences * H * N // BV,)`.

    Inputs come into L2 a block ahead, and into registers for GROUP tokens at once, so that few loads are waited for.
    """
    sequence = tl.program_id(0) // (N // BV) // H
    head = tl.program_id(0) // (N // BV) % H
    entry = Sequences + sequence * SEQUENCE_COLUMNS
    value = tl.program_id(0) % (N // BV) * BV + tl.arange(0, BV)[:, None]
    key = tl.arange(0, N)[None, :]
    t = tl.arange(0, GROUP)[None, :]
    inputs = (R, LogW, K, V, A, B)
    join(PDL)
    start = (tl.load(entry).to(tl.int64) * H + head) * N
    tokens = tl.load(entry + SEQUENCE_TOKENS)
    slot = tl.load(entry + SEQUENCE_SLOT)
    if (slot < 0) | ((tokens == 1) & SKIP_SINGLES):  # padding has no slot
        return
    state_offsets = (slot.to(tl.int64) * H + head) * N * N + value * N + key
    # Zeros come from a masked load too. Without one the compiler gives the state a layout that is far slower.
    continues = (has_initial != 0) & (tl.load(entry + SEQUENCE_FRESH) == 0)
    state = tl.load(Initial + state_offsets, continues, 0.0)
    if BlockStates is not None:
        first_block = _count_earlier_blocks(Sequences, sequence, BLOCK)

    for block_start in range(0, tokens, BLOCK):
        tokens_left = tokens - block_start
        if BlockStates is not None:
            block = (first_block + block_start // BLOCK).to(tl.int64)
            tl.store(BlockStates + (block * H + head) * N * N + key * N + value, operand(state, PRECISION))
        row_ahead = tl.minimum(tl.arange(0, 2 * BLOCK), tokens_left - 1)
        for i in tl.static_range(len(inputs)):
            touch(inputs[i] + start + row_ahead * (H * N), PDL)
        for group_start in tl.range(0, tl.minimum(tokens_left, BLOCK), GROUP, num_stages=1):
            group_tokens = tokens_left - group_start
            group = ()  # type: tuple
            for step in tl.static_range(GROUP):
                group += (load_token(inputs, start + step * (H * N), key, value, step < group_tokens),)
            group_u = tl.zeros([BV, GROUP], tl.float32)
            group_y = tl.zeros([BV, GROUP], tl.float32)
            for step in tl.static_range(GROUP):
                state, u, y = advance(state, group[step])
                group_u = tl.where(t == step, u, group_u)
                group_y = tl.where(t == step, y, group_y)
            offsets = start + t * (H * N) + value
            tl.store(Y + offsets, group_y, t < group_tokens)
            if U is not None:
                tl.store(U + offsets, operand(group_u, PRECISION), t < group_tokens)
            start += GROUP * (H * N)
    tl.store(Final + state_offsets, state)


def recurrent(
    inputs: list[Tensor],
    sequences: Tensor,
    *,
    initial: Tensor | None,
    final: Tensor,
    y: Tensor,
    u: Tensor | None = None,
    block_states: Tensor | None = None,
    skip_singles: bool = False,
    on_hopper: bool = False,
) -> None:
    """Take every sequence through its tokens one by one, and write what the forward `kernels.scan` would.

    `sequences` is the batch's table of that name, and the other arguments are those of `kernels.scan`. With
    `skip_singles`, the sequences of one token are left to the decode kernel, which is faster and has the same bits.
    """
    heads, dim = int(y.shape[1]), int(y.shape[2])
    has_initial = int(initial is not None)
    args = (*inputs, sequences, final if initial is None else initial, final, y, u, block_states, has_initial)
    if on_hopper:
        from . import kernels_hopper_exact

        kernels_hopper_exact.recurrent(sequences.shape[0], *args, heads=heads, skip_singles=skip_singles)
        return
    state_rows, options = sizes.recurrent(dim)
    launch(
        _wkv7_recurrent, (sequences.shape[0] * heads * (dim // state_rows),), *args,
        H=heads, N=dim, BV=state_rows, BLOCK=sizes.block_length(y.itemsize), GROUP=sizes.RECURRENT_GROUP,
        SKIP_SINGLES=skip_singles, PRECISION=PRECISIONS[y.dtype], num_warps=options.warps,
    )  # fmt: skip
