from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch

FORWARD, BACKWARD = (4, 256), (32, 64)  # rows and channels of a program


@triton.jit
def _tile(C: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number of its band of rows, its rows and its channels."""
    band, block = (tl.program_id(0) // tl.cdiv(C, BC)).to(tl.int64), tl.program_id(0) % tl.cdiv(C, BC)
    return band, band * BR + tl.arange(0, BR)[:, None], block * BC + tl.arange(0, BC)[None, :]


@triton.jit(do_not_specialize=["rows"])
def _shift_forward(
    X: tl.tensor, Firsts: tl.tensor, Sequences: tl.tensor, States: tl.tensor,
    M0: tl.tensor, M1: tl.tensor, M2: tl.tensor, M3: tl.tensor, M4: tl.tensor, M5: tl.tensor,
    Y0: tl.tensor, Y1: tl.tensor, Y2: tl.tensor, Y3: tl.tensor, Y4: tl.tensor, Y5: tl.tensor, rows: tl.tensor,
    C: tl.constexpr, MIXES: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The program that reads a slot also writes it."""
    _, r, c = _tile(C, BR, BC)
    at, inside, mixes = r * C + c, (r < rows) & (c < C), ()  # type: Any, Any, Any
    join(PDL)
    for i in tl.static_range(MIXES):
        mixes += (tl.load((M0, M1, M2, M3, M4, M5)[i] + c, inside, 0.0).to(tl.float32),)
    first, x = tl.load(Firsts + r, r < rows, -1), tl.load(X + at, inside, 0.0).to(tl.float32)
    previous = tl.where(first < 0, tl.load(X + at - C, inside & (r > 0), 0.0).to(tl.float32), 0.0)
    if States is not None:
        sequence, begins = Sequences + 4 * first, first >= 0
        state = States + tl.load(sequence + 2, begins, 0).to(tl.int64) * C + c
        last = tl.load(X + at + (tl.load(sequence + 1, begins, 1).to(tl.int64) - 1) * C, inside & begins, 0.0)
        previous += tl.load(state, inside & (tl.load(sequence + 3, begins, 1) == 0), 0.0).to(tl.float32)
        tl.debug_barrier()
        tl.store(state, last, inside & begins)
    for i in tl.static_range(MIXES):
        tl.store((Y0, Y1, Y2, Y3, Y4, Y5)[i] + at, x + (previous - x) * mixes[i], inside)


@triton.jit(do_not_specialize=["rows"])
def _shift_backward(
    X: tl.tensor, Firsts: tl.tensor, DX: tl.tensor, Shares: tl.tensor,
    M0: tl.tensor, M1: tl.tensor, M2: tl.tensor, M3: tl.tensor, M4: tl.tensor, M5: tl.tensor,
    D0: tl.tensor, D1: tl.tensor, D2: tl.tensor, D3: tl.tensor, D4: tl.tensor, D5: tl.tensor, rows: tl.tensor,
    C: tl.constexpr, MIXES: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    band, r, c = _tile(C, BR, BC)
    at, inside, shares = r * C + c, (r < rows) & (c < C), ()  # type: Any, Any, Any
    join(PDL)
    continues = inside & (tl.load(Firsts + r, r < rows, 0) < 0)
    followed = inside & (tl.load(Firsts + r + 1, r + 1 < rows, 0) < 0)
    change = tl.load(X + at - C, continues, 0.0).to(tl.float32) - tl.load(X + at, inside, 0.0).to(tl.float32)
    dx = tl.zeros([BR, BC], tl.float32)
    for i in tl.static_range(MIXES):
        dys, mix = (D0, D1, D2, D3, D4, D5)[i] + at, tl.load((M0, M1, M2, M3, M4, M5)[i] + c, inside, 0.0)
        dy = tl.load(dys, inside, 0.0).to(tl.float32)
        dx += dy + (tl.load(dys + C, followed, 0.0).to(tl.float32) - dy) * mix.to(tl.float32)
        shares += (tl.sum(dy * change, 0, keep_dims=True),)
    tl.store(DX + at, dx, inside)
    for i in tl.static_range(MIXES):
        tl.store(Shares + (band * MIXES + i) * C + c, shares[i], c < C)


def _six(*groups: Sequence[Tensor]) -> list[Any]:
    """Unused places repeat the first tensor."""
    return [own for group in groups for own in (*group, *[group[0]] * (6 - len(group)))]


def _sizes(h: Tensor, mixes: Sequence[Tensor], tile: tuple[int, int]) -> tuple[tuple[int], dict[str, int]]:
    grid = (ceil_div(h.shape[0], tile[0]) * ceil_div(h.shape[1], tile[1]),)
    return grid, {"C": h.shape[1], "MIXES": len(mixes), "BR": tile[0], "BC": tile[1]}


def forward(
    h: Tensor, mixes: Sequence[Tensor], firsts: Tensor, sequences: Tensor, states: Tensor | None
) -> list[Tensor]:
    ys, (grid, sizes) = [torch.empty_like(h) for _ in mixes], _sizes(h, mixes, FORWARD)
    launch(_shift_forward, grid, h, firsts, sequences, states, *_six(mixes, ys), len(h), **sizes)
    return ys


def backward(dys: Sequence[Tensor], h: Tensor, mixes: Sequence[Tensor], firsts: Tensor) -> list[Tensor]:
    dh, (grid, sizes) = torch.empty_like(h), _sizes(h, mixes, BACKWARD)
    shares = h.new_empty(ceil_div(len(h), BACKWARD[0]), len(mixes), h.shape[1], dtype=torch.float32)
    launch(_shift_backward, grid, h, firsts, dh, shares, *_six(mixes, dys), len(h), **sizes)
    return [dh, *shares.sum(0).to(torch.promote_types(h.dtype, mixes[0].dtype))]
