"""A router's logits in fp32, from inputs of any dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import sizes
from .kernels_tiles import add_product, in_bounds


@triton.jit(do_not_specialize=["tokens"])
def _moe_logits(
    X: tl.tensor, Weight: tl.tensor, Logits: tl.tensor,  # the inputs [T, H] and [E, H], and the output [T, E]
    tokens: tl.tensor,
    E: tl.constexpr, H: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile of the logits. Each sum runs through H in order, so its bits do not depend on the batch."""
    column_blocks: tl.constexpr = (E + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    expert = tl.program_id(0) % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    expert_mask = in_bounds(expert, E, BLOCK_N)
    Rows = X + tl.minimum(token, tokens - 1) * H
    join(PDL)
    logits = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    logits = add_product(logits, Rows, Weight, 0, expert, expert_mask, E, H, BLOCK_K, TRANSPOSED=False)
    tl.store(Logits + token * E + expert, logits, (token < tokens) & expert_mask)


@triton.jit
def _moe_decode_logits(
    X: tl.tensor, Weight: tl.tensor, Logits: tl.tensor,  # the inputs [T, H] and [E, H], and the output [T, E]
    E: tl.constexpr, H: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one logit on the CUDA cores. The grid is (E, T), which fills the chip even for one token."""
    expert = tl.program_id(0)
    token = tl.program_id(1)
    join(PDL)
    terms = tl.zeros([BLOCK_K], tl.float32)
    for first_k in tl.static_range(0, H, BLOCK_K):
        k = first_k + tl.arange(0, BLOCK_K)
        x = tl.load(X + token * H + k, k < H, other=0.0).to(tl.float32)
        terms += x * tl.load(Weight + expert * H + k, k < H, other=0.0)
    tl.store(Logits + token * E + expert, tl.sum(terms))


@compilable
def moe_logits(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    """Return `x[T, H] @ weight[E, H].T` in fp32. With `exact`, a row's bits do not depend on the batch."""
    tokens = x.shape[0]
    experts, hidden_size = map(int, weight.shape)
    logits = x.new_empty(tokens, experts, dtype=torch.float32)
    if not exact and tokens <= sizes.MAX_DECODE_LOGITS_TOKENS:
        block_k = min(next_pow2(hidden_size), 2048)
        launch(
            _moe_decode_logits, (experts, tokens),
            x, weight, logits,
            E=experts, H=hidden_size, BLOCK_K=block_k, num_warps=max(block_k // 256, 1),
        )  # fmt: skip
        return logits
    tile = sizes.fit(sizes.logits(tokens), columns=experts, depth=hidden_size, itemsize=x.itemsize)
    launch(
        _moe_logits, (ceil_div(tokens, tile.rows) * ceil_div(experts, tile.columns),),
        x, weight, logits, tokens,
        E=experts, H=hidden_size, BLOCK_M=tile.rows, BLOCK_N=tile.columns, BLOCK_K=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return logits
