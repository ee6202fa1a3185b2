"""One token of WKV-7, in place."""

import triton
import triton.language as tl
from torch import Tensor

from ..kernels_launch import join, launch
from . import sizes


@triton.jit
def _step(
    R: tl.tensor, W: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, B: tl.tensor, States: tl.tensor,
    Sequences: tl.tensor, Y: tl.tensor, H: tl.constexpr, N: tl.constexpr, BV: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    own = tl.program_id(0) // (N // BV)
    head, sequence = own % H, Sequences + own // H * 4
    value, key = tl.program_id(0) % (N // BV) * BV + tl.arange(0, BV)[:, None], tl.arange(0, N)[None, :]
    join(PDL)
    if tl.load(sequence + 1) == 1:
        start = (tl.load(sequence).to(tl.int64) * H + head) * N
        place = States + (tl.load(sequence + 2).to(tl.int64) * H + head) * N * N + value * N + key
        state, at = tl.load(place, tl.load(sequence + 3) == 0, 0.0), start + key
        u = tl.sum(state * tl.load(A + at).to(tl.float32), 1, keep_dims=True)
        added = u * tl.load(B + at).to(tl.float32) + tl.load(V + start + value).to(tl.float32) * tl.load(K + at)
        state = state * tl.exp(tl.load(W + at).to(tl.float32)) + added
        tl.store(place, state)
        tl.store(Y + start + value, tl.sum(state * tl.load(R + at).to(tl.float32), 1, keep_dims=True))


def step(inputs: list[Tensor], states: Tensor, sequences: Tensor, y: Tensor) -> None:
    """For those sequences that have one token."""
    _, heads, dim = y.shape
    rows, size = sizes.step(dim)
    grid = (len(sequences) * heads * (dim // rows),)
    launch(_step, grid, *inputs, states, sequences, y, H=heads, N=dim, BV=rows, num_warps=size.warps)
