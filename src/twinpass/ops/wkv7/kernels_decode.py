"""WKV-7 a token at a time, in place."""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import join, launch
from . import sizes


@triton.jit
def _step(
    R: tl.tensor, W: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, B: tl.tensor, States: tl.tensor,
    Sequences: tl.tensor, Y: tl.tensor, H: tl.constexpr, N: tl.constexpr, BV: tl.constexpr, ALL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    own = tl.program_id(0) // (N // BV)
    head, sequence = own % H, Sequences + own // H * 4
    value, key = tl.program_id(0) % (N // BV) * BV + tl.arange(0, BV)[:, None], tl.arange(0, N)[None, :]
    join(PDL)
    row, tokens, slot, fresh = tl.load(sequence), tl.load(sequence + 1), tl.load(sequence + 2), tl.load(sequence + 3)
    if (tokens == 1) | ALL:
        place = States + (slot.to(tl.int64) * H + head) * N * N + value * N + key
        state = tl.load(place, fresh == 0, 0.0, eviction_policy="evict_first")
        for token in tl.range(tokens if ALL else 1, num_stages=1):
            start = ((row.to(tl.int64) + token) * H + head) * N
            # All loads come first, so that they wait for memory together.
            at, v = start + key, tl.load(V + start + value).to(tl.float32)
            r, w, k, a, b = tl.load(R + at), tl.load(W + at), tl.load(K + at), tl.load(A + at), tl.load(B + at)
            u = tl.sum(state * a, 1, keep_dims=True)
            state = tl.fma(state, tl.exp(w.to(tl.float32)), tl.fma(u, b.to(tl.float32), v * k))
            tl.store(Y + start + value, tl.sum(state * r, 1, keep_dims=True))
        tl.store(place, state, eviction_policy="evict_first")


def step(inputs: list[Tensor], states: Tensor, sequences: Tensor, y: Tensor, every: bool = False) -> None:
    """For every sequence, or for those that have one token."""
    _, heads, dim = y.shape
    rows, size = sizes.step(dim)
    grid = (len(sequences) * heads * (dim // rows),)
    launch(_step, grid, *inputs, states, sequences, y, H=heads, N=dim, BV=rows, ALL=every, num_warps=size.warps)
