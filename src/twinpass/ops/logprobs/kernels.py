import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import ceil_div, next_pow2
from ..kernels_launch import compilable, join, launch

BLOCK = 4096


@triton.jit
def _logprobs_forward(
    Logits: tl.tensor, Ids: tl.tensor, Y: tl.tensor, Norms: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`Norms[T, 2]` gets a row's largest logit and the log of its sum, apart, since their total would lose digits."""
    row = tl.program_id(0).to(tl.int64)
    join(PDL)
    top, sums = -3.0e38, tl.zeros([BLOCK], tl.float32)
    for first in tl.range(0, V, BLOCK, num_stages=3):
        c = first + tl.arange(0, BLOCK)
        logits = tl.load(Logits + row * V + c, c < V, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(logits))
        sums = sums * tl.exp(top - new_top) + tl.exp(logits - new_top)
        top = new_top
    token, log_sum = tl.load(Ids + row), tl.log(tl.sum(sums))
    own = tl.load(Logits + row * V + token, (token >= 0) & (token < V), float("nan")).to(tl.float32)
    tl.store(Y + row, own - top - log_sum)
    tl.store(Norms + 2 * row, top)
    tl.store(Norms + 2 * row + 1, log_sum)


@triton.jit
def _logprobs_backward(
    DY: tl.tensor, Logits: tl.tensor, Ids: tl.tensor, Norms: tl.tensor, DLogits: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (V + BLOCK - 1) // BLOCK
    row, c = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    logits = tl.load(Logits + row * V + c, c < V, -float("inf")).to(tl.float32)
    p = tl.exp(logits - tl.load(Norms + 2 * row) - tl.load(Norms + 2 * row + 1))
    tl.store(DLogits + row * V + c, tl.load(DY + row) * ((c == tl.load(Ids + row)).to(tl.float32) - p), c < V)


@compilable
def logprobs_forward(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocabulary = logits.shape[0], int(logits.shape[1])
    y, norms = logits.new_empty(rows, dtype=torch.float32), logits.new_empty(rows, 2, dtype=torch.float32)
    launch(_logprobs_forward, (rows,), logits, ids, y, norms, V=vocabulary, BLOCK=min(next_pow2(vocabulary), BLOCK))
    return y, norms


@compilable
def logprobs_backward(dy: Tensor, logits: Tensor, ids: Tensor, norms: Tensor) -> Tensor:
    vocabulary, dlogits = int(logits.shape[1]), logits.new_empty(logits.shape)
    block = min(next_pow2(vocabulary), BLOCK)
    grid = (logits.shape[0] * ceil_div(vocabulary, block),)
    launch(_logprobs_backward, grid, dy, logits, ids, norms, dlogits, V=vocabulary, BLOCK=block)
    return dlogits
