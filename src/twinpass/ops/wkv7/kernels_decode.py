"""A decode step of WKV-7, on state slots in place.

The exact back end computes every token as this does, so `advance` fixes the order of each operation.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch
from . import sizes
from .kernels_tiles import SEQUENCE_COLUMNS, SEQUENCE_FRESH, SEQUENCE_SLOT, SEQUENCE_TOKENS, exp

MAX_HALVINGS = tl.constexpr(max(sizes.HEAD_SIZES).bit_length() - 1)  # that bring a head's channels down to one


@triton.jit
def load_token(inputs: tl.tuple, start: tl.tensor, key: tl.tensor, value: tl.tensor, exists: tl.tensor) -> tuple:
    """Load a token for `advance`, or zeros unless it `exists`. All loads come first, so that they wait together."""
    token = ()  # type: tuple
    for i in tl.static_range(len(inputs)):
        token += (tl.load(inputs[i] + start + (value if i == 3 else key), exists, 0.0),)
    return token


@triton.jit
def _read_state(state: tl.tensor, reader: tl.tensor) -> tl.tensor:
    """Return the sums `[BV, 1]` of `state[BV, N] * reader[1, N]`, with the same bits in any kernel.

    The compiler would fuse plain products with some of the additions, and the order of one `tl.sum` depends on the
    layout. So an fma rounds each product, and neighbours are added in pairs.
    """
    sums = tl.fma(state, reader.to(tl.float32), 0.0)
    for _ in tl.static_range(MAX_HALVINGS):
        if sums.shape[1] > 1:
            sums = tl.sum(sums.reshape(sums.shape[0], sums.shape[1] // 2, 2), 2)
    return sums


@triton.jit
def advance(state: tl.tensor, token: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `state[BV, N]` after a token, and the token's u and y, each `[BV, 1]`.

    `token` has r, log_w, k, v, a and b. v is `[BV, 1]`, and the others are `[1, N]`. Zeros leave the state as it is.
    """
    r, log_w, k, v, a, b = token
    u = _read_state(state, a)
    state = tl.fma(state, exp(log_w.to(tl.float32)), tl.fma(u, b.to(tl.float32), v.to(tl.float32) * k))
    return state, u, _read_state(state, r)


@triton.jit
def _wkv7_step(
    R: tl.tensor, LogW: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, B: tl.tensor,  # [T, H, N]
    States: tl.tensor,  # [slots, H, N values, N keys], updated in place
    Sequences: tl.tensor,  # the batch's table
    Y: tl.tensor,  # [T, H, N], written
    H: tl.constexpr, N: tl.constexpr, BV: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take BV rows of one head's state through a sequence's only token. The grid is `(sequences * H * N // BV,)`.

    Sequences that do not have exactly one token are skipped.
    """
    sequence_head = tl.program_id(0) // (N // BV)
    head = sequence_head % H
    entry = Sequences + sequence_head // H * SEQUENCE_COLUMNS
    value = tl.program_id(0) % (N // BV) * BV + tl.arange(0, BV)[:, None]
    key = tl.arange(0, N)[None, :]
    join(PDL)
    row = tl.load(entry)
    tokens = tl.load(entry + SEQUENCE_TOKENS)
    slot = tl.load(entry + SEQUENCE_SLOT)
    fresh = tl.load(entry + SEQUENCE_FRESH)
    if tokens == 1:
        state_pointers = States + (slot.to(tl.int64) * H + head) * N * N + value * N + key
        state = tl.load(state_pointers, fresh == 0, 0.0, eviction_policy="evict_first")
        start = (row.to(tl.int64) * H + head) * N
        state, _, y = advance(state, load_token((R, LogW, K, V, A, B), start, key, value, True))
        tl.store(Y + start + value, y)
        tl.store(state_pointers, state, eviction_policy="evict_first")


def step(inputs: list[Tensor], states: Tensor, sequences: Tensor, y: Tensor) -> None:
    """Advance the sequences that have one token, and write their rows of `y[T, H, N]`.

    `inputs` are r, log_w, k, v, a and b, each `[T, H, N]`. `states` is `[slots, H, N, N]`, and `sequences` the batch's
    table of that name.
    """
    _, heads, dim = y.shape
    state_rows, options = sizes.step(dim)
    grid = (len(sequences) * heads * (dim // state_rows),)
    launch(_wkv7_step, grid, *inputs, states, sequences, y, H=heads, N=dim, BV=state_rows, num_warps=options.warps)
