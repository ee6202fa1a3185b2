"""WKV-7 token by token, on state slots in place: for decoding, and for the exact back end."""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch
from . import sizes
from .kernels_tiles import SEQUENCE_COLUMNS, SEQUENCE_FRESH, SEQUENCE_SLOT, SEQUENCE_TOKENS


@triton.jit
def _wkv7_step(
    R: tl.tensor, LogW: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, B: tl.tensor,  # [T, H, N]
    States: tl.tensor,  # [slots, H, N values, N keys], updated in place
    Sequences: tl.tensor,  # the batch's table
    Y: tl.tensor,  # [T, H, N], written
    H: tl.constexpr, N: tl.constexpr, BV: tl.constexpr, ALL_SEQUENCES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take BV rows of one head's state through a sequence's tokens. The grid is `(sequences * H * N // BV,)`.

    Without ALL_SEQUENCES, sequences that do not have exactly one token are skipped.
    """
    sequence_head = tl.program_id(0) // (N // BV)
    head = sequence_head % H
    entry = Sequences + sequence_head // H * SEQUENCE_COLUMNS
    value = tl.program_id(0) % (N // BV) * BV + tl.arange(0, BV)[:, None]
    key = tl.arange(0, N)[None, :]
    join(PDL)
    first_row = tl.load(entry)
    tokens = tl.load(entry + SEQUENCE_TOKENS)
    slot = tl.load(entry + SEQUENCE_SLOT)
    fresh = tl.load(entry + SEQUENCE_FRESH)
    if (tokens == 1) | ALL_SEQUENCES:
        state_pointers = States + (slot.to(tl.int64) * H + head) * N * N + value * N + key
        state = tl.load(state_pointers, fresh == 0, 0.0, eviction_policy="evict_first")
        for token in tl.range(tokens if ALL_SEQUENCES else 1, num_stages=1):
            start = ((first_row.to(tl.int64) + token) * H + head) * N
            key_offsets = start + key
            # All loads come first, so that they wait for memory together.
            v = tl.load(V + start + value).to(tl.float32)
            r = tl.load(R + key_offsets)
            log_w = tl.load(LogW + key_offsets)
            k = tl.load(K + key_offsets)
            a = tl.load(A + key_offsets)
            b = tl.load(B + key_offsets)
            u = tl.sum(state * a, 1, keep_dims=True)
            decay = tl.exp(log_w.to(tl.float32))
            state = tl.fma(state, decay, tl.fma(u, b.to(tl.float32), v * k))
            tl.store(Y + start + value, tl.sum(state * r, 1, keep_dims=True))
        tl.store(state_pointers, state, eviction_policy="evict_first")


def step(inputs: list[Tensor], states: Tensor, sequences: Tensor, y: Tensor, all_sequences: bool = False) -> None:
    """Advance the sequences that have one token, or all of them, and write their rows of `y[T, H, N]`.

    `inputs` are r, log_w, k, v, a and b, each `[T, H, N]`. `states` is `[slots, H, N, N]`, and `sequences` the batch's
    table of that name.
    """
    _, heads, dim = y.shape
    state_rows, options = sizes.step(dim)
    grid = (len(sequences) * heads * (dim // state_rows),)
    launch(
        _wkv7_step, grid, *inputs, states, sequences, y,
        H=heads, N=dim, BV=state_rows, ALL_SEQUENCES=all_sequences, num_warps=options.warps,
    )  # fmt: skip
